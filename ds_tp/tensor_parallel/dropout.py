"""Dropout on the hidden states."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.config import TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.sharding.random import derive_seed, draw_seed
from ds_tp.tensor_parallel.mappings import splits_sequence


class TensorParallelDropout(nn.Module):
    """Dropout whose masks agree where tp ranks hold the same tokens, and differ everywhere else.

    Each mask's seed comes from torch's CPU generator, which recomputation replays and checkpoints store.
    """

    def __init__(
        self, p: float, pg: ProcessGroup, mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE
    ) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise UserError(f"The dropout probability is {p}; it must be at least 0 and below 1.")
        self.p, self.pg = p, pg
        self._rank_id = dist.get_global_rank(pg, pg.rank() if splits_sequence(mode) else 0)
        self._must_check_seed = not splits_sequence(mode)

    def forward(self, stream: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return stream
        seed = derive_seed(draw_seed(), self._rank_id)
        if self._must_check_seed:
            if len(set(collectives.all_gather(torch.tensor([seed], device=stream.device), self.pg)().tolist())) > 1:
                raise UserError("tp ranks would drop different elements. Call torch.manual_seed alike on all ranks.")
            self._must_check_seed = False
        generator = torch.Generator(stream.device).manual_seed(seed)
        keep = torch.empty(stream.shape, dtype=torch.bool, device=stream.device)
        return stream * keep.bernoulli_(1 - self.p, generator=generator) / (1 - self.p)
