"""What images change in the text decoder: its embeddings, its first layers, its positions and its mask.

The model's `forward` is called as for text. Its own code for images would wait for the device, and would expect the
features of full rows.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.collator import Batch
from ds_tp.context_parallel.look_ahead import MutualSpan
from ds_tp.hf.towers import joining_module
from ds_tp.models.images.inputs import GRIDS, Images
from ds_tp.models.patching import override_attrs


@contextmanager
def with_features(decoder: nn.Module, index: Tensor, features: Sequence[Tensor]) -> Iterator[None]:
    """Replace the embeddings at `index` by the first `features`, and add the others after the first layers."""
    embeddings, *deepstack = features

    def merge(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        text = kwargs["inputs_embeds"]
        merged = {"inputs_embeds": text.index_copy(1, index, embeddings.to(text.dtype).unsqueeze(0))}
        if deepstack and len(index):
            merged |= {"visual_pos_masks": index, "deepstack_visual_embeds": deepstack}
        return args, kwargs | merged

    with (
        decoder.register_forward_pre_hook(merge, prepend=True, with_kwargs=True),
        override_attrs({(decoder, "_deepstack_process"): _add_at}),
    ):
        yield


def _add_at(hidden_states: Tensor, index: Tensor, features: Tensor) -> Tensor:
    return hidden_states.index_add(1, index, features.to(hidden_states.dtype).unsqueeze(0))


def has_three_axes(model: Any) -> bool:
    """Whether an image's tokens get their row and column as positions."""
    return hasattr(joining_module(model), "get_rope_index")


def forward_options(model: Any, batch: Batch, images: Images, dp_rank: int) -> dict[str, Tensor]:
    """The arguments that the images add to the model's `forward`, for this cp rank's rows end to end."""
    device, taken = batch.input_ids.device, inspect.signature(type(model).forward).parameters
    # Types of 0 are enough for the model to choose its kinds of mask. Attention takes the spans from the host.
    options = {name: torch.zeros_like(batch.input_ids).view(1, -1) for name in images.token_types if name in taken}
    if has_three_axes(model) and (images.tokens or images.positions is not None):
        full = _three_axis_positions(model, batch, images, dp_rank).movedim(0, 2)
        options["position_ids"] = to_device(batch.split.take(full).movedim(2, 0).reshape(3, 1, -1), device)
    return options


def _three_axis_positions(model: Any, batch: Batch, images: Images, dp_rank: int) -> Tensor:
    """`[3, batch, length]`. The model finds them for one document at a time, since it knows nothing of packing."""
    if images.positions is not None:
        return F.pad(images.positions, (0, batch.split.length - batch.length))
    numbers = images.numbers()
    if images.dp_ranks is not None:
        numbers = numbers[images.dp_ranks == dp_rank]
    positions = batch.full_position_ids.repeat(3, 1, 1)
    for document in batch.split.documents():
        input_ids = batch.full_input_ids[document]
        if count := int((types := (input_ids == images.token_id).long()).sum()):
            grids, numbers = images.extents[GRIDS][numbers[:count].unique()], numbers[count:]
            found, _ = joining_module(model).get_rope_index(input_ids, mm_token_type_ids=types, image_grid_thw=grids)
            positions[:, *document] = found
    return positions


def mutual_spans(batch: Batch) -> tuple[MutualSpan, ...]:
    """Each run of marked image tokens within a document. They see each other in the layers whose mask says so."""
    if not (batch.images and batch.images.token_types):
        return ()
    is_image = batch.full_input_ids == batch.images.token_id
    continues = is_image[:, 1:] & is_image[:, :-1] & (batch.full_position_ids[:, 1:] != 0)
    firsts, lasts = ((is_image & ~F.pad(continues, side)).nonzero().tolist() for side in ((1, 0), (0, 1)))
    return tuple(MutualSpan(row, range(first, last + 1)) for (row, first), (_, last) in zip(firsts, lasts, strict=True))
