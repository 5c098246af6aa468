"""Watching a model's routers, for the balancing loss and the experts' loads."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.comm.meter import in_autograd, naming_failures
from ds_tp.comm.topology import Topology
from ds_tp.context_parallel.collator import Batch
from ds_tp.errors import UserError
from ds_tp.expert_parallel import balancing
from ds_tp.kernels.router import Routed
from ds_tp.models.spec import ModelSpec
from ds_tp.models.state import current_state


class Routing:
    """The routers of one stage. Recomputation repeats their work, but nothing is counted twice."""

    def __init__(self, spec: ModelSpec, topology: Topology) -> None:
        blocks, self._topology = spec.dispatched_blocks(), topology
        self.balancing = spec.balancing()
        self.coefficient = self.balancing.coefficient if self.balancing else 0.0
        self._is_pooled = False  # whether all dp ranks' rows count as one sequence
        self._sizes = [len(block.experts.down_proj) for block in blocks]
        self._numbers = {block.experts: number for number, block in enumerate(blocks)}
        self._sums: list[Tensor] = []  # of the chunk that is running
        self._loads: dict[int, Tensor] = {}  # for each layer, `[top k, experts]`
        self.step_loads: list[Tensor] = []  # for each layer, `[experts]`, over all ranks as of the last `metrics`
        self._losses: list[Tensor] = []  # this rank's term for each sequence
        if self.balancing:
            routers = {module for module in spec.layers.modules() if isinstance(module, self.balancing.router)}
            if not routers or routers - {module for block in blocks for module in block.module.modules()}:
                raise UserError(f"The routers of {type(spec.model).__name__} are replicated")
            for router in routers:
                router.register_forward_hook(self._add_scores)

    def pool_over_dp(self) -> None:
        """From now on, take the balancing loss over all dp ranks' rows together, as transformers does over a batch."""
        self._is_pooled = True

    def membership(self, batch: Batch) -> Tensor | None:
        """A `[sequences, tokens]` mask of the sequence that each of this rank's tokens is in. Padding is in none."""
        if not self._sizes:
            return None
        is_real = batch.split.take(torch.arange(batch.split.length) < batch.real_lengths[:, None])
        mask, pg = torch.block_diag(*is_real.float()), self._topology.tp_pg
        local = F.pad(mask, (0, -mask.shape[1] % pg.size())).chunk(pg.size(), 1)[pg.rank()]
        return to_device(local.contiguous(), batch.input_ids.device)

    def begin(self, batch: Batch, received: Tensor | None) -> Tensor | None:
        """Before a chunk runs, take the routers' running sums off the received hidden states, and return the rest."""
        if self.balancing:
            shape = 2, len(batch.input_ids), self._sizes[0]
            sums = torch.zeros(shape, device=batch.input_ids.device)
            received, sums = (None, sums) if received is None else balancing.detach(received, shape)
            self._sums = [sums]
        return received

    def hand_on(self, hidden_states: Tensor) -> Tensor:
        """Append the routers' running sums to the hidden states that go to the next chunk."""
        return balancing.attach(hidden_states, self._take_sums()) if self.balancing else hidden_states

    def loss(self) -> Tensor | None:
        """After the last chunk: this rank's term of the sequences' mean balancing loss."""
        if not self.balancing:
            return None
        sums = self._take_sums().sum(1, keepdim=True) if self._is_pooled else self._take_sums()
        terms = balancing.balancing_terms(sums, self.balancing.top_k, self._topology.tp_pg, self._sequence_pg)
        if torch.is_grad_enabled():
            self._losses.append(terms.detach())
        return terms.mean()

    def add_choices(self, experts: nn.Module, choices: Tensor) -> None:
        if torch.is_grad_enabled() and not in_autograd():
            number, membership = self._numbers[experts], current_state().membership
            assert membership is not None
            if number not in self._loads:
                self._loads[number] = membership.new_zeros(choices.shape[1], self._sizes[number])
            is_real = membership[0] if len(membership) == 1 else membership.sum(0)
            # Unlike `bincount`, this does not wait for the device.
            self._loads[number].scatter_add_(1, choices.T, is_real.expand(choices.T.shape))

    def reset(self) -> None:
        self._loads, self._losses = {}, []

    def metrics(self) -> dict[str, float]:
        """The experts' loads and the balancing loss, over all ranks since the last reset. All ranks must call it."""
        if not self._sizes:
            return {}
        totals = torch.zeros(sum(self._sizes) + 2, dtype=torch.float64, device=self._topology.device)
        *loads, loss, sequences = totals.split([*self._sizes, 1, 1])
        for number, counts in self._loads.items():
            loads[number].copy_(counts.sum(0))
        for terms in self._losses:
            loss += terms.sum()
            sequences += len(terms) / self._sequence_pg.size()
        with naming_failures("all_reduce of the experts' loads, over all axes,"):
            dist.all_reduce(totals)
        *loads, loss, sequences = totals.cpu().split([*self._sizes, 1, 1])
        self.step_loads = loads
        metrics = {"moe/max_load": max(float(each.max() / each.mean().clamp(min=1e-9)) for each in loads)}
        return metrics | ({"moe/aux_loss": float(loss / sequences)} if self.balancing else {})

    @property
    def _sequence_pg(self) -> dist.ProcessGroup:
        """The ranks over which a sequence is spread, besides tp."""
        return self._topology.dp_cp_pg if self._is_pooled else self._topology.cp_pg

    def _add_scores(self, _router: nn.Module, _inputs: Any, output: Any) -> None:
        membership = current_state().membership
        assert self.balancing and membership is not None
        logits = output if isinstance(output, Tensor) else output[self.balancing.logits_index]
        logits, top_k = logits.flatten(0, -2), self.balancing.top_k
        if isinstance(output, Routed) and output.choices.shape[1] == top_k:
            choices = output.choices
        else:  # The loss counts the top k of the logits, however the router chose.
            choices = logits.detach().topk(top_k, sorted=False).indices
        sums = balancing.router_sums(logits, choices, membership)
        if not in_autograd():
            self._sums.append(sums)

    def _take_sums(self) -> Tensor:
        sums, self._sums = self._sums, []
        return torch.stack(sums).sum(0)
