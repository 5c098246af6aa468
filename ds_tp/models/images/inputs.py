"""A batch's images as a processor gives them, and which of its tokens stand for which image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from ds_tp.context_parallel.collator import Samples
from ds_tp.errors import UserError

PIXELS, GRIDS, SIZES = IMAGE_INPUTS = ("pixel_values", "image_grid_thw", "image_sizes")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_OTHER_MEDIA = {"pixel_values_videos": "video", "video_grid_thw": "video"}
_OTHER_MEDIA |= dict.fromkeys(("input_features", "input_values", "audio_values", "audio_input_features"), "sound")
MEDIA_INPUTS = (*IMAGE_INPUTS, *_OTHER_MEDIA)
_SAMPLED = "If the model has generated the image token, put that in suppress_tokens."


@dataclass(frozen=True)
class Images:
    """A batch's images, in the order of their tokens. Only the pixels may be on a device.

    Attributes:
        extents: each image's grid of patches or its size, by the input's name. It is empty if all are of one size.
        tokens: the number of tokens of each image.
        token_types: the inputs in which the batch marked its images' tokens.
        positions: the three-axis positions, `[3, batch, length]`, if the batch came with them.
        dp_ranks: if all dp ranks were given these images, the dp rank that has each of their tokens.
    """

    token_id: int
    pixel_values: Tensor = field(default_factory=lambda: torch.empty(0))
    extents: Mapping[str, Tensor] = field(default_factory=dict)
    tokens: Sequence[int] = ()
    token_types: Sequence[str] = ()
    positions: Tensor | None = None
    dp_ranks: Tensor | None = None

    @classmethod
    def of(cls, samples: Samples, token_id: int) -> Self:
        """Match the images to the tokens. Each image has a number of them in proportion to its area."""
        if not has_images(samples):
            return cls(token_id)
        pixel_values = torch.as_tensor(samples[PIXELS])
        extents = {name: torch.as_tensor(samples[name]).cpu() for name in (GRIDS, SIZES) if name in samples}
        areas = areas_of(extents, len(pixel_values))
        if len(pixel_values) != (rows := int(areas.sum()) if GRIDS in extents else len(areas)):
            raise UserError(f"pixel_values has {len(pixel_values)} rows, but {min(extents)} describes {rows}.")
        is_image = torch.as_tensor(samples["input_ids"]).cpu() == token_id
        shares = areas * is_image.sum()
        if not is_image.any() or (shares % areas.sum()).any():
            raise mismatch(int(is_image.sum()), len(areas))
        types = {name: torch.as_tensor(samples[name]).cpu() for name in TOKEN_TYPES if name in samples}
        marks = {name: marked for name, marked in types.items() if marked.any()}
        if wrong := [name for name, marked in marks.items() if not torch.equal(marked.long(), is_image.long())]:
            raise UserError(
                f"{wrong[0]} must be 1 at the images' tokens, and 0 elsewhere. Pad it as input_ids are padded: to "
                f"generate, the processor needs padding_side='left'. {_SAMPLED}"
            )
        return cls(token_id, pixel_values, extents, (shares // areas.sum()).tolist(), tuple(marks))

    @property
    def summary(self) -> list[Any]:
        """What the ranks that share the images must agree on. The pixels are left out: only one rank reads each."""
        return [self.extents, self.tokens, self.token_types, self.positions]

    def numbers(self) -> Tensor:
        """For each image token, the number of its image."""
        return torch.repeat_interleave(torch.tensor(self.tokens, dtype=torch.long))

    def select(self, numbers: Sequence[int]) -> dict[str, Tensor]:
        """The model's inputs for some of the images."""
        if not numbers:
            return {}
        pixels = self.pixel_values.split(self.extents[GRIDS].prod(1).tolist() if GRIDS in self.extents else 1)
        extents = {name: extent[list(numbers)] for name, extent in self.extents.items()}
        return {PIXELS: torch.cat([pixels[number] for number in numbers]), **extents}


def has_images(samples: Samples) -> bool:
    return samples.get(PIXELS) is not None and len(samples[PIXELS]) > 0


def areas_of(extents: Mapping[str, Tensor], images: int) -> Tensor:
    """Each image's patches or pixels, or 1 if all are of one size."""
    return next((extent.long().prod(1) for extent in extents.values()), torch.ones(images, dtype=torch.long))


def part_of(samples: Mapping[str, Tensor], index: Any, images: Images | None) -> dict[str, Tensor]:
    """Index each field of the samples, and keep those of their `images` whose tokens remain."""
    part = {name: values[index] for name, values in samples.items() if name not in IMAGE_INPUTS}
    if not (images and images.tokens):
        return part
    is_image = samples["input_ids"].cpu() == images.token_id
    numbers = torch.full(is_image.shape, -1).masked_scatter(is_image, images.numbers())[index]
    kept, counts = (each.tolist() for each in numbers[numbers >= 0].unique(return_counts=True))
    if counts != [images.tokens[number] for number in kept]:
        raise mismatch(sum(images.tokens), len(images.tokens))
    return part | images.select(kept)


def refuse_other_media(samples: Samples) -> None:
    for name, medium in _OTHER_MEDIA.items():
        if samples.get(name) is not None:
            raise UserError(f"A parallelized model takes text and images, but no {medium}. Remove {name}.")


def mismatch(tokens: int, images: int) -> UserError:
    return UserError(
        f"The {tokens} image tokens in input_ids do not match the batch's {images} images. If rows are truncated, "
        "raise their maximum length (under TRL, set max_length=None), so that no image loses a token. "
        f"{_SAMPLED}"
    )
