"""The parity probe for images. A tiny parallel copy must equal the unmodified one on rows that have some."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ds_tp.config import ParallelismConfig
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import RunError, UserError
from ds_tp.hf.fields import HfConfig, dropout_rates
from ds_tp.hf.towers import has_vision_tower, joining_module, tower_parameters
from ds_tp.models.images.inputs import GRIDS, PIXELS, SIZES, TOKEN_TYPES, Images, areas_of
from ds_tp.models.images.tower import features_of
from ds_tp.models.recurrence import torch_form
from ds_tp.models.spec import ImageForm, ProbeResult
from ds_tp.probe.admission import cached
from ds_tp.probe.shrink import brief
from ds_tp.probe.trial import Trial, layers_of_every_kind, undisturbed

_SHAPES = torch.tensor([[2, 3], [3, 4], [4, 2]])  # in tokens, where the model takes any
_SIDE = 4  # in patches, where it takes only one size
_STARTS = ((0, 12), (0, 30), (1, 9))  # in `Trial`'s rows: two in one document, and all across a cp rank's edge
_NARROW = {"hidden_size": 32, "embed_dim": 32, "head_dim": 16, "intermediate_size": 32}
_NARROW |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2)
_TEXT_WIDTHS = ("hidden_size", "out_hidden_size", "projection_dim", "text_hidden_size")


def image_form(model: Any, layout: ParallelismConfig, findings: ProbeResult) -> ImageForm:
    """How the model takes images at the tiers of `findings`. Raises `UserError` if it would not be exact."""
    if not has_vision_tower(model):
        raise UserError(f"{type(model).__name__} has no vision tower, so it takes no images.")
    if (form := cached(_probe, ImageForm, model, layout, findings)).problem:
        raise UserError(
            f"{type(model).__name__} cannot take images when it is parallelized: {form.problem.rstrip('.')}. It still "
            "trains on text, with images=False. Qwen3-VL, Qwen3.5, Gemma 3 and Mistral 3 take images."
        )
    return form


def _probe(model: Any, layout: ParallelismConfig, findings: ProbeResult) -> ImageForm:
    if not findings.sharding:
        return ImageForm(problem="its code runs only one document at a time")
    with undisturbed(), torch_form(model):
        try:
            trial = _ImageTrial(model)
        except (MemoryError, TimeoutError) as error:  # no fault of the model's, so it must not be remembered as one
            raise RunError(f"The parity probe could not finish: {brief(error)}") from error
        except Exception as error:  # the model's own code may raise anything
            return ImageForm(problem=f"a tiny copy fails on the probe's images even untouched ({brief(error)})")
        problem = trial.problem(replace(findings, images=trial.form), layout.tp, min(layout.cp, 2))
    return replace(trial.form, problem=problem and f"in a tiny copy, {problem}")


class _ImageTrial(Trial):
    """The tower keeps its depth, so that its weights have their real names, and the same ones go unused."""

    def __init__(self, model: Any) -> None:
        self._full_config = model.config
        deepstack = getattr(model.config.vision_config, "deepstack_visual_indexes", None) or ()
        super().__init__(model, layers=max(layers_of_every_kind(model), len(deepstack) + 1))

    def _prepare(self, model_class: Any, hf_config: HfConfig) -> None:
        hf_config = _with_narrow_tower(hf_config, self._full_config)
        torch.default_generator.manual_seed(0)
        inputs, features = _accepted_images(model_class._from_config(copy.deepcopy(hf_config), dtype=torch.float32))
        input_ids, token_id = self._samples["input_ids"], hf_config.image_token_id
        is_image = torch.zeros_like(input_ids, dtype=torch.bool)
        for (row, start), rows in zip(_STARTS, features, strict=True):
            is_image[row, start : start + len(rows)] = True
        is_special = (input_ids == token_id) | (input_ids == (getattr(hf_config, "video_token_id", None) or -1))
        input_ids = input_ids.masked_fill(is_special, int(input_ids[~is_special][0])).masked_fill(is_image, token_id)
        labels = input_ids.masked_fill(is_image | (self._samples["labels"] == IGNORE_INDEX), IGNORE_INDEX)
        types = inspect.signature(model_class.forward).parameters.keys() & TOKEN_TYPES
        self._samples |= {"input_ids": input_ids, "labels": labels, **inputs, **dict.fromkeys(types, is_image.long())}

        super()._prepare(model_class, hf_config)
        reached = (name for name in tower_parameters(self._reference) if self._grads[name] is not None)
        levels = features[0].shape[1] // hf_config.get_text_config(decoder=True).hidden_size
        self.form = ImageForm(tuple(name for name in inputs if name != PIXELS), levels, tuple(reached))


def _with_narrow_tower(tiny: HfConfig, full: HfConfig) -> HfConfig:
    fields, vision = tiny.to_dict(), full.vision_config.to_dict()
    widths = [each.get_text_config(decoder=True).hidden_size for each in (full, tiny)]
    # A tower's own width may equal the text's by chance. In Qwen2-VL, embed_dim is that width, and hidden_size is not.
    outputs = [name for name in _TEXT_WIDTHS if vision.get(name) == widths[0]]
    outputs = [name for name in outputs if name != "hidden_size" or "embed_dim" in vision]
    vision |= {name: size for name, size in _NARROW.items() if vision.get(name)} | dict.fromkeys(outputs, widths[1])
    vision |= dict.fromkeys(dropout_rates(vision), 0.0)
    if "image_size" in vision:
        vision["image_size"] = (torch.tensor(vision["patch_size"]) * _SIDE).tolist()
    if "mm_tokens_per_image" in fields:
        fields["mm_tokens_per_image"] = _SIDE**2
    return type(tiny).from_dict(copy.deepcopy(fields | {"vision_config": vision}))


@torch.no_grad()
def _accepted_images(model: Any) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Random images in the first form for which the tower gives tokens in proportion to area, and their features."""
    errors = []
    for inputs in _random_images(model.config, inspect.signature(joining_module(model).get_image_features).parameters):
        extents = {name: extent for name, extent in inputs.items() if name != PIXELS}
        images, areas = Images(0, inputs[PIXELS], extents), areas_of(extents, len(_SHAPES)).tolist()
        try:
            features = [features_of(model, images.select([number])) for number in range(len(areas))]
            if len({area / len(rows) for area, rows in zip(areas, features, strict=True)}) == 1:
                return inputs, features
        except (MemoryError, TimeoutError):
            raise
        except Exception as error:  # the model's own code may raise anything
            errors.append(f": {brief(error)}")
    raise UserError(f"its tower takes neither {PIXELS} alone, nor with {GRIDS} or {SIZES}{''.join(errors[:1])}")


def _random_images(hf_config: HfConfig, taken: Any) -> Iterator[dict[str, Tensor]]:
    vision = hf_config.vision_config
    patch, frames = int(torch.tensor(vision.patch_size).max()), getattr(vision, "temporal_patch_size", 1)
    merge = getattr(vision, "spatial_merge_size", None) or getattr(hf_config, "spatial_merge_size", 1)
    if GRIDS in taken:
        grids = torch.nn.functional.pad(_SHAPES * merge, (1, 0), value=1)
        for shape in ([3 * frames * patch**2], [3, patch, patch]):
            yield {PIXELS: torch.randn(int(grids.prod(1).sum()), *shape), GRIDS: grids}
    if SIZES in taken:
        sizes = _SHAPES * merge * patch
        yield {PIXELS: torch.randn(len(sizes), 3, *sizes.amax(0).tolist()), SIZES: sizes}
    yield {PIXELS: torch.randn(len(_SHAPES), 3, _SIDE * patch, _SIDE * patch)}
