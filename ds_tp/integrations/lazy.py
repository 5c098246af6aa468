"""A transformers model whose weights stay in their files until it is sharded, when each rank reads only its shards.

transformers builds the model on the meta device as usual, so the options of `from_pretrained` keep their meaning. Only
its last step is replaced: each parameter becomes an `UnreadParameter`. On the meta device, peft would drop the adapters
that it has just drawn, and a script's edits would be lost. An unread parameter instead passes for one on the CPU, and
reads itself in full if anything uses its values.

A quantised model is built with plain layers, and with no quantiser. Its weights are decoded or packed as they are read.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel, modeling_utils
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils.loading_report import LoadStateDictInfo

from ds_tp.comm.control import on_every_rank
from ds_tp.engine.allocate import adopt
from ds_tp.errors import UserError
from ds_tp.hf.hub_kernels import without_hub_kernels
from ds_tp.hf.quantization import KEY, Quantization, quantization_for_loading
from ds_tp.hf.quantized_weights import Packing, RoundedWeights, packings_of
from ds_tp.integrations.arguments import check_loading_options
from ds_tp.models import hooks
from ds_tp.models.lora.record import from_peft
from ds_tp.models.packing import packings_for
from ds_tp.models.patching import mapped
from ds_tp.models.weights import PretrainedWeights, open_files
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import TensorSource, read_full

# The attributes and methods of a tensor that need none of its values.
_METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "nbytes", "itemsize", "element_size"}
    | {"dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "device", "is_meta", "is_cpu", "is_cuda"}
    | {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "retains_grad", *hooks.PARAMETER_HOOKS}
)
_CLASSIFIER = "AutoModelForSequenceClassification"
# Options of `from_pretrained` that only transformers' own way of reading the files can honour.
_READ_AT_ONCE = ("gguf_file", "key_mapping", "disable_mmap")


def from_pretrained(name_or_path: str | os.PathLike[str], *, images: bool = False, **options: Any) -> Any:
    """Like `AutoModelForCausalLM.from_pretrained`, but the weights stay in their files until they are used.

    Given such a model, each rank of a `ParallelTrainerMixin` reads only its shards. With `images`, the class is that
    of `AutoModelForImageTextToText`.
    """
    auto_class = AutoModelForImageTextToText if images else AutoModelForCausalLM
    return _load_lazily(auto_class.from_pretrained, name_or_path, **options)


@contextmanager
def loading_lazily_in(trl_trainer: type) -> Iterator[None]:
    """In this block, the TRL trainer leaves unread the models that it loads by name."""
    module = sys.modules[trl_trainer.__module__]
    wrappers: dict[str, Callable[..., Any]] = {"create_model_from_path": _load_lazily, "hash_module": _hash_lazily}
    used = wrappers.keys() & vars(module)
    wrapped: dict[str, Any] = {name: partial(wrappers[name], getattr(module, name)) for name in used}
    if "reward_funcs" in inspect.signature(trl_trainer).parameters:  # it loads its reward models with this class
        auto = getattr(module, _CLASSIFIER)
        wrapped[_CLASSIFIER] = SimpleNamespace(from_pretrained=partial(_load_lazily, auto.from_pretrained))
    with patch.multiple(module, **wrapped):
        yield


def _load_lazily(load: Callable[..., Any], name_or_path: str | os.PathLike[str], *others: Any, **options: Any) -> Any:
    check_loading_options(options)
    unset_hf_deepspeed_config()  # under a ZeRO-3 config, transformers would partition the weights over all ranks
    load = partial(load, name_or_path, *others, **options | {"device_map": None})
    if any(map(options.get, _READ_AT_ONCE)) or not options.get("weights_only", True):
        with without_hub_kernels():
            return load()
    quantizer = _Quantizer()
    leave_unread = staticmethod(partial(_leave_unread, PreTrainedModel._load_pretrained_model, quantizer))
    with (
        without_hub_kernels(),
        patch.object(PreTrainedModel, "_load_pretrained_model", leave_unread),
        patch.object(modeling_utils, "get_hf_quantizer", quantizer.take_over),
    ):
        return load()


class _Quantizer:
    """Stands in for transformers' choice of a quantiser, and notes how the weights are stored or must be rounded."""

    stored: Quantization | None = None
    on_loading: Quantization | None = None

    def take_over(self, config: Any, asked: Any, device_map: Any, *_: Any, **__: Any) -> tuple[None, Any, Any]:
        asked = asked.to_dict() if hasattr(asked, "to_dict") else asked
        self.stored, self.on_loading = quantization_for_loading(config.to_dict(), asked)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop(KEY, None)
        return None, config, device_map


