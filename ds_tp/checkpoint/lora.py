"""What a checkpoint holds of a LoRA run: the adapter, and a fingerprint in place of the frozen base model.

The fingerprint is a sum over all elements, each weighted by its position. So each rank can sum its own shards, and the
result depends on neither the layout nor the files. There is one sum for each precision that the weights can be held in.
A packed weight is summed by its bytes, which each precision holds exactly.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ds_tp.checkpoint.manifest import Manifest
from ds_tp.comm.control import on_every_rank
from ds_tp.errors import UserError
from ds_tp.models.lora.record import Lora
from ds_tp.models.packing import counted_part
from ds_tp.models.stage import stage_of
from ds_tp.sharding.placement import Box
from ds_tp.sharding.random import derive_seed

if TYPE_CHECKING:  # these import DeepSpeed, which an export does not need
    from ds_tp.engine.backend import Backend
    from ds_tp.engine.optimizers import Fragment

Fingerprint = dict[str, int]

_BITS = {"float32": torch.int32, "bfloat16": torch.int16, "float16": torch.int16}
_ELEMENTS = 2**20  # at a time
_MIXER = 0x2545F4914F6CDD1D
_fingerprints: WeakKeyDictionary[nn.Module, Fingerprint] = WeakKeyDictionary()


def fingerprint(pieces: Iterable[tuple[str, Box, Tensor]], dtype: torch.dtype = torch.float32) -> Fingerprint:
    """Compute the fingerprint of boxes of named tensors. If they are held in 16 bits, only that `dtype` gets one."""
    totals = dict.fromkeys(_BITS if dtype == torch.float32 else [str(dtype).removeprefix("torch.")], 0)
    for name, box, values in pieces:
        rows, columns = (_weights(derive_seed(name, axis), span, values.device) for axis, span in enumerate(box))
        height = max(1, _ELEMENTS // len(columns))
        for precision in totals:
            parts = (part.to(getattr(torch, precision)).view(_BITS[precision]) for part in values.split(height))
            totals[precision] += int((torch.cat([(bits * columns).sum(1) for bits in parts]) * rows).sum())
    return total([totals])


def total(parts: list[Fingerprint]) -> Fingerprint:
    """Add up the fingerprints of the parts of a model."""
    return {precision: sum(part[precision] for part in parts) % 2**64 for precision in parts[0]}


def check_same_base(stored: Mapping[str, int], now: Fingerprint, checkpoint: object, base: str | None) -> None:
    if not (shared := stored.keys() & now.keys()):
        raise UserError(
            f"{checkpoint} identifies its base model only in {min(stored)}. Resume in that precision, or in fp32."
        )
    if any(stored[precision] != now[precision] for precision in shared):
        raise UserError(
            f"{checkpoint} holds an adapter for {base or 'another base model'} as it was in training, "
            "and the base model's weights differ from those. Name a copy of the same base."
        )


def _weights(seed: int, places: range, device: torch.device) -> Tensor:
    """Return a pseudo-random weight for each position. All are odd, so a change to one element always shows."""
    mixed = (torch.arange(places.start, places.stop, device=device) ^ seed) * _MIXER
    return (mixed ^ (mixed >> 32)) * _MIXER | 1


def lora_of(backend: "Backend") -> Lora | None:
    return getattr(stage_of(backend.model), "lora", None)


def stored_fragments(backend: "Backend") -> list["Fragment"]:
    """Return the fragments that a checkpoint holds: with LoRA only the adapter's, and otherwise all."""
    names = lora.shapes if (lora := lora_of(backend)) else None
    return [fragment for fragment in backend.fragments() if names is None or fragment.name in names]


def base_fingerprint(backend: "Backend") -> Fingerprint | None:
    """Compute the frozen base model's fingerprint, or return None without LoRA. All ranks must call it."""
    if (lora := lora_of(backend)) is None:
        return None
    if backend.model not in _fingerprints:
        names, parameters = lora.shapes, dict(backend.model.named_parameters())
        dtype = next(filter(Tensor.is_floating_point, parameters.values())).dtype
        pieces = (
            (fragment.name, counted, values[counted.within(box)])
            for fragment in backend.fragments()
            if fragment.name not in names
            for box, values in fragment.pieces(fragment.master_buffer, fragment.owned)
            if (counted := counted_part(parameters[fragment.name], box)).size
        )
        _fingerprints[backend.model] = total(
            on_every_rank("Reading the base model", lambda: fingerprint(pieces, dtype))
        )
    return _fingerprints[backend.model]


def check_same_lora(backend: "Backend", directory: Path, manifest: Manifest) -> None:
    """Refuse a checkpoint whose adapter or base model does not fit this engine. All ranks must call it."""
    now, then = lora_of(backend), manifest.lora
    if (now is None) != (then is None):
        raise UserError(f"{directory} holds {'a LoRA adapter' if then else 'no LoRA adapter'}, unlike this model.")
    if now and then:
        for name in now.targets.keys() & then.targets.keys():
            if (scale := then.targets[name].scale) != now.targets[name].scale:
                raise UserError(f"{directory} scales the adapter of {name} by {scale}, not {now.targets[name].scale}.")
        check_same_base(manifest.base_fingerprint or {}, base_fingerprint(backend) or {}, directory, then.base)
