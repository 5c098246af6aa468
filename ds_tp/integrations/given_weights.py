"""The weights that a trainer was given, where the precision of its run would round them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend
from ds_tp.engine.optimizers import Fragment
from ds_tp.models.lora.record import from_peft
from ds_tp.sharding.placement import Box


class GivenWeights:
    """The optimizer starts from those that train. The first rank keeps the frozen ones, to save them unchanged."""

    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """`parameters` are not sharded or rounded yet. Their memory is kept, and not copied."""
        self._dtype = dtype
        given = {name: each.detach() for name, each in parameters.items() if each.dtype != dtype}
        self._tensors = {name: each.cpu() for name, each in given.items() if not self._is_rounded(each, each)}

    def hand_over(self, backend: Backend) -> None:
        """Fill the optimizer's fp32 weights, which the engine has made from rounded ones. All ranks must call it."""
        trained = {name for name, parameter in backend.model.named_parameters() if parameter.requires_grad}
        fragments = [each for each in backend.fragments() if each.trained and each.name in self._tensors]
        matches = on_every_rank("Building the engine", lambda: {each.name: self._fits(each) for each in fragments})
        if any(matches):
            # Where the ranks drew different values, the engine has chosen one rank's, and that choice must stand.
            differing = {name for match in matches for name, fits in match.items() if not fits}
            backend.load_weights(self, only={each.name for each in fragments} - differing)
        frozen = self._tensors.keys() - trained if backend.context.rank == 0 else ()
        self._tensors = {name: self._tensors[name] for name in frozen}

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        return box.of(from_peft(name, self._tensors[name], shape).contiguous())

    def unrounded(self, name: str, current: Tensor) -> Tensor:
        return self.unless_changed(self._tensors[name], current) if name in self._tensors else current

    def unless_changed(self, given: Tensor, current: Tensor) -> Tensor:
        """`given` if the run has only rounded it, and else `current`."""
        return given if self._is_rounded(given, current) else current

    def _fits(self, fragment: Fragment) -> bool:
        pieces = fragment.pieces(fragment.master_buffer, fragment.elements)
        return all(self._is_rounded(self.read(fragment.name, fragment.shape, box), piece) for box, piece in pieces)

    def _is_rounded(self, given: Tensor, current: Tensor) -> bool:
        return given.is_floating_point() and torch.equal(given.to(self._dtype).to(current), current)
