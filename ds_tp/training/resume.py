"""Resuming a run: which checkpoint it continues from, whether its config fits that, and where its data goes on.

A run that an earlier release began keeps the samples and the model config that it began with.
"""

import json
import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ds_tp import hub
from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.manifest import Manifest, read_manifest
from ds_tp.checkpoint.provenance import stored_config
from ds_tp.config import Config, ModelConfig
from ds_tp.data import Dataset
from ds_tp.data.cache.entries import FORMAT
from ds_tp.errors import UserError
from ds_tp.hf.config import computed_fields, hf_config_from, read_hf_config
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.overrides import ROPE
from ds_tp.models.weights import weights_fingerprint
from ds_tp.training.folder import RunFolder
from ds_tp.training.samples import BEGINNING, DataStart, last_step

_MUST_MATCH = ("model.lora", "model.quantize", "model.freeze", "train.seed", "deepspeed.optimizer.type")
_WEIGHTS = ("model.name_or_path", "model.init", "model.adapter")
# With these and the tokens unchanged, a resumed run sees the samples that the unbroken one would have.
_SAMPLES = ("data.seq_len", "data.shuffle", "data.pack", "data.overlong")
_BATCH = "deepspeed.train_batch_size"
_MAY_CHANGE = (
    *(f"deepspeed.{key}" for key in ("optimizer.params", "scheduler", "gradient_clipping", "bf16", "fp16")),
    *(
        f"train.{key}"
        for key in ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "no_decay")
    ),
    "train.router_bias_rate",
)
_OVERLAY_HINT = (
    "\nIf the run began with a ds_tp whose --deepspeed_config FILE replaced the config's whole deepspeed block, "
    "write deepspeed=FILE in its place."
)


class ResumePlan(NamedTuple):
    """Where a run starts and ends, whether it is resumed or new."""

    config: Config  # with `train.steps`, even if the length was given in epochs
    checkpoint: rotation.Found | None
    start: DataStart
    run_id: str
    first_weights: str | None  # the fingerprint of the weights that the run began with, if that is known
    notices: list[str]

    def samples_seen(self, step: int) -> int:
        return self.start.samples_seen(step, self.config.batch_size)

    def metadata(self, step: int) -> dict[str, Any]:
        """What a checkpoint of `step` must record, so that the next resume can continue this plan."""
        position = {"samples_seen": self.samples_seen(step), "data_start": self.start}
        return {"run_id": self.run_id, **position, "first_weights": self.first_weights}


# Finding the checkpoint


def will_resume(config: Config) -> bool:
    """Whether the weights will come from a checkpoint. This needs no lock, and refuses nothing."""
    if config.train.resume == "auto":
        return bool(rotation.list_checkpoints(Path(config.train.output_dir)))
    return config.train.resume != "never"


def resumed_metadata(config: Config) -> dict[str, Any]:
    """The metadata of the checkpoint that the run would resume from. It is empty if there is none."""
    resume = config.train.resume
    with suppress(UserError):  # `resume_candidates` and `plan_resume` say later what is wrong
        if resume != "never":
            checkpoints = rotation.candidates(Path(config.train.output_dir if resume == "auto" else resume))
            return rotation.newest_complete(checkpoints, read_manifest).manifest.metadata
    return {}


def resume_candidates(config: Config) -> list[Path]:
    """The checkpoints that `train.resume` allows, oldest first. There are none for a new run."""
    resume, folder = config.train.resume, RunFolder(config)
    in_folder = rotation.list_checkpoints(folder.path)
    if resume == "auto":
        return in_folder
    if resume == "never":
        if in_folder or folder.has_metrics():
            raise UserError(
                f"train.resume is never, but {folder.path} holds a run. "
                "Set train.resume=auto to go on with it, or name another train.output_dir."
            )
        return []
    named = rotation.candidates(Path(resume))
    if in_folder and in_folder[-1].resolve() != named[-1].resolve():
        raise UserError(
            f"train.resume names {named[-1]}, but {folder.path} has gone on to {in_folder[-1].name}. "
            "Set train.resume=auto to continue from there, or name another train.output_dir."
        )
    return named


# Comparing the config with the checkpoint