def _hash_lazily(hash_module: Callable[[Any], str], model: nn.Module) -> str:
    """Compute TRL's hash of a model, which calls `cpu` on each tensor in turn, with one tensor in memory at a time."""
    tensors = model.state_dict(keep_vars=True)
    readers = {name: SimpleNamespace(cpu=partial(values_of, tensor)) for name, tensor in tensors.items()}
    return hash_module(SimpleNamespace(state_dict=lambda: readers))


def _leave_unread(
    load: Callable[..., Any],
    quantizer: _Quantizer,
    model: Any,
    state_dict: Any,
    files: list[str] | None,
    config: Any,
    *others: Any,
    **more: Any,
) -> Any:
    """Stand in for transformers' step that reads the files. It goes on to tie the weights, and to draw missing ones."""
    if state_dict is not None or not files or others or more:  # or it is an adapter
        return load(model, state_dict, files, config, *others, **more)
    paths, unsharded = [Path(file).absolute() for file in files], deepcopy(model)
    stamps, origin_name = {path: _stamp(path) for path in paths}, str(config.pretrained_model_name_or_path)
    weights = PretrainedWeights(open_files(paths, origin_name), unsharded, quantizer.stored)
    rounding = quantizer.on_loading and RoundedWeights(weights, packings_for(model, quantizer.on_loading), model.dtype)
    source = _Files(rounding or weights, stamps)
    tensors, stored = model.state_dict(keep_vars=True), weights.shapes
    mismatched: set[Any] = set()
    for name in tensors.keys() & stored.keys():
        if (shape := tuple(tensors[name].shape)) != stored[name]:
            mismatched.add((name, torch.Size(stored[name]), torch.Size(shape)))
            continue
        origin = _Origin(source, name, shape, _dtype_of(name, tensors[name], config.dtype_plan))
        tensor: Any = UnreadParameter.of(origin) if isinstance(tensors[name], nn.Parameter) else origin.read_full()
        tensor._is_hf_initialized = True
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensor)
    model._weight_conversions = weights.transforms  # `save_pretrained` reverts them
    return LoadStateDictInfo(tensors.keys() - stored, set(weights.unused_keys), mismatched, [], {}, set()), None


def _dtype_of(name: str, empty: Tensor, plan: Mapping[str, torch.dtype] | None) -> torch.dtype:
    """The dtype in which transformers loads a tensor. `plan` has the patterns of those that it keeps in fp32."""
    planned = (dtype for pattern, dtype in (plan or {}).items() if build_glob_alternation([pattern])[0].search(name))
    return next(planned, empty.dtype)


class _Files:
    """A model's weight files, as they were when it was built."""

    def __init__(self, weights: TensorSource, stamps: Mapping[Path, object]) -> None:
        self.weights, self._stamps = weights, stamps

    def check_unchanged(self) -> None:
        if changed := [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]:
            raise UserError(
                f"{changed[0]} was changed or removed before the model read its weights. Leave it in place until the "
                "trainer first trains, evaluates or saves."
            )


def _stamp(path: Path) -> tuple[int, int] | None:
    return ((stat := path.stat()).st_size, stat.st_mtime_ns) if path.exists() else None


