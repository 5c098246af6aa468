"""What the trainers that learn from their own completions have in common.

The first rank makes and scores each batch of rollouts, as one process would. So a reward function, a tool or an
environment runs once and sees whole groups, however random or stateful it is. The other ranks join it in each call of
a model, and then take its result.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from accelerate.utils import set_seed
from trl.generation import vllm_generation

from ds_tp.comm.meter import ROLLOUT, phase
from ds_tp.integrations.leader import Leader
from ds_tp.integrations.trl_trainers import trl_trainer_of
from ds_tp.integrations.trl_trainers.batch_sizes import CombinedBatch
from ds_tp.integrations.trl_trainers.vllm_server import check_server, sync_weights

# What TRL imports from Accelerate, as it behaves in one process.
_COLLECTIVES = dict.fromkeys(("gather", "gather_object", "broadcast_object_list"), lambda local, **_: local)


class Rollouts(CombinedBatch):
    """Goes before a trainer of TRL's that generates."""

    def __init__(self: Any, **given: Any) -> None:
        # TRL would add the rank to its seed, and then shuffle each rank's rollouts differently.
        with patch.object(_module_of(self), "set_seed", lambda seed, **_: set_seed(seed)):
            super().__init__(**given)
        # On the instance, so that a script's own version of the method also runs once.
        self._generate_and_score_completions = partial(self._roll_out, self._generate_and_score_completions)
        if self.use_vllm:
            check_server(self.vllm_generation)
            self.vllm_generation.sync_weights = partial(sync_weights, self)

    def _prepare_inputs(self: Any, generation_batch: Any) -> Any:
        with self._combined_batch():
            return super()._prepare_inputs(generation_batch)  # type: ignore[misc]

    def _roll_out(self: Any, generate_and_score: Callable[[Any], Any], inputs: Any) -> Any:
        def lead() -> tuple[Any, ...]:
            with _as_one_process(_module_of(self)), _as_one_process(vllm_generation):
                rollouts = generate_and_score(inputs)
            metrics = {mode: dict(values) for mode, values in self._metrics.items()}
            return rollouts, metrics, self.state.num_input_tokens_seen

        self._ensure_sharded()  # a script may call this before training
        others = [(self.vllm_generation, "sync_weights")] if self.use_vllm else []
        leader = Leader([self.model, *self._references], others, self._reference_adapter, self.accelerator.device)
        with phase(ROLLOUT):
            rollouts, metrics, self.state.num_input_tokens_seen = leader.run("Making the rollouts", lead)
        self._metrics = {mode: defaultdict(list, values) for mode, values in metrics.items()}
        return rollouts


def _module_of(trainer: object) -> Any:
    return sys.modules[trl_trainer_of(type(trainer)).__module__]


def _as_one_process(module: Any) -> AbstractContextManager[Any]:
    used: dict[str, Any] = {name: stand_in for name, stand_in in _COLLECTIVES.items() if hasattr(module, name)}
    return patch.multiple(module, **used)
