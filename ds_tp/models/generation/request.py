"""The arguments of a call of `generate`: which are refused, which go by row, and which need all the rows."""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from ds_tp.errors import UserError
from ds_tp.models.images.inputs import MEDIA_INPUTS, TOKEN_TYPES, part_of
from ds_tp.models.stage import Stage

_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", *TOKEN_TYPES)
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_PASSED_ON = (*_CALLBACKS, "generation_config", "tokenizer", "logits_to_keep")
_REFUSED_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "max_time", "compile_config")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_CACHES = (None, "dynamic", "hybrid", "offloaded")


class Request:
    """A checked call of `generate`.

    Attributes:
        inputs: the tensors that have a row for each prompt.
        images: those of the prompts, if they have any.
        settings: the model's generation config, with the call's settings over it. What neither sets is None.
    """

    def __init__(self, stage: Stage, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model = stage.model
        given = inspect.signature(GenerationMixin.generate).bind(model, *args, **kwargs).arguments
        given |= given.pop("kwargs", {})
        del given["self"]
        given.pop("synced_gpus", None)  # we keep the ranks in step
        given.pop("labels", None)  # Seq2SeqTrainer passes them, and transformers drops them too
        if (input_ids := given.pop("inputs", None)) is not None:
            given["input_ids"] = input_ids
        self.inputs = {name: field for name in _BY_TOKEN if (field := given.pop(name, None)) is not None}
        media = {name: field for name in MEDIA_INPUTS if (field := given.pop(name, None)) is not None}
        self._model, self._options = model, given

        self.settings: Any = copy.deepcopy(given.get("generation_config") or GenerationConfig())
        self.settings.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
        others = self.settings.update(**given)
        self._refuse([name for name, value in others.items() if value is not None and name not in _PASSED_ON])
        self._check_inputs()
        self.images = stage.images_in(self.inputs | media)

    @property
    def needs_all_rows(self) -> str | None:
        """Name an option whose result would change if the rows ran apart, or which may go by their number."""
        settings = self.settings
        reasons = {name: self._options.get(name) for name in _CALLBACKS} | {
            "num_beams": (settings.num_beams or 1) > 1,
            "return_dict_in_generate": settings.return_dict_in_generate,
            "stop_strings": settings.stop_strings and not self._eos_ids,  # a row that has stopped then goes on
        }
        return next((name for name, applies in reasons.items() if applies), None)

    @property
    def pad_id(self) -> int:
        """What transformers puts after a row's end. With no end token, all rows are equally long."""
        pad_id = self.settings.pad_token_id
        return next(iter(self._eos_ids), 0) if pad_id is None else int(pad_id)

    def left_padding(self) -> list[int]:
        """The number of masked tokens before each prompt. With no mask, transformers looks for the pad token."""
        input_ids, mask = self.inputs["input_ids"], self.inputs.get("attention_mask")
        if mask is None:
            is_telling = self.settings.pad_token_id is not None and self.pad_id not in self._eos_ids
            mask = input_ids != self.pad_id if is_telling else torch.ones_like(input_ids)
        return (mask != 0).int().argmax(1).tolist()

    def run(self, rows: slice, device: torch.device, *, use_cache: bool, skipped: int = 0) -> Any:
        """Call the model's original `generate` on these rows. The model does not see their first `skipped` tokens."""
        part = part_of(self.inputs, (rows, slice(skipped, None)), self.images)
        inputs = {name: field.to(device) for name, field in part.items()}
        options = self._options | {"synced_gpus": False} | ({} if use_cache else {"use_cache": False})
        if not skipped:
            return type(self._model).generate(self._model, **inputs, **options)
        for name in ("max_length", "min_length"):  # they count the padding
            if length := getattr(self.settings, name):
                options[name] = max(length - skipped, 0)
        sequences = F.pad(type(self._model).generate(self._model, **inputs, **options), (skipped, 0))
        sequences[:, :skipped] = self.inputs["input_ids"][rows, :skipped]
        return sequences

    @property
    def _eos_ids(self) -> list[int]:
        ids = self.settings.eos_token_id
        return [] if ids is None else torch.as_tensor(ids).flatten().tolist()

    def _refuse(self, unknown: list[str]) -> None:
        settings = self.settings
        refused = unknown + [name for name in _REFUSED_SETTINGS if getattr(settings, name, None)]
        if settings.guidance_scale not in (None, 1):
            refused.append("guidance_scale")
        if settings.cache_implementation not in _CACHES:
            refused.append(f"cache_implementation={settings.cache_implementation!r}")
        if (mode := settings.get_generation_mode()) not in _MODES:
            refused.append(mode.value.replace("_", " "))
        if refused:
            raise UserError(
                f"A parallelized model's generate cannot honour {', '.join(refused)}. Remove that from the call or the "
                "generation config, or generate from an export of the model."
            )

    def _check_inputs(self) -> None:
        input_ids = self.inputs.get("input_ids")
        if not (isinstance(input_ids, Tensor) and input_ids.ndim == 2 and input_ids.numel()):
            raise UserError("generate needs input_ids: a tensor of the shape [prompts, tokens] that is not empty.")
        for name, field in self.inputs.items():
            if field.shape != input_ids.shape:
                raise UserError(
                    f"{name} has the shape {[*field.shape]}. It must match input_ids, {[*input_ids.shape]}."
                )
        size = getattr(self._model.get_input_embeddings(), "num_embeddings", None)
        if size and len(outside := input_ids[(input_ids < 0) | (input_ids >= size)]):
            raise UserError(f"input_ids has the token {int(outside[0])}, outside the model's vocabulary of {size}.")