def plan_resume(
    found: rotation.Found | None, config: Config, dataset: Dataset, now: dict[str, Any], weights: str | None = None
) -> ResumePlan:
    """Plan a run from the checkpoint `found`, and refuse a config that does not fit it.

    `now` is this run's `provenance`, and `weights` the fingerprint of the weights that a new run begins with.
    A checkpoint in the run's output folder continues that run. From one elsewhere a new run starts, which may read
    other samples or use another batch size: it then begins a new stage.
    """
    new_id = uuid.uuid4().hex[:12]
    if found is None:
        config = _with_steps(config, last_step(config, dataset, BEGINNING))
        return ResumePlan(config, None, BEGINNING, new_id, weights, [])
    then, now, step = found.manifest.metadata, json.loads(json.dumps(now)), found.manifest.step
    if "config" not in then:
        raise UserError(f"{found.directory} was not saved by a Trainer. Load it with ds_tp.load_checkpoint.")
    is_same_run = RunFolder(config).holds(found.directory)
    other_samples = list(_other_samples(then, now, config))
    other_data = [*other_samples, *_changes([_BATCH], then["config"], now["config"])]
    start, notices = DataStart(*then.get("data_start", BEGINNING)), list[str]()
    if is_new_stage := bool(other_data) and not is_same_run:
        start = DataStart(step, 0 if other_samples else then["samples_seen"])
    steps = last_step(config, dataset, start)

    differences = [*_differences(found.manifest, now), *(other_data if is_same_run else ())]
    if renamed := list(_changes(_WEIGHTS, then["config"], now["config"])):
        first_weights = _first_weights(then) if is_same_run else None
        if first_weights is None:
            notices += _renaming_notices(found.manifest, now)
        elif first_weights != weights_fingerprint(config.model):
            differences += (f"{change}, which gives other weights than the run began with" for change in renamed)
    if steps < step + is_new_stage and not (other_data and is_same_run):
        length = f"train.epochs = {config.train.epochs:g} ends at step" if config.train.epochs else "train.steps is"
        counting = "; the steps of a new stage are counted on from there" * is_new_stage
        differences.append(f"{length} {steps}, but the checkpoint is at step {step}{counting}")
    if differences:
        may_be_overlay = config.has_overlay and any(each.startswith("deepspeed.") for each in differences)
        refusal = _refusal(found, differences, is_only_data=differences == other_data)
        raise UserError(refusal + _OVERLAY_HINT * may_be_overlay)

    if is_new_stage:
        where = "from the first sample" if other_samples else f"on from sample {start.sample:,}"
        notices.append(
            f"A new stage begins after step {step}: {'; '.join(other_data)}. It reads its data {where}. "
            f"The optimizer's state is kept, and the step count and the schedule go on, to step {steps}."
        )
    notices += _change_notices(found.manifest, now)
    notices += [*found.warnings, f"Resuming after step {step}, from {found.directory}."]
    run_id, weights = (then["run_id"], then.get("first_weights")) if is_same_run else (new_id, None)
    return ResumePlan(_with_steps(config, steps), found, start, run_id, weights, notices)


def rate_notices(manifest: Manifest, rate: float) -> list[str]:
    """Return a notice if the next step's `rate` differs from what the checkpoint's schedule would have given."""
    last, planned, step = manifest.metadata.get("last_rate"), manifest.metadata.get("next_rate"), manifest.step
    if last is None or planned is None or math.isclose(rate, planned):
        return []
    return [
        f"The schedule has changed: the learning rate was {last:.3g} in step {step}, and is {rate:.3g} in the next."
    ]


def _with_steps(config: Config, steps: int) -> Config:
    return config.with_steps(steps) if config.train.epochs else config


def _refusal(found: rotation.Found, differences: list[str], *, is_only_data: bool) -> str:
    if is_only_data:
        fix = f"or begin a new stage with train.resume={found.directory} and another train.output_dir."
    else:
        fix = "or start a new run in another train.output_dir. `ds-tp export` keeps the weights."
    listed = "".join(f"  {difference}\n" for difference in differences)
    return f"This config does not fit the checkpoint {found.directory}:\n{listed}Undo the change, {fix}"


def _model_changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """List the differences between two transformers configs that change what the model computes."""
    then, now = ({"model": computed_fields(fields)} for fields in (then, now))
    return list(_changes(sorted({*_keys(then), *_keys(now)}), then, now))


