"""GRPO and RLOO, which score groups of completions with reward functions."""

from typing import Any

from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from ds_tp.integrations.forward import Scoring
from ds_tp.integrations.trl_trainers.batch_sizes import defer_generation_batch, fit_generation_batch
from ds_tp.integrations.trl_trainers.rollouts import Rollouts

defer_generation_batch(GRPOConfig)
defer_generation_batch(RLOOConfig)


class _PolicyGradient(Rollouts):
    def __init__(self, **given: Any) -> None:
        args = self.args
        fit_generation_batch(args, self._batch_factor)
        has_bonus = bool(getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False))
        self._scoring = Scoring(with_statistics=True, temperature=args.temperature, trains_entropy=has_bonus)
        super().__init__(**given)


class ParallelGRPOTrainer(_PolicyGradient, GRPOTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**self._bind(GRPOTrainer, GRPOConfig, args, kwargs))


class ParallelRLOOTrainer(_PolicyGradient, RLOOTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**self._bind(RLOOTrainer, RLOOConfig, args, kwargs))