@dataclass(frozen=True)
class _Origin:
    """Where a tensor is stored, and the dtype that the model has it in."""

    files: _Files
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def packing(self) -> Packing | None:
        return packings_of(self.files.weights).get(self.name)

    def read(self, shape: tuple[int, ...], box: Box) -> Tensor:
        """Any other shape than the tensor's asks for its packed bytes."""
        values = self.files.weights.read(self.name, shape, box)
        return values.to(self.dtype) if shape == self.shape else values

    def read_full(self) -> Tensor:
        self.files.check_unchanged()
        return read_full(self.files.weights, self.name, self.shape).to(self.dtype)


class UnreadParameter(nn.Parameter):
    """A parameter that takes no memory. When its values are first used, it reads them and becomes an ordinary one."""

    origin: _Origin

    @classmethod
    def of(cls, origin: _Origin) -> "UnreadParameter":
        one_element = torch.zeros((), dtype=origin.dtype, device="cpu").expand(origin.shape)
        parameter = cls(one_element, requires_grad=origin.dtype.is_floating_point)
        parameter.origin = origin
        return parameter

    @classmethod
    def in_source(cls, weights: Any, name: str, dtype: torch.dtype) -> "UnreadParameter":
        """The parameter for a tensor of a source that has `shapes`, and no files that could change."""
        return cls.of(_Origin(_Files(weights, {}), name, weights.shapes[name], dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = func.__name__ in ("__get__", "__set__")
        if getattr(func.__self__ if is_attribute else func, "__name__", None) not in _METADATA:
            mapped((args, kwargs), cls, cls._read)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.of(self.origin).requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._read()
        return self.__reduce_ex__(protocol)

    def _read(self) -> None:
        with torch.inference_mode(False):  # training may follow
            values = self.origin.read_full()
        del self.origin
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values


def values_of(tensor: Tensor) -> Tensor:
    """The tensor's values on the CPU. An unread parameter stays unread, so they are freed after use."""
    return tensor.origin.read_full() if isinstance(tensor, UnreadParameter) else tensor.detach().cpu()


def has_unread(model: nn.Module) -> bool:
    """Whether any rank has left some of the model's weights unread. All ranks must call it."""
    is_unread = (isinstance(parameter, UnreadParameter) for parameter in model.parameters())
    return any(on_every_rank("Sharding the model", partial(any, is_unread)))


class LazyWeights:
    """Moves parameters to the meta device, and becomes the source of their values. All ranks must make it.

    Unread ones come from the files. The others, such as new adapters or a resized embedding, have rank 0's values.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], device: torch.device) -> None:
        hooks.refuse_attached(hooks.parameter_hooks(parameters.items()))  # the move would drop them
        self._origins = {name: each.origin for name, each in parameters.items() if isinstance(each, UnreadParameter)}

        def names_in_memory() -> set[str]:
            for files in {origin.files for origin in self._origins.values()}:
                files.check_unchanged()
            return parameters.keys() - self._origins

        in_memory = sorted(set().union(*on_every_rank("Sharding the model", names_in_memory)))
        self._tensors = {name: _of_first_rank(values_of(parameters[name]), device) for name in in_memory}
        unread = {name: origin for name, origin in self._origins.items() if name not in self._tensors}
        self.packings = {name: packing for name, origin in unread.items() if (packing := origin.packing)}
        self.is_rounded = any(isinstance(origin.files.weights, RoundedWeights) for origin in unread.values())
        for parameter in parameters.values():
            vars(parameter).pop("origin", None)
            parameter.__class__ = nn.Parameter
            adopt(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name in self._tensors:
            return box.of(from_peft(name, self._tensors[name], shape).contiguous())
        return self._origins[name].read(shape, box)


def _of_first_rank(values: Tensor, device: torch.device) -> Tensor:
    values = values.to(device).contiguous()
    dist.broadcast(values, src=0)
    return values.cpu()
