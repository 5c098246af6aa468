"""Recurrent mixers: gated delta nets, KDA, Mamba-2 and short convolutions. tp splits their heads.

All of a mixer works token by token, except for two functions of its file: the convolution and the scan. Its original
`forward` runs with ours in their place, which take packed documents and any cp mode.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.activations import ACT2FN

from ds_tp.context_parallel.halo import context_parallel_convolution
from ds_tp.context_parallel.recurrence import context_parallel_scan
from ds_tp.kernels.forms import precise
from ds_tp.kernels.scan import ScanInputs
from ds_tp.models.blocks.base import BY_DOCUMENT, FUSED, REPLICATED, SPLIT, Applied, BlockContext, is_single_layer
from ds_tp.models.blocks.linear import SplitBlock
from ds_tp.models.blocks.norm import fuse_gated_norm
from ds_tp.models.blocks.split import Split, shifted
from ds_tp.models.patching import Wrapper, override_attrs, replace_forward, undecorated_forward, with_globals
from ds_tp.models.state import current_state
from ds_tp.sharding.shape import ScanShape
from ds_tp.sharding.splits import aligned_split, even_split, scaled, split_heads
from ds_tp.tensor_parallel.mappings import enter_parallel, leave_parallel
from ds_tp.tensor_parallel.prompt import PromptShards

MIXES_TOKENS = re.compile(r"Attention|Attn|Mixer|Mamba|Delta|Conv|Recurrent|LSTM|Indexer")
_CONVOLUTION = "causal_conv1d_forward"
_REPLICATED_PARTS = re.compile(r"norm\.|_a_proj\.")  # a norm of each head, and the first half of a low-rank gate


class Recurrent(SplitBlock):
    """The base of the mixers below. By itself it matches any other, such as Mamba-1, and runs that by document.

    Attributes:
        scans: the names by which the mixers of a kind call their scan, each with the function that replaces it.
    """

    is_recurrent = True
    scans: ClassVar[dict[str, Callable[..., Any]]] = {}

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> "Recurrent | None":
        if not (mixes_tokens(module) and any(isinstance(inner, nn.Conv1d) for inner in module.modules())):
            return None
        forward = undecorated_forward(module)
        called = set(forward.__code__.co_names) if forward else set()
        kinds = (DeltaNet, Mamba2, ShortConvolution) if _CONVOLUTION in called else ()
        kind = next((kind for kind in kinds if kind.recognizes(module, called)), None)
        return kind.of(module, tp, tp_rank) if kind else cls(module, [BY_DOCUMENT], None)

    @classmethod
    def recognizes(cls, module: nn.Module, called: set[str]) -> bool:
        return bool(called & cls.scans.keys())

    @classmethod
    def of(cls, module: nn.Module, tp: int, tp_rank: int) -> Self:
        split = cls.split_of(module, tp, tp_rank)
        tiers = [FUSED, SPLIT] if split and split.only_columns_read_input else [SPLIT] if split else []
        return cls(module, [*tiers, REPLICATED, BY_DOCUMENT], split)

    @classmethod
    def split_of(cls, module: Any, tp: int, rank: int) -> Split | None:
        return None

    def scan_shape(self) -> ScanShape | None:
        """The sizes of its scan before it is sharded, or None if it does not run ours."""
        return None

    def replacements(self, *, is_packed: bool) -> dict[str, Callable[..., Any]]:
        """The functions of the mixer's file that it must not call as they are, each with what it calls instead."""
        return {_CONVOLUTION: _convolution, **self.scans} if is_packed else {}

    def apply(self, context: BlockContext) -> Applied:
        vars(self.module).update({name: size for name, size in self.split.sizes.items() if name in vars(self.module)})
        self._replace_functions(is_packed=context.is_packed)
        return super().apply(context)

    def apply_replicated(self, context: BlockContext) -> Applied:
        if context.is_packed and not self.runs_by_document:
            self._replace_functions(is_packed=True)
        return super().apply_replicated(context)

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if not self.is_replicated:
            self._replace_functions(is_packed=False)
        return super().prepare_generation(shards)

    def _replace_functions(self, *, is_packed: bool) -> None:
        if replacements := self.replacements(is_packed=is_packed):
            forward = with_globals(undecorated_forward(self.module), self.module, **replacements)
            replace_forward(self.module, forward, "packed_recurrence")


