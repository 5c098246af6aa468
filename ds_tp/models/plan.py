"""Sharding any module by a plan: a mapping from patterns of submodule names to rules."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.distributed import ProcessGroup

from ds_tp.config import ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.models.activations import ActivationPolicy
from ds_tp.models.partial_grads import sum_without_bucket
from ds_tp.models.patching import wrap_forward
from ds_tp.models.spec import find_layers, pattern_of
from ds_tp.sharding.placement import Placement, placement_of
from ds_tp.sharding.splits import even_split, scaled
from ds_tp.tensor_parallel.dropout import TensorParallelDropout
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding
from ds_tp.tensor_parallel.linear import TensorParallelColumnLinear, TensorParallelRowLinear
from ds_tp.tensor_parallel.mappings import splits_sequence

Plan = Mapping[str, str | tuple[str, int]]

_REPLACED: dict[str, Any] = {
    "column": nn.Linear,
    "row": nn.Linear,
    "embedding": nn.Embedding,
    "dropout": nn.Dropout,
}
_KEPT = ("stream", "per_head", "replicated")


class _Rule(NamedTuple):
    kind: str
    unit: int = 1  # features that must stay together, such as a head


def apply_plan(model: nn.Module, plan: Plan, pg: ProcessGroup, layout: ParallelismConfig, sequence_dim: int) -> None:
    if layout.ep > 1 or layout.moe_layer_recompute:
        raise UserError("A plan has no rule for experts, so ep and moe_layer_recompute would have no effect.")
    if layout.activation_offload:
        raise UserError("activation_offload needs a transformers model. With a plan, use recompute_layer.")
    if layout.recompute_layer and not find_layers(model):
        raise UserError(f"recompute_layer is set, but {type(model).__name__} has no nn.ModuleList of layers.")
    rules, crossed = _match(model, plan)
    if pg.size() > 1:
        _refuse_crossings_into_heads(model, rules, crossed, layout)
        _check_mixed_depths(model, rules, crossed, layout)
    move = _WeightMover()
    replacements = {
        name: move(model.get_submodule(name), _parallel_form(name, model, rule, pg, layout, sequence_dim))
        for name, rule in rules.items()
        if rule.kind in _REPLACED
    }
    kinds: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        kind = _kind_of(name, parameter, rules)
        if kind in _KEPT and (move.has_moved(parameter) or kinds.setdefault(parameter, kind) != kind):
            raise UserError(f"The plan gives {name} the rule {kind!r}, but the same weight has another one too.")
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
    for parameter, kind in kinds.items():
        if _is_summed(kind, layout):
            sum_without_bucket(parameter, pg)
    for wrapper in ActivationPolicy.of(layout).planned_layer_wrappers():
        for layer in find_layers(model):
            wrap_forward(layer, wrapper)


def _is_summed(kind: str, layout: ParallelismConfig) -> bool:
    """Whether each tp rank holds only a term of such a weight's gradient."""
    return kind == "per_head" or (kind == "stream" and splits_sequence(layout.tp_mode))


def _kind_of(name: str, parameter: nn.Parameter, rules: Mapping[str, _Rule]) -> str:
    if parameter.is_meta:
        raise UserError(f"{name} is on the meta device; a plan needs the model's weights.")
    return rules[_nearest_with_rule(name, rules)].kind


def _nearest_with_rule(name: str, rules: Mapping[str, _Rule]) -> str:
    """The parameter itself, or else the nearest module around it that has a rule."""
    path = name
    while path not in rules:
        path = path.rpartition(".")[0]
        if not path:
            raise UserError(f"The plan does not place the parameter {name}.")
    return path


