"""The cost of code that cannot run on meta tensors, estimated from the weights that it holds."""

from collections.abc import Iterator

from torch import nn

from ds_tp.hf.moe import is_expert_stack
from ds_tp.models.spec import ModelSpec
from ds_tp.planner.parts import Cost
from ds_tp.sharding.shape import ModelShape


def untraceable(spec: ModelSpec) -> Iterator[nn.Module]:
    """Replicated experts, whose shapes depend on the data, and recurrences, which loop over the tokens."""
    dispatched = {block.experts for block in spec.dispatched_blocks()}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in (child for child in module.children() if child not in dispatched):
            is_recurrent = any(isinstance(inner, nn.Conv1d) for inner in child.children())
            if is_recurrent or any(is_expert_stack(child, weight) for weight in child.parameters(recurse=False)):
                yield child
            else:
                yield from within(child)

    return within(spec.layers)


def active_share(layers: nn.Module, shape: ModelShape) -> float:
    """The share of a layer's experts that one token passes through."""
    sizes = [(weight.numel(), is_stack) for weight, is_stack in _matrices(layers)]
    stacked, dense = (sum(size for size, is_stack in sizes if is_stack == wanted) for wanted in (True, False))
    return min(1, (shape.layers * shape.layer_weights - dense) / stacked) if stacked else 1


def add_estimate(work: Cost, module: nn.Module, share: float) -> None:
    """Each matrix is multiplied once forward and twice backward, and its input and its output are saved."""
    for weight, is_stack in _matrices(module):
        matrices = share * len(weight) if is_stack else 1
        rows, elements = weight.shape[is_stack], weight.shape[is_stack:].numel()
        saved = matrices * (rows + elements // rows) * weight.element_size()
        work.flops += 6 * matrices * elements
        work.saved, work.largest_saved = work.saved + saved, max(work.largest_saved, saved)


def _matrices(root: nn.Module) -> Iterator[tuple[nn.Parameter, bool]]:
    for module in root.modules():
        weights = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
        yield from (
            (weight, is_expert_stack(module, weight)) for weight in weights if weight.ndim > 1 and weight.numel()
        )
