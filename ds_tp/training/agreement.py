"""Checking that all ranks run the same job. Each reads the config, data and model itself, and nodes may differ."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from ds_tp import __version__
from ds_tp.comm.control import on_every_rank
from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model
from ds_tp.models.weights import weights_fingerprint
from ds_tp.probe.source_code import code_hash
from ds_tp.training.inputs import Inputs

# Paths may differ between nodes, because their contents are compared. Only rank 0 talks to W&B.
_MAY_DIFFER = {"data.cache_dir", "data.path", "data.eval_path", "model.name_or_path", "model.tokenizer", "wandb"}
_MAY_DIFFER |= {"data.sources", "model.adapter", "the model's _name_or_path", "the model's transformers_version"}

WEIGHTS = "the weights of model.name_or_path"


def describe_job(config: Config, inputs: Inputs, *, resumes: bool, extras: bool = False) -> dict[str, Any]:
    """Collect what must be equal on all ranks, keyed by the name that an error message gives it.

    `extras` says whether a `loss_fn` reads the rows' extra fields, which must then be equal too.
    """
    fields = inputs.dataset.extras_fingerprints if extras else {}
    weights = "those of a checkpoint" if resumes else weights_fingerprint(config.model)
    return {
        **dict(_flatten(config.to_dict(), "")),
        **dict(_flatten(inputs.hf_config.to_dict(), "the model's ")),
        "the tokens of data.path": inputs.dataset.fingerprint,
        **{f"the field {name!r} of data.path": fingerprint for name, fingerprint in fields.items()},
        "the tokens of data.eval_path": None if inputs.held_out is None else inputs.held_out.fingerprint,
        WEIGHTS: weights,
        "the code of model.plugins": code_hash(meta_model(inputs.hf_config)) if config.model.plugins else None,
        "the version of ds_tp": __version__,
        **{f"the version of {name}": version(name) for name in ("transformers", "deepspeed")},
    }


def check_same_job(job: dict[str, Any]) -> None:
    """Refuse the first rank whose `describe_job` differs from rank 0's. All ranks must call it."""
    jobs = on_every_rank("Comparing the ranks' jobs", lambda: job)
    for rank, other in enumerate(jobs):
        if keys := [key for key in jobs[0] | other if other.get(key) != jobs[0].get(key)]:
            raise UserError(
                f"Rank {rank} does not run the same job as rank 0:\n"
                + "".join(f"  {key}: {other.get(key)!r}, but {jobs[0].get(key)!r} on rank 0\n" for key in keys)
                + "Give every node the same command, packages, config, data, model and train.output_dir, "
                + "and no file that is still being written."
            )


def _flatten(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if (key := f"{prefix}{name}") not in _MAY_DIFFER:
            yield from _flatten(value, f"{key}.") if isinstance(value, Mapping) else [(key, value)]