def _match(model: nn.Module, plan: Plan) -> tuple[dict[str, _Rule], dict[str, str]]:
    """Each name's rule, and the pattern of each name that is matched only by a `*` that crosses dots."""
    rules: dict[str, _Rule] = {}
    crossings: list[tuple[str, str, _Rule]] = []
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    known = modules + [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern, given in plan.items():
        rule = _Rule(given) if isinstance(given, str) else _Rule(*given)
        if rule.kind not in (*_REPLACED, *_KEPT):
            raise UserError(f"The plan's rule {rule.kind!r} is unknown. Use one of: {', '.join((*_REPLACED, *_KEPT))}.")
        names = [name for name in (known if rule.kind in _KEPT else modules) if fnmatchcase(name, pattern)]
        if not names:
            raise UserError(f"The plan's pattern {pattern!r} matches no submodule.")
        for name in names:
            if name.count(".") > pattern.count("."):
                crossings.append((name, pattern, rule))
            else:
                _assign(rules, name, rule)
    crossings = [crossing for crossing in crossings if crossing[0] not in rules]
    for name, _, rule in crossings:
        _assign(rules, name, rule)
    return rules, {name: pattern for name, pattern, _ in crossings}


def _assign(rules: dict[str, _Rule], name: str, rule: _Rule) -> None:
    if rules.setdefault(name, rule) != rule:
        raise UserError(f"The plan gives {name} two different rules.")


def _refuse_crossings_into_heads(
    model: nn.Module, rules: Mapping[str, _Rule], crossed: Mapping[str, str], layout: ParallelismConfig
) -> None:
    """Refuse an accidental match of a per-head vector: one whose width divides a sibling column layer's output."""
    columns: dict[str, Any] = {name: model.get_submodule(name) for name in rules if rules[name].kind == "column"}
    columns = {name: layer for name, layer in columns.items() if isinstance(layer, nn.Linear)}
    input_widths = {1, *(layer.in_features for layer in columns.values())}
    for weight_name, weight in model.named_parameters(remove_duplicate=False):
        name = weight_name if weight_name in rules else weight_name.rpartition(".")[0]
        if name not in crossed or rules[name].kind not in _KEPT or _is_summed(rules[name].kind, layout):
            continue
        beside = [layer for path, layer in columns.items() if path.rpartition(".")[0] == name.rpartition(".")[0]]
        width = len(weight) if weight.ndim == 1 else 1
        if width not in input_widths and any(layer.out_features % width == 0 for layer in beside):
            raise UserError(
                f"The * in the plan's pattern {crossed[name]!r} crosses dots, so {name} gets the rule "
                f"{rules[name].kind!r}. But its width of {width} is a head's, and its gradient would be wrong. "
                f"Add {pattern_of(name)!r} to the plan, with 'per_head' or the rule that you mean."
            )


def _check_mixed_depths(
    model: nn.Module, rules: Mapping[str, _Rule], crossed: Mapping[str, str], layout: ParallelismConfig
) -> None:
    """Check each pattern that matches modules at different depths, which may need different rules.

    A rule that leaves a gradient unsummed is refused, unless the module's weights show that it takes hidden states.
    """
    columns = (model.get_submodule(name) for name in rules if rules[name].kind == "column")
    hidden_sizes = {layer.in_features for layer in columns if isinstance(layer, nn.Linear)}
    sizes: dict[str, set[int]] = defaultdict(set)  # of the weights that each rule decides
    for name, weight in model.named_parameters(remove_duplicate=False):
        sizes[_nearest_with_rule(name, rules)].update(weight.shape)
    for pattern in dict.fromkeys(crossed.values()):
        matches = {name for name in rules if fnmatchcase(name, pattern)}
        outermost = [name for name in rules if name in matches and name.rpartition(".")[0] not in matches]
        first = min(outermost, key=lambda name: name.count("."), default="")
        deeper = [name for name in outermost if crossed.get(name) == pattern and name.count(".") > first.count(".")]
        if not deeper:
            continue
        kind = rules[deeper[0]].kind
        is_unsummed = kind in _KEPT and not _is_summed(kind, layout)
        doubtful = [name for name in deeper if is_unsummed and name in sizes and not sizes[name] & hidden_sizes]
        name = (doubtful or deeper)[0]
        crossing = f"The * in the plan's pattern {pattern!r} crosses dots: besides {first}, it gives {name} the rule"
        fix = f"Add {pattern_of(name)!r} to the plan with the rule you mean."
        if doubtful:
            raise UserError(f"{crossing} {kind!r}. If that is applied to each head, its gradient would be wrong. {fix}")
        warnings.warn(f"{crossing} {kind!r}. {fix}", stacklevel=4)


def _parallel_form(
    name: str, model: nn.Module, rule: _Rule, pg: ProcessGroup, layout: ParallelismConfig, sequence_dim: int
) -> nn.Module:
    old: Any = model.get_submodule(name)
    if type(old) is not _REPLACED[rule.kind]:
        raise UserError(f"The rule {rule.kind!r} takes an nn.{_REPLACED[rule.kind].__name__}, and {name} is not one.")
    if rule.kind == "dropout":
        return TensorParallelDropout(old.p, pg, layout.tp_mode)
    options: dict[str, Any] = {"pg": pg, "mode": layout.tp_mode, "device": "meta", "sequence_dim": sequence_dim}
    if rule.kind == "embedding":
        if old.max_norm is not None or old.scale_grad_by_freq or old.sparse:
            raise UserError(f"{name} uses max_norm, scale_grad_by_freq or sparse, which are not supported.")
        return TensorParallelEmbedding(old.num_embeddings, old.embedding_dim, padding_idx=old.padding_idx, **options)
    features = old.out_features if rule.kind == "column" else old.in_features
    if rule.unit < 1 or features % rule.unit:
        raise UserError(f"The {features} features of {name} do not come in units of {rule.unit}.")
    options |= {
        "spans": [scaled(span, rule.unit) for span in even_split(features // rule.unit, pg.size())],
        "bias": old.bias is not None,
        "async_communication": layout.tp_linear_async_communication,
    }
    if rule.kind == "row":
        return TensorParallelRowLinear(old.in_features, old.out_features, **options)
    options["tp_recompute_allgather"] = layout.tp_recompute_allgather
    return TensorParallelColumnLinear(old.in_features, old.out_features, **options)


class _WeightMover:
    """Gives a parallel layer its shards of the original layer's weights. Weights that were tied stay tied."""

    def __init__(self) -> None:
        self._moved: dict[nn.Parameter, tuple[nn.Parameter, Placement | None]] = {}

    def __call__(self, old: nn.Module, new: nn.Module) -> nn.Module:
        originals, placeholders = dict(old.named_parameters()), dict(new.named_parameters())
        if unplaced := sorted(originals.keys() ^ placeholders.keys()):
            raise UserError(f"{type(old).__name__} and its parallel form differ in these parameters: {unplaced}.")
        for name, original in originals.items():
            shard = placement_of(placeholders[name])
            if original.shape != (placeholders[name].shape if shard is None else shard.shape):
                raise UserError(f"{name} of {type(old).__name__} has the unexpected shape {tuple(original.shape)}.")
            if original not in self._moved:
                local = original.detach() if shard is None else shard.take(original.detach())
                self._moved[original] = nn.Parameter(local.contiguous().clone(), original.requires_grad), shard
            parameter, earlier_shard = self._moved[original]
            if earlier_shard != shard:
                raise UserError(f"{name} of {type(old).__name__} is tied to a weight that is split in another way.")
            path, _, attribute = name.rpartition(".")
            new.get_submodule(path).register_parameter(attribute, parameter)
        return new.train(old.training)

    def has_moved(self, parameter: nn.Parameter) -> bool:
        return parameter in self._moved
