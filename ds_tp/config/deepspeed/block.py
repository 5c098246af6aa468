"""Checking a DeepSpeed config against the layout, filling in its defaults, and telling the user what was done."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ds_tp.config.deepspeed.batch import BATCH_KEYS, fill_batch
from ds_tp.config.deepspeed.keys import KEYS, OFFLOADS, UNSET, is_off, normalise_spellings
from ds_tp.config.deepspeed.optimizer import normalise_optimizer, normalise_scheduler
from ds_tp.config.deepspeed.overlay import dotted, leaves
from ds_tp.config.deepspeed.precision import normalise_precision
from ds_tp.config.parallelism import ParallelismConfig
from ds_tp.config.reading import read_settings
from ds_tp.config.sections import TrainConfig
from ds_tp.config.validation import ConfigErrors, normalize_case, validate_keys
from ds_tp.errors import UserError

logger = logging.getLogger(__name__)
FILLED_IN = 'deepspeed: filled in the "auto" values'

_ZERO = "zero_optimization."
_OPTIMIZER_DEVICE = ("zero_optimization", "offload_optimizer", "device")
_LOG_KEYS = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level")
# A key gets a notice if its name contains one of these.
_CHECKPOINTS = ("checkpoint", "weights_on_model_save", "load_from_fp32_weights", "datastates")
_ELSEWHERE = ("aio.", "dataloader_drop_last", "seq_parallel_communication_data_type", "zero_force_ds_cpu_optimizer")
_ONLY_STAGE_3 = ("stage3_", "sub_group_size", "offload_param", "max_live_parameters", "persistence_threshold")


def resolve_deepspeed(
    settings: Mapping[str, Any] | str | Path, parallelism: ParallelismConfig, *, needs_optimizer: bool = True
) -> dict[str, Any]:
    """Check a DeepSpeed config, or the file that holds one, and return it with its defaults filled in.

    With `needs_optimizer=False`, a config without an optimizer gets none. Resolving twice changes nothing.
    """
    errors = ConfigErrors()
    block = normalise_deepspeed(load_deepspeed(settings, errors), parallelism, None, needs_optimizer, errors)
    errors.raise_mistakes()
    for notice in errors.notices:
        logger.info(notice)
    return block | fill_batch(block, parallelism.dp or 1, errors)


def load_deepspeed(settings: Any, errors: ConfigErrors, beside: Path | None = None, key: str = "deepspeed") -> Any:
    """Read the block from its file if it is a path. A relative path is tried as it is, and then under `beside`."""
    if not isinstance(settings, str | os.PathLike):
        return settings
    path = Path(settings)
    if beside is not None and not os.path.exists(path) and os.path.exists(beside / path):  # noqa: PTH110 (never raises)
        path = beside / path
    try:
        return read_settings(path, errors)
    except UserError as error:
        errors.refuse(key, os.fspath(settings), str(error))
        return {}


def normalise_deepspeed(
    given: object,
    parallelism: ParallelismConfig,
    train: TrainConfig | None,
    needs_optimizer: bool,
    errors: ConfigErrors,
) -> dict[str, Any]:
    """Return the valid settings with their defaults filled in, except for the batch keys, which need dp.

    Under `parallelism: auto`, the ZeRO stage and the optimizer's offload are present only if they were given.
    """
    given = normalise_spellings(given, errors)
    block = validate_keys(KEYS, _without_disabled_blocks(given), "deepspeed", errors, unset=UNSET)
    block.setdefault("gradient_clipping", 1.0)
    zero = block.setdefault("zero_optimization", {})
    if not parallelism.is_auto:
        zero.setdefault("stage", 0)
    if block.get("wall_clock_breakdown"):
        block.setdefault("steps_per_print", 10)  # the pipeline engine's timers fail without it
    normalise_precision(block, errors)
    _raise_stage_0_if_needed(block, errors)
    if needs_optimizer or "optimizer" in block:
        block["optimizer"] = normalise_optimizer(block.get("optimizer", {}), errors)
    lr = block.get("optimizer", {}).get("params", {}).get("lr")
    if scheduler := normalise_scheduler(block.pop("scheduler", None), lr, train, errors):
        block["scheduler"] = scheduler

    if errors.is_valid(*(f"deepspeed.{key}" for key in BATCH_KEYS)):
        batch = fill_batch(block, parallelism.dp, errors)
        if batch and parallelism.dp:
            _check_dualpipev(batch, parallelism, errors)
    _check_pipeline(block["zero_optimization"], parallelism.pp, errors)
    _check_offloads(block["zero_optimization"], errors)
    errors.notices += _notices(given, block)
    if parallelism.is_auto and normalize_case(dict(leaves(given)).get(_OPTIMIZER_DEVICE)) == "none":
        block["zero_optimization"]["offload_optimizer"] = {"device": "none"}
    return block


def offloads_of(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the `OFFLOADS` that the config asks for and that its ZeRO stage supports."""
    zero = settings["zero_optimization"]
    return tuple(key for key, least in zip(OFFLOADS, (1, 3), strict=True) if key in zero and zero["stage"] >= least)


def _without_disabled_blocks(given: object) -> object:
    """Drop the fp16 and offload blocks that are switched off, so that their contents are not checked."""
    if not isinstance(given, Mapping):
        return given
    block = {key: value for key, value in given.items() if key != "fp16" or not is_off(value)}
    if isinstance(zero := block.get("zero_optimization"), Mapping):
        block["zero_optimization"] = {key: zero[key] for key in zero if key not in OFFLOADS or not is_off(zero[key])}
    return block