def _sample_changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """List the differences between two run configs that change how samples are cut or ordered."""
    return list(_changes(_SAMPLES, then, now))


def _differences(manifest: Manifest, now: dict[str, Any]) -> Iterator[str]:
    """Yield the changes that no resume can accept."""
    then = manifest.metadata
    yield from _model_changes(then["model"], now["model"])
    yield from _changes(_MUST_MATCH, then["config"], now["config"])
    if bool(manifest.lora) != any(_at(now["config"], f"model.{key}") for key in ("lora", "adapter")):
        yield f"the checkpoint holds {'a LoRA adapter' if manifest.lora else 'a full model, and no LoRA adapter'}"
    momentum = "deepspeed.optimizer.params.momentum"
    if bool(_at(then["config"], momentum)) != bool(_at(now["config"], momentum)):
        yield f"{momentum} was switched on or off"


def _other_samples(then: dict[str, Any], now: dict[str, Any], config: Config) -> Iterator[str]:
    """Yield the reasons why this run would read other samples than the checkpoint's run did."""
    yield from (changes := _sample_changes(then["config"], now["config"]))
    if then["data_fingerprint"] != now["data_fingerprint"]:
        what = "data.sources: the weights or the tokens" if config.data.sources else "data.path: the tokens"
        yield f"{what} of {config.data.name} are not those it was trained on"
        if then.get("cache_format", 1) == 1:
            yield "if the chat template prints the date, set data.template_date to the day that the run began"
    elif not changes and then.get("best_fit", False) != now["best_fit"]:
        yield f"an earlier ds_tp packed {config.data.name} in another way, and its rules cannot read these files"


def _change_notices(manifest: Manifest, now: dict[str, Any]) -> Iterator[str]:
    before, after = manifest.metadata["config"], now["config"]
    in_use = [key for key in _MAY_CHANGE if _at(before, key) or _at(after, key)]  # an older checkpoint lacks some
    for change in _changes(in_use, before, after):
        yield f"Changed since the checkpoint: {change}."


def _first_weights(then: dict[str, Any]) -> str | None:
    """Return the fingerprint of the run's initial weights: the recorded one, or else that of their files."""
    if fingerprint := then.get("first_weights"):
        return fingerprint
    section = then["config"]["model"]
    source = then.get("source") or section["name_or_path"]
    if section["init"] == "random" and not section.get("adapter"):
        return "random"
    if source and hub.local_folder(source):
        with suppress(UserError):
            return weights_fingerprint(
                ModelConfig(name_or_path=source, init=section["init"], adapter=section.get("adapter"))
            )
    return None


def _renaming_notices(manifest: Manifest, now: dict[str, Any]) -> Iterator[str]:
    keys = ("model.adapter",) if manifest.lora else _WEIGHTS  # a base is known by its fingerprint
    for change in _changes(keys, manifest.metadata["config"], now["config"]):
        yield f"WARNING: {change}, but the weights are the checkpoint's. A new model needs a new train.output_dir."


