"""KTO pairs each prompt with another completion of its batch, which here is that of all dp ranks."""

from contextlib import ExitStack
from typing import Any

from transformers import Trainer
from trl import KTOConfig, KTOTrainer

from ds_tp.integrations.trl_trainers.batch_sizes import CombinedBatch


class _PerDeviceBatch(Trainer):
    """Goes between TRL's constructor and the Trainer's, which must see one dp rank's batch size again."""

    _checking: ExitStack

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._checking.close()
        super().__init__(*args, **kwargs)


class ParallelKTOTrainer(CombinedBatch, KTOTrainer, _PerDeviceBatch):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = self._bind(KTOTrainer, KTOConfig, args, kwargs)
        with ExitStack() as self._checking:
            self._checking.enter_context(self._combined_batch())  # TRL refuses a batch of one row
            super().__init__(**given)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        with self._combined_batch():
            return super()._prepare_dataset(*args, **kwargs)
