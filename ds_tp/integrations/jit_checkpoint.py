"""The Trainer's `enable_jit_checkpoint`: after SIGTERM, all ranks save and stop at the end of the same step."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ds_tp.comm.control import on_every_rank


class JitCheckpointTogether(TrainerCallback):
    """Takes the place of the Trainer's callback, with which each rank would save whenever its own signal came."""

    def __init__(self, trainer: Any) -> None:
        self._original = trainer.pop_callback(JITCheckpointCallback)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager = self._original.jit_manager
        if any(on_every_rank("Checking for SIGTERM", lambda: manager.is_checkpoint_requested)):
            manager.is_checkpoint_requested = control.should_evaluate = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._original.on_train_end(*args, **kwargs)  # it puts the earlier signal handler back