def _changes(keys: Iterable[str], then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    return (
        f"{key} was {_at(then, key)!r}, and is now {_at(now, key)!r}" for key in keys if _at(then, key) != _at(now, key)
    )


def _keys(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the dotted key of each value, descending only into nested configs, which have a model_type."""
    for name, value in settings.items():
        is_config = isinstance(value, dict) and "model_type" in value
        yield from (f"{name}.{key}" for key in _keys(value)) if is_config else [name]


def _at(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = (settings or {}).get(part)
    return settings


# Runs that an earlier release began


def _old_format(resumed: dict[str, Any], config: Config) -> int | None:
    """Return the cache format in which the checkpoint's run read its data, if it is an earlier one than today's.

    A new stage that cuts or orders its samples differently has no old samples to keep, so it gets today's format.
    """
    cache_format = resumed.get("cache_format", 1)
    if not resumed.get("data_fingerprint") or _sample_changes(resumed["config"], config.to_dict()):
        return None
    return cache_format if cache_format < FORMAT else None


def open_as_trained(
    open_in: Callable[[int], Dataset], cache_format: int, fingerprint: str, notices: list[str]
) -> tuple[Dataset, int]:
    """Open the data set that has this fingerprint, and return it with its cache format.

    Today's format is preferred. It is also used if `cache_format` does not give the fingerprint either.
    """
    today: Dataset | UserError
    try:
        today = open_in(FORMAT)
    except UserError as error:
        today = error
    if isinstance(today, UserError) or today.fingerprint != fingerprint or today.is_best_fit:
        with suppress(UserError):
            if (old := open_in(cache_format)).fingerprint == fingerprint:
                now = f"is now refused ({today})" if isinstance(today, UserError) else "now gives other samples"
                notices.append(
                    "WARNING: this run began on data that an earlier ds_tp misread, or packed or mixed in another "
                    f"way, and that {now}. It goes on with the samples that it began with. `ds-tp tokenize --show 3` "
                    "shows them, and with train.resume=never the corrected ones. To train on those, export the model "
                    "and start a new run from it."
                )
                return old, cache_format
    if isinstance(today, UserError):
        raise today
    return today, FORMAT


def open_as_evaluated(open_in: Callable[[int], Dataset], cache_format: int, notices: list[str]) -> tuple[Dataset, int]:
    """Open the held-out data as the run has so far, so that its losses stay comparable.

    This is for a run whose training data needs no earlier format.
    """
    try:
        today = open_in(FORMAT)
    except UserError as error:
        notices.append(f"WARNING: this run evaluates on data that an earlier ds_tp misread: {error}")
        return open_in(cache_format), cache_format
    if today.is_best_fit:
        with suppress(UserError):
            if (old := open_in(cache_format)).fingerprint == today.fingerprint:
                notices.append("WARNING: this run goes on evaluating as it began, on chats cut at the samples' ends.")
                return old, cache_format
    return today, FORMAT


def open_datasets(
    open_in: Callable[[str | None, int], Dataset], config: Config, resumed: dict[str, Any], notices: list[str]
) -> tuple[Dataset, Dataset | None, int]:
    """Open the training and held-out data as the run has read them so far, and return their cache format too.

    `open_in(path, cache_format)` opens one of them. `resumed` is the checkpoint's metadata.
    """
    path, eval_path, held_out = config.data.path, config.data.eval_path, None
    if earlier := _old_format(resumed, config):
        training, cache_format = open_as_trained(partial(open_in, path), earlier, resumed["data_fingerprint"], notices)
    else:
        training, cache_format = open_in(path, FORMAT), FORMAT
    if eval_path and earlier and cache_format == FORMAT:
        held_out, cache_format = open_as_evaluated(partial(open_in, eval_path), earlier, notices)
    elif eval_path:
        held_out = open_in(eval_path, cache_format)
    return training, held_out, cache_format


def config_as_trained(model: ModelConfig, resumed: dict[str, Any], notices: list[str]) -> HfConfig:
    """Read the model's config, or the checkpoint's if an earlier release read the same overrides differently.

    `resumed` is the checkpoint's metadata.
    """
    hf_config = read_hf_config(model)
    if not (model.overrides and "config" in resumed and _has_same_overrides(model, resumed)):
        return hf_config
    if resumed.get("source_config") not in (None, stored_config(model.name_or_path)):
        return hf_config
    if not (changes := _changes_since(resumed, hf_config)):
        return hf_config
    notices.append(
        f"WARNING: an earlier ds_tp read this run's model.overrides in another way: {'; '.join(changes)}. The run goes "
        "on with the config that it began with. To train with today's, start a new run in another train.output_dir."
    )
    return hf_config_from(resumed["model"])


def _has_same_overrides(model: ModelConfig, resumed: dict[str, Any]) -> bool:
    """Compare `model.overrides`. The first release recorded rope settings with transformers' defaults filled in."""
    then, now = resumed["config"]["model"]["overrides"], model.overrides
    name = ROPE if ROPE in now else "rope_scaling"
    if then == now or "source_config" in resumed or not now.get(name) or then | {name: now[name]} != now:
        return then == now
    beside = {} if name == ROPE else {"rope_theta": resumed["model"][ROPE].get("rope_theta")}
    with suppress(UserError):
        return not _changes_since(resumed, hf_config_from(resumed["model"] | {ROPE: beside | now[name]}))
    return False


def _changes_since(resumed: dict[str, Any], hf_config: HfConfig) -> list[str]:
    return _model_changes(resumed["model"], json.loads(json.dumps(hf_config.to_dict())))
