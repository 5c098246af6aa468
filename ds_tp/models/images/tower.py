"""The vision tower. Every rank holds all of it, and runs its original code on some of the images.

Ranks thus call it unequally often, or never. ZeRO must not notice: ZeRO-3 gathers its weights with the model's ends,
and on every rank all its gradients come from one node, at the end of backward.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch
from ds_tp.errors import UserError
from ds_tp.hf.towers import joining_module, tower_modules, tower_parameters
from ds_tp.models.images.decoder import forward_options, has_three_axes, with_features
from ds_tp.models.images.exchange import Exchange
from ds_tp.models.images.inputs import PIXELS, SIZES, Images, areas_of, mismatch
from ds_tp.models.partial_grads import partial_grads_of
from ds_tp.models.patching import mapped, override_attrs, wrap_forward
from ds_tp.models.spec import ImageForm, ModelSpec
from ds_tp.models.state import Weights, current_state, running
from ds_tp.tensor_parallel.mappings import sum_gradients


class Tower:
    """Runs a micro-batch's images for a stage.

    Attributes:
        has_gradient: whether an image has given its weights a gradient since the last update, on this dp rank.
    """

    def __init__(self, spec: ModelSpec, form: ImageForm, topology: Topology, layout: ParallelismConfig) -> None:
        self._model, self._form, self._topology = spec.model, form, topology
        self._sequence_parallel = spec.shards_sequence_at_ends(layout)
        self._hidden_size = spec.model.config.get_text_config(decoder=True).hidden_size
        in_text = set(spec.model.parameters()) - set(tower_parameters(spec.model).values())
        self._weights = partial_grads_of(spec.model, topology.tp_pg, but=in_text)
        self.has_gradient = False

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return tower_parameters(self._model)

    @contextmanager
    def showing_images(self, batch: Batch) -> Iterator[dict[str, Tensor]]:
        """Encode the batch's images, and give their features to the decoder's call in this block.

        Yields further arguments for the model's `forward`. All ranks that share the images must enter it.
        """
        images: Images = batch.images or Images(self._model.config.image_token_id)
        self._check(images)
        weights, anchor = self._stand_ins(has_images=bool(images.tokens))
        options = forward_options(self._model, batch, images, self._topology.dp_rank)
        if not (images.tokens or weights):
            yield options
            return
        costs = self._costs(images)
        exchange = Exchange(images, costs, batch, self._topology, sequence_parallel=self._sequence_parallel)
        # transformers may make a frozen tower's output need a gradient, but only on a rank that has an image.
        with torch.set_grad_enabled(bool(weights)), override_attrs(weights):
            parts = self._encode(images, exchange.local_images)
        features = exchange.deliver(torch.cat([anchor, *(part.to(anchor.dtype) for part in parts)]))
        index = to_device(exchange.index, self._topology.device)
        with with_features(self._model.get_decoder(), index, features.split(self._hidden_size, 1)):
            yield options

    def _check(self, images: Images) -> None:
        """Refuse images that do not come as this model's processor gives them."""
        name, expected = type(self._model).__name__, [PIXELS, *self._form.extents]
        if images.tokens and (given := [PIXELS, *images.extents]) != expected:
            raise UserError(f"{name} takes its images as {' and '.join(expected)}, not as {' and '.join(given)}.")
        needs_types = has_three_axes(self._model) and images.tokens and images.positions is None
        if needs_types and "mm_token_type_ids" not in images.token_types:
            raise UserError(f"{name} places its images by mm_token_type_ids. Pass on the one that the processor gives.")

    def _stand_ins(self, *, has_images: bool) -> tuple[Weights, Tensor]:
        """Views of the trained weights, and features with no rows. Backward through those reaches all the weights."""
        dtype = next(self._model.get_input_embeddings().parameters()).dtype
        anchor = torch.empty(0, self._form.levels * self._hidden_size, dtype=dtype, device=self._topology.device)
        trained = [each for each in self._weights if torch.is_grad_enabled() and each.parameter.requires_grad]
        if not trained:
            return {}, anchor
        weights: Sequence[Tensor] = [each.parameter for each in trained]
        if has_images:
            weights = sum_gradients(weights, self._topology.tp_pg)
        anchor, *views = _OneNode.apply(anchor, *weights)
        if has_images:
            anchor.register_hook(self._note_gradient)
        return {each.key: view for each, view in zip(trained, views, strict=True)}, anchor

    def _note_gradient(self, _: Tensor) -> None:
        self.has_gradient = True

    def _costs(self, images: Images) -> list[float]:
        """A layer takes 24 h^2 FLOPs for each patch, and 4 h for each pair of an image's patches."""
        vision, patches = self._model.config.vision_config, areas_of(images.extents, len(images.tokens)).double()
        if SIZES in images.extents:
            patches /= vision.patch_size**2
        return (patches * (6 * vision.hidden_size + patches)).tolist()

    def _encode(self, images: Images, numbers: list[int]) -> list[Tensor]:
        """The features of these images. All ranks raise if those of any do not match the tokens."""
        # Images of any size come padded to the largest, and get one dense mask. Apart, they pay for neither.
        calls = [[number] for number in numbers] if SIZES in images.extents else [numbers] * bool(numbers)
        with running(current_state().part("tower"), sequence_parallel=True):
            parts = [self._encode_together(images, each) for each in calls]
        fit = [len(part) for part in parts] == [sum(images.tokens[number] for number in each) for each in calls]
        axes = ["cp", "tp", *["dp"] * (images.dp_ranks is not None)]
        if images.tokens and not (self._topology.all_equal(fit, *axes) and fit):
            raise mismatch(sum(images.tokens), len(images.tokens))
        return parts

    def _encode_together(self, images: Images, numbers: list[int]) -> Tensor:
        # Mistral 3 squeezes a lone token's dimension away, so such an image runs twice.
        copies = 2 if SIZES in images.extents and images.tokens[numbers[0]] == 1 else 1
        inputs, device = images.select(numbers * copies), self._topology.device
        if SIZES in inputs:
            height, width = inputs[SIZES][0].tolist()
            inputs[PIXELS] = inputs[PIXELS][..., :height, :width]
        if inputs[PIXELS].is_cpu:
            inputs[PIXELS] = to_device(inputs[PIXELS].contiguous(), device)
        with _indices_on_host(device) if images.extents else nullcontext():
            features = features_of(self._model, inputs)
        return features[: len(features) // copies]


def features_of(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """A row for each token of these images: its embedding, and beside that its deepstack features."""

    def rows(features: Tensor | Sequence[Tensor]) -> Tensor:
        return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat([*map(rows, features)])

    output = joining_module(model).get_image_features(**inputs, return_dict=True)
    return torch.cat([*map(rows, [output.pooler_output, *(output.get("deepstack_features") or ())])], 1)


def prepare_tower(model: Any, layout: ParallelismConfig) -> None:
    """Give the tower torch's attention in place of the decoder's, and checkpoint its layers with the decoder's."""
    for module in tower_modules(model):
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = "sdpa" if module._supports_sdpa else "eager"
        if isinstance(module, GradientCheckpointingLayer) and layout.recomputes_layers:
            wrap_forward(module, _recomputed)


def _recomputed(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        partial(forward, **kwargs),
        hidden_states,
        *args,
        use_reentrant=False,
        preserve_rng_state=current_state().seed is not None,
        context_fn=lambda: (nullcontext(), _indices_on_host(hidden_states.device)),
    )


class _OneNode(torch.autograd.Function):
    """The identity. Its backward waits for all its outputs' gradients, and gives zeros for those that have none."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def _indices_on_host(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "cpu" else _IndicesOnHost(device)


class _IndicesOnHost(TorchFunctionMode):
    """Lets a tower take its images' extents on the host, and copies what it derives from them only when it must.

    Towers read those numbers back, some in every layer. On the device, each reading would wait for it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, list[Tensor]()
        mapped((args, kwargs), Tensor, tensors.append)
        on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        if func is torch.as_tensor and on_host and not on_host[0].is_floating_point():
            kwargs = kwargs | {"device": "cpu"}
        elif on_host and not all(tensor.is_cpu for tensor in tensors):
            is_in_place = func is Tensor.__setitem__ or (func.__name__.endswith("_") and func.__name__[-2] != "_")
            args = (*args[:is_in_place], *mapped(args[is_in_place:], Tensor, self._moved))
            kwargs = mapped(kwargs, Tensor, self._moved)
        return func(*args, **kwargs)

    def _moved(self, tensor: Tensor) -> Tensor:
        return to_device(tensor.contiguous(), self._device) if tensor.is_cpu and tensor.ndim else tensor