def mixes_tokens(module: nn.Module) -> bool:
    """Whether its name is that of attention, a recurrence or a convolution, and not of a layer that holds one."""
    name = type(module).__name__
    return (
        bool(MIXES_TOKENS.search(name))
        and "Layer" not in name.replace("MambaLayer", "")
        and not is_single_layer(module)
    )


def _convolution(
    layer: Any, channels: Tensor, _cache: None, _layer_index: int, activation: str | None = None, **_: object
) -> Tensor:
    """The model sees one row, `[1, channels, tokens]`, in which the micro-batch's rows lie end to end."""
    is_silu, weight = activation in ("silu", "swish"), layer.weight.squeeze(1)
    output = context_parallel_convolution(
        channels.squeeze(0).T, weight, layer.bias, current_state().split, silu=is_silu
    )
    return (output if is_silu or activation is None else ACT2FN[activation](output)).T.unsqueeze(0)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: object
) -> tuple[Tensor, None]:
    inputs, scale = ScanInputs(*(each.squeeze(0) for each in (q, k, v, precise(g), beta))), q.shape[-1] ** -0.5
    output = context_parallel_scan(inputs, current_state().split, scale=scale, normalizes=use_qk_l2norm_in_kernel)
    return output.unsqueeze(0), None


class DeltaNet(Recurrent):
    """Gated delta nets and KDA. A rank takes some key heads, and the value heads that they serve."""

    scans: ClassVar = dict.fromkeys(("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"), _delta_rule)

    @classmethod
    def split_of(cls, module: Any, tp: int, rank: int) -> Split | None:
        heads = _size(module, "num_k_heads", "num_heads")
        linears = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        row = next((name for name in ("out_proj", "o_proj") if name in linears), None)
        keys = _size(module, "key_dim", "qkv_dim")
        if heads < tp or not (row and keys):
            return None
        local = even_split(heads, tp)[rank]
        split = Split([name for name in linears if name != row and not _REPLICATED_PARTS.search(f"{name}.")], row)
        for name, parameter in module.named_parameters():
            if name.startswith(f"{row}.") or _REPLICATED_PARTS.search(name):
                continue
            dim = next((dim for dim, size in enumerate(parameter.shape) if size > 1), 0)
            size = parameter.shape[dim]
            sections = [keys, keys, size - 2 * keys] if name.startswith(("conv1d.", "in_proj_qkv.")) else [size]
            if any(section % heads for section in sections):
                return None
            split.place(module, name, _side_by_side(sections, [scaled(local, each // heads) for each in sections]), dim)
        split.place_row(module, scaled(local, getattr(module, row).in_features // heads))
        names = ("num_heads", "num_k_heads", "num_v_heads", "key_dim", "value_dim", "qkv_dim", "conv_dim")
        split.sizes = {name: getattr(module, name, 0) // heads * len(local) for name in names}
        split.only_columns_read_input = len(split.columns) + 1 == len(linears) and "." not in "".join(linears)
        return split

    def scan_shape(self) -> ScanShape | None:
        heads, key_heads = (_size(self.module, name, "num_heads") for name in ("num_v_heads", "num_k_heads"))
        keys, values = (_size(self.module, name, "head_dim") for name in ("head_k_dim", "head_v_dim"))
        return ScanShape(heads, key_heads, keys * values, has_delta_rule=True) if heads and key_heads else None

    def apply(self, context: BlockContext) -> Applied:
        for gate in (child for child in self.module.children() if hasattr(child, "qkv_dim")):  # KDA's forget gate
            gate.num_heads, gate.qkv_dim = self.split.sizes["num_heads"], self.split.sizes["qkv_dim"]
        if self.is_fused and hasattr(self.module, "norm"):
            fuse_gated_norm(self.module.norm)
        return super().apply(context)


def _size(mixer: nn.Module, name: str, other_name: str) -> int:
    return getattr(mixer, name, None) or getattr(mixer, other_name, 0)


class ShortConvolution(Recurrent):
    """LFM2's gated convolution, which has no state. Each channel is a head."""

    @classmethod
    def recognizes(cls, module: nn.Module, called: set[str]) -> bool:
        return dict(module.named_children()).keys() == {"in_proj", "conv", "out_proj"}

    @classmethod
    def split_of(cls, module: Any, tp: int, rank: int) -> Split | None:
        if (channels := module.out_proj.in_features) < tp:
            return None
        local, split = aligned_split(channels, tp)[rank], Split(["in_proj"], "out_proj", only_columns_read_input=True)
        split.place_column(module, "in_proj", _side_by_side([channels] * 3, [local] * 3))
        split.place_column(module, "conv", [local])
        split.place_row(module, local)
        return split


def _mamba2_scan(mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: None, **_: object) -> Tensor:
    x = x.squeeze(0).unflatten(1, (mixer.num_heads, -1))
    b, c = (each.squeeze(0).unflatten(1, (mixer.n_groups, -1)) for each in (b, c))
    step = F.softplus(precise(dt.squeeze(0)) + mixer.dt_bias).clamp(*mixer.time_step_limit)
    inputs = ScanInputs(c, b, (x * step[..., None]).to(x.dtype), -precise(mixer.A_log).exp() * step)
    output = context_parallel_scan(inputs, current_state().split, scale=1.0, normalizes=False)
    return torch.addcmul(output, x, mixer.D[:, None].to(x.dtype)).flatten(1).unsqueeze(0)


class Mamba2(Recurrent):
    """A group of heads shares its B and C, and its norm. A rank takes some groups, or some heads of one group.

    In the second case, the group's ranks each compute some features of B and C, and then exchange them. So no weight
    is replicated, and no work is done twice.
    """

    scans: ClassVar = {"mamba2_scan_forward": _mamba2_scan}
    _shared_group: "_SharedGroup | None" = None

    @classmethod
    def split_of(cls, module: Any, tp: int, rank: int) -> Split | None:
        heads, groups, state = module.num_heads, module.n_groups, module.ssm_state_size
        if min(heads, groups * state) < tp or heads % groups:
            return None
        local, inner = split_heads(heads, groups, tp)[rank], module.intermediate_size
        features, shared = scaled(local.query, inner // heads), _state_features(module, tp, rank)
        split = Split(["in_proj"], "out_proj", only_columns_read_input=not hasattr(module, "mup_vector"))
        convolved = [inner, groups * state, groups * state], [features, shared, shared]
        split.place_column(module, "conv1d", _side_by_side(*convolved))
        projected = [inner, *convolved[0], heads], [features, *convolved[1], local.query]
        split.place_column(module, "in_proj", _side_by_side(*projected))
        split.place_row(module, features)
        for name in ("A_log", "D", "dt_bias"):
            split.place(module, name, [local.query])
        if hasattr(module.norm, "weight"):
            split.place(module, "norm.weight", [features])
        split.sizes = {
            "num_heads": len(local.query),
            "n_groups": len(local.kv),
            "intermediate_size": len(features),
            "conv_dim": len(features) + 2 * len(shared),
        }
        return split

    def scan_shape(self) -> ScanShape:
        mixer = self.module
        state = mixer.ssm_state_size * mixer.intermediate_size // mixer.num_heads
        return ScanShape(mixer.num_heads, mixer.n_groups, state, has_delta_rule=False)

    def replacements(self, *, is_packed: bool) -> dict[str, Callable[..., Any]]:
        # mamba_ssm's fused call includes the convolution, the scan and the row layer, so it would pass all of ours by.
        replacements = super().replacements(is_packed=is_packed)
        replacements["mamba2_split_conv1d_scan_combined"] = lambda *_, **__: None
        if self._shared_group:
            convolve = replacements.get(_CONVOLUTION) or undecorated_forward(self.module).__globals__[_CONVOLUTION]
            replacements[_CONVOLUTION] = partial(self._shared_group.convolve, convolve)
        return replacements

    def apply(self, context: BlockContext) -> Applied:
        module, pg, norm = self.module, context.tp.pg, self.module.norm
        if module.n_groups < pg.size():
            self._shared_group = _SharedGroup(module, pg)
        elif hasattr(norm, "n_groups"):
            norm.n_groups = self.split.sizes["n_groups"]
        self._share_norm()
        applied = super().apply(context)
        return applied._replace(wrappers=[*self._multiplier_wrappers(), *applied.wrappers])

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        self._share_norm()
        return [*self._multiplier_wrappers(), *super().prepare_generation(shards)]

    def _share_norm(self) -> None:
        if self._shared_group and hasattr(norm := self.module.norm, "weight"):
            replace_forward(norm, partial(self._shared_group.gated_norm, norm))

    def _multiplier_wrappers(self) -> list[Wrapper]:
        if self.is_replicated or not hasattr(self.module, "mup_vector"):
            return []
        return [partial(_with_local_multipliers, self.module, self.split.placements["in_proj.weight"].spans)]


def _state_features(mixer: Any, tp: int, rank: int) -> range:
    """The features of B, and of C, that a rank computes."""
    slices, state = split_heads(mixer.num_heads, mixer.n_groups, tp), mixer.ssm_state_size
    peers = [peer for peer in range(tp) if slices[peer].kv == slices[rank].kv]
    of_groups = scaled(slices[rank].kv, state)
    return shifted(even_split(len(of_groups), len(peers))[peers.index(rank)], of_groups.start)


class _SharedGroup:
    """A group of Mamba-2's heads that lies on several tp ranks. It is built before the mixer's sizes are changed."""

    def __init__(self, mixer: Any, pg: ProcessGroup) -> None:
        self._pg, self._groups, self._state = pg, mixer.n_groups, mixer.ssm_state_size
        self._features = _state_features(mixer, pg.size(), pg.rank())
        self._group, self._width = self._features.start // self._state, mixer.intermediate_size // mixer.n_groups

    def convolve(self, convolve: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Convolve the local channels, and then complete B and C."""
        convolved, count = convolve(*args, **kwargs).mT, 2 * len(self._features)
        x, b_and_c = convolved.split([convolved.shape[-1] - count, count], -1)
        summed = self._summed(b_and_c.unflatten(-1, (2, -1)), self._features, self._groups * self._state)
        return torch.cat([x, summed.narrow(-1, self._group * self._state, self._state).flatten(-2)], -1).mT

    def gated_norm(self, norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        gate, is_gated_last = F.silu(precise(gate)), getattr(norm, "norm_before_gate", False)
        wide = precise(hidden_states) if is_gated_last else hidden_states * gate
        squares = self._summed(wide.square().sum(-1, keepdim=True), range(self._group, self._group + 1), self._groups)
        normed = norm.weight * wide * (squares[..., self._group, None] / self._width + norm.variance_epsilon).rsqrt()
        return (normed * gate if is_gated_last else normed).to(hidden_states.dtype)

    def _summed(self, term: Tensor, span: range, width: int) -> Tensor:
        """Put the term into its span of `width` features, and sum over tp, in forward and in backward."""
        padded = F.pad(term, (span.start, width - span.stop))
        return enter_parallel(leave_parallel(padded, self._pg, "all_reduce"), self._pg, "all_reduce")


def _with_local_multipliers(
    mixer: Any, spans: Sequence[range], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Falcon-H1 scales each feature of `in_proj` by a buffer, which stays full, as loading expects."""
    local = torch.cat([mixer.mup_vector[..., span.start : span.stop] for span in spans], -1)
    with override_attrs({(mixer, "mup_vector"): local}):
        return forward(*args, **kwargs)


def _side_by_side(sizes: Sequence[int], spans: Sequence[range]) -> list[range]:
    """Given a span within each section of a fused weight, return their places in that weight."""
    return [shifted(span, sum(sizes[:index])) for index, span in enumerate(spans)]
