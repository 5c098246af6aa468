"""The reference of a check: the unmodified model, which rank 0 builds and trains alone."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ds_tp import hub
from ds_tp.comm.control import on_first_rank
from ds_tp.comm.topology import Topology
from ds_tp.config import ModelConfig
from ds_tp.context_parallel.collator import Samples
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.config import build_model, meta_model, model_class_of, read_quantization
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.hub_kernels import remove_hub_kernels, without_hub_kernels
from ds_tp.hf.moe import is_expert_stack
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.models.lora.peft_model import describe, is_peft_model, parameters_of
from ds_tp.models.lora.record import from_peft
from ds_tp.models.recurrence import torch_form
from ds_tp.models.reference import documents_of, fields_of, images_of, logits_of
from ds_tp.models.trainable import select_trained
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import TensorSource, read_full
from ds_tp.verification.result import relative

Step = Callable[[Any, Samples], Tensor]
TASK = "Verifying"
LEARNING_RATE = 0.01
_NEAR_TIE_MARGIN = 1e-5  # of the best score


def untouched_model(model: ModelConfig, hf_config: HfConfig, weights: TensorSource) -> nn.Module:
    """Build the unmodified transformers model, under peft if the run trains LoRA.

    transformers itself loads a pretrained model, so that our reading of its files is checked too. A quantised one gets
    our decoded values instead: transformers' loaders need a GPU or other packages, or misread short blocks.
    """
    # SDPA would drop a soft cap or sinks in silence, and the grouped experts refuse some widths.
    has_cap = getattr(hf_config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    has_sinks = any("sink" in name for name in meta_model(hf_config).state_dict())
    options = {"attn_implementation": "eager" if has_cap or has_sinks else None, "experts_implementation": "eager"}
    with without_hub_kernels():
        reference = _base_model(model, hf_config, weights, options)
    if model.has_lora or model.freeze:
        reference = select_trained(reference, model, dropout=False)
    if model.has_lora:
        parameters = parameters_of(reference)
        for name, shape in describe(reference).shapes.items():
            from_peft(name, parameters[name].detach(), shape).copy_(read_full(weights, name, shape))
    return reference


def _base_model(model: ModelConfig, hf_config: HfConfig, weights: TensorSource, options: dict[str, Any]) -> Any:
    if model.init == "pretrained" and not read_quantization(model):
        options |= {"config": hf_config if model.overrides else None, "ignore_mismatched_sizes": model.sets_vocabulary}
        folder = hub.config_folder(str(model.name_or_path))
        reference, report = model_class_of(hf_config).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        missing = {name for name, *_ in report["mismatched_keys"]} | set(packings_of(weights))  # grown or rounded
    else:
        reference = build_model(hf_config, **options)
        missing = reference.state_dict().keys()
    for name, tensor in reference.state_dict().items():
        if name in missing:
            tensor.copy_(read_full(weights, name, tuple(tensor.shape)))
    return reference


def clip_divisor(norm: float, limit: float) -> float:
    return max(1.0, (norm + 1e-6) / limit) if limit > 0 else 1.0


class ReferenceModel:
    """The reference, which rank 0 trains and whose results all ranks get. All ranks must call each public method."""

    def __init__(self, reference: Any, step: Step, topology: Topology) -> None:
        self._model: Any = reference if topology.rank == 0 else None
        self._named = {}
        if self._model is not None:
            remove_hub_kernels(self._model)
            self._named = dict(self._model.named_parameters())
        self._adapter_shapes = {}
        if is_peft_model(self._model):
            self._named, self._adapter_shapes = parameters_of(self._model), describe(self._model).shapes
            self._model = reference.get_base_model()
        self._parameters = list(self._named.values())
        self._step, self._device = step, topology.device
        self.shapes = on_first_rank(TASK, self._local_shapes)

    def backward(self, batch: Samples) -> tuple[float, float]:
        """Run forward and backward, and return the loss and the gradient norm."""
        with torch.random.fork_rng(devices=[]):  # the tp ranks' generators must stay alike
            return on_first_rank(TASK, lambda: self._local_backward(batch))

    def without_near_ties(self, batch: Samples) -> tuple[Samples, int]:
        """The batch with the targets after a near-tie in routing masked, and the number of those."""
        with torch.random.fork_rng(devices=[]):
            labels, left_out = on_first_rank(TASK, lambda: self._local_near_ties(batch))
        return batch if labels is None else {**batch, "labels": labels}, left_out

    def weight(self, name: str) -> Tensor:
        return self._broadcast(name, lambda parameter: parameter.detach())

    def gradient(self, name: str) -> Tensor:
        return self._broadcast(name, lambda parameter: parameter.grad)

    @torch.no_grad()
    def descend(self, norm: float, clip: float) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=LEARNING_RATE / clip_divisor(norm, clip))

    def copy_weights(self) -> list[Tensor]:
        """Copy the weights to rank 0's host. The other ranks get an empty list."""
        return [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]

    def rounding(self, start: list[Tensor], batches: Sequence[Samples], clip: float, seed: int) -> float:
        """The worst error between two runs of the reference: from `start`, and from weights one rounding away.

        Every sum then rounds in another way, as it does in another layout. Unlike a run in fp64, this works with
        any model and any step function.
        """
        generator = torch.Generator().manual_seed(seed)
        start, nudged = list(start), [_nudged(weight, generator) for weight in start]
        return max(on_first_rank(TASK, partial(self._local_rounding, start, nudged, batch, clip)) for batch in batches)

    def _local_rounding(self, weights: list[Tensor], nudged: list[Tensor], batch: Samples, clip: float) -> float:
        loss, norm, grads = self._local_step(nudged, batch, clip)
        true_loss, true_norm, true_grads = self._local_step(weights, batch, clip)
        pairs = [pair for pair in zip(grads, true_grads, strict=True) if pair[0] is not None and pair[1] is not None]
        errors = [relative(_norm(grad - true), _norm(true), true_norm) for grad, true in pairs]
        return max(relative(abs(loss - true_loss), abs(true_loss)), relative(abs(norm - true_norm), true_norm), *errors)

    def _local_step(self, weights: list[Tensor], batch: Samples, clip: float) -> tuple[float, float, list[Any]]:
        """Move `weights` by one step. Returns the loss, the gradient norm and the gradients."""
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.detach().copy_(weight)
        loss, norm = self._local_backward(batch)
        self.descend(norm, clip)
        weights[:] = self.copy_weights()
        return loss, norm, [parameter.grad for parameter in self._parameters]

    def _local_shapes(self) -> dict[str, tuple[int, ...]]:
        if self._model is None:
            raise UserError("Rank 0 must pass the reference model.")
        return {name: tuple(parameter.shape) for name, parameter in self._named.items()} | self._adapter_shapes

    def _local_near_ties(self, batch: Samples) -> tuple[Tensor | None, int]:
        with torch_form(self._model):
            return without_near_ties(self._model.train(), batch)

    def _local_backward(self, batch: Samples) -> tuple[float, float]:
        self._model.zero_grad()
        with torch_form(self._model):
            loss = self._step(self._model.train(), batch)
        norms = [_norm(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        return float(loss.detach()), math.hypot(*norms)

    def _broadcast(self, name: str, pick: Callable[[nn.Parameter], Tensor | None]) -> Tensor:
        tensor = torch.zeros(self.shapes[name], device=self._device)
        if self._model is not None and (value := pick(self._named[name])) is not None:
            tensor.copy_(from_peft(name, value, self.shapes[name]))
        dist.broadcast(tensor, 0)
        return tensor


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _nudged(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Move each element to its neighbour in fp32, up or down at random. Zeros stay."""
    return weight.nextafter(2 * weight * torch.randint(2, weight.shape, generator=generator, dtype=torch.uint8))


class InMemorySource(dict[str, Tensor]):
    """A `TensorSource` in memory."""

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name not in self or self[name].shape != shape:
            raise UserError(f"The reference has no parameter {name} of shape {shape}.")
        return box.of(self[name])


class _NearTies(TorchFunctionMode):
    """Watches each `topk` over a document, and finds the `first` token whose choice is nearly tied."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.first = self._tokens = tokens

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and len(scores := args[0]) == self._tokens:
            top_k = result[0].shape[-1]
            if top_k < scores.shape[-1]:
                ranked = scores.sort(descending=True).values
                best, last, next_best = ranked[..., 0], ranked[..., top_k - 1], ranked[..., top_k]
                # Scores that are all equal, as from a router of zeros, are so in every layout.
                is_close = (last - next_best <= _NEAR_TIE_MARGIN * best.abs()) & (best > ranked[..., -1])
                self.first = min([self.first, *is_close.reshape(self._tokens, -1).any(1).nonzero()[:1, 0].tolist()])
        return result


@torch.no_grad()
def without_near_ties(reference: nn.Module, samples: Samples) -> tuple[Tensor | None, int]:
    """Mask each document's labels from its first near-tie in routing on. Also returns how many that masks.

    Rounding may settle a near-tie either way, and both results are right.
    """
    if not any(is_expert_stack(owner, each) for owner in reference.modules() for each in owner.parameters(False)):
        return None, 0
    input_ids, labels, position_ids = fields_of(samples, next(reference.parameters()).device)
    labels, left_out = labels.clone(), 0
    for document in documents_of(position_ids):
        images = images_of(reference, samples, document)
        with _NearTies(len(input_ids[document])) as ties:
            logits_of(reference, input_ids[document][None], position_ids[document][None], **images)
        affected = labels[document][ties.first + 1 :]
        left_out += int((affected != IGNORE_INDEX).sum())
        affected.fill_(IGNORE_INDEX)
    return labels.cpu() if left_out else None, left_out
