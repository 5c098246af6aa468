"""Whether all ranks run the same job. Each reads its own config, data and model, and nodes may hold different ones."""

import uuid
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ds_tp import __version__
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model
from ds_tp.models.weights import weights_fingerprint
from ds_tp.probe.source_code import code_hash
from ds_tp.training.inputs import Inputs

# A node may keep its copies anywhere, since what they hold is compared. Only rank 0 talks to W&B.
_MAY_DIFFER = {"data.cache_dir", "data.path", "data.eval_path", "model.name_or_path", "model.tokenizer", "wandb"}
_MAY_DIFFER |= {"data.sources", "model.adapter", "the model's _name_or_path", "the model's transformers_version"}

WEIGHTS = "the weights of model.name_or_path"


def describe_job(config: Config, inputs: Inputs, *, resumes: bool, extras: bool = False) -> dict[str, Any]:
    """What must be equal on all ranks, by the name that a message gives it. `extras`: a loss reads further fields."""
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


def check_shared_folder(folder: Path) -> None:
    """Refuse an output folder in which some rank cannot see what rank 0 writes. All ranks must call it."""
    task = "Checking that the output folder is shared"

    def write_probe() -> str:
        name = f".probe-{uuid.uuid4().hex}"  # a new name, as NFS remembers which ones it did not find
        (folder / name).touch()
        return name

    probe = folder / on_first_rank(task, write_probe)
    seen = on_every_rank(task, probe.exists)
    on_first_rank(task, probe.unlink)
    if not all(seen):
        raise UserError(
            f"train.output_dir: rank {seen.index(False)} cannot see what rank 0 writes in {folder}. "
            "All ranks write into one checkpoint, so name a folder that all nodes share."
        )


def _flatten(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if (key := f"{prefix}{name}") not in _MAY_DIFFER:
            yield from _flatten(value, f"{key}.") if isinstance(value, Mapping) else [(key, value)]