def highest_zero_stage(pp: int) -> int:
    """DeepSpeed's pipeline needs full gradients, which stages 2 and 3 do not keep."""
    return 1 if pp > 1 else 3


def fewest_micro_batches(pp: int, chunks_per_rank: int) -> int:
    """DualPipeV needs a micro-batch for each of its chunks."""
    return 2 * pp if chunks_per_rank == 2 else 1


def _raise_stage_0_if_needed(block: dict[str, Any], errors: ConfigErrors) -> None:
    """At stage 0, DeepSpeed offloads nothing, and divides fp16's gradients by a loss scale that it has not applied."""
    zero = block["zero_optimization"]
    offload = {key: zero[key] for key in zero if key == "offload_optimizer"}
    needs = ["fp16"] * ("fp16" in block) + [*offload]
    if needs and zero.get("stage") == 0 and errors.is_valid("deepspeed.zero_optimization.stage"):
        block["zero_optimization"] = {"stage": 1, **offload}
        errors.notices.append(f"deepspeed: {needs[0]} needs ZeRO, so stage 0 runs as a plain stage 1.")


def _check_offloads(zero: Mapping[str, Any], errors: ConfigErrors) -> None:
    for name in OFFLOADS:
        key = f"deepspeed.zero_optimization.{name}.device"
        if name in zero and "device" not in zero[name] and errors.is_valid(key):
            errors.refuse(key, None, "give cpu, or none")


def check_zero_with_experts(zero: Mapping[str, Any]) -> None:
    """Refuse the ZeRO settings that ignore the experts' separate data-parallel group."""
    errors = ConfigErrors()
    for key in ("contiguous_gradients", "reduce_scatter") if zero["stage"] in (1, 2) else ():
        if zero.get(key) is False:
            fix = f"ZeRO stage {zero['stage']} would average different experts with each other; set it to true"
            errors.refuse(f"deepspeed.zero_optimization.{key}", False, fix)
    errors.raise_mistakes()


def _check_dualpipev(batch: Mapping[str, int], layout: ParallelismConfig, errors: ConfigErrors) -> None:
    _, micro, accumulation = (batch[key] for key in BATCH_KEYS)
    if accumulation < (least := fewest_micro_batches(layout.pp, layout.chunks_per_rank)):
        fix = (
            f"pp_engine dualpipev needs at least 2 x pp = {least} micro-batches; set it to {least} (a batch of "
            f"{least * micro} per dp rank), lower train_micro_batch_size_per_gpu, or use pp_engine 1f1b"
        )
        errors.refuse("deepspeed.gradient_accumulation_steps", accumulation, fix)


def _check_pipeline(zero: Mapping[str, Any], pp: int, errors: ConfigErrors) -> None:
    if zero.get("stage", 0) > highest_zero_stage(pp):
        fix = f"DeepSpeed's pipeline (parallelism.pp = {pp}) needs full gradients; use stage 0 or 1, or pp 1"
        errors.refuse("deepspeed.zero_optimization.stage", zero["stage"], fix)
    if pp > 1 and zero.get("overlap_comm"):
        fix = f"DeepSpeed's pipeline (parallelism.pp = {pp}) would never reduce the gradients; set it to false"
        errors.refuse("deepspeed.zero_optimization.overlap_comm", True, fix)


def _notices(written: object, normalised: Mapping[str, Any]) -> Iterator[str]:
    """Tell the user which "auto" values were filled in, and which settings have no effect."""
    given, final = ({dotted(path): value for path, value in leaves(block)} for block in (written, normalised))

    def outcome(key: str) -> str:
        if key.endswith(".enabled"):
            return "off"
        if key.endswith("_num_steps") and final.get(key, "auto") == "auto":
            return "from train"
        return str(final.get(key, "from the other batch keys" if key in BATCH_KEYS else "default"))

    def keys_containing(parts: tuple[str, ...]) -> list[str]:
        return [key for key in final if any(part in key for part in parts)]

    autos = [key for key, value in given.items() if value == "auto"]
    if autos := [key for key in autos if "scheduler" in normalised or not key.startswith("scheduler.")]:
        yield f"{FILLED_IN} ({', '.join(f'{key}: {outcome(key)}' for key in autos)})."
    if logs := [key for key in _LOG_KEYS if final.get(key)]:
        yield f"deepspeed: {', '.join(logs)} only changes DeepSpeed's own log."
    if saves := keys_containing(_CHECKPOINTS):
        yield f"deepspeed: {', '.join(saves)} only concerns DeepSpeed's own checkpoints, which ds_tp does not write."
    if others := [key for key in keys_containing(_ELSEWHERE) if final[key]]:
        yield f"deepspeed: {', '.join(others)} only concerns parts of DeepSpeed that ds_tp does not run."
    if (stage := final.get(f"{_ZERO}stage")) is None:
        return
    unused: tuple[str, ...] = (f"{_ZERO}allgather_partitions", "allgather_bucket_size")  # torch gathers in one call
    unused += (_ZERO,) if stage == 0 else _ONLY_STAGE_3 if stage < 3 else ("round_robin_gradients",)
    if idle := [key for key in keys_containing(unused) if key != f"{_ZERO}stage"]:
        yield f"deepspeed: ZeRO stage {stage} does not use {', '.join(idle)}."
