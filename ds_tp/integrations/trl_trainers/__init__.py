"""What each of TRL's trainers needs beyond the mixin. Their losses, data and metrics stay TRL's.

An adaptation is a subclass of its trainer. It goes into a parallel trainer's bases just before TRL's class, so a
script's own methods still come first.
"""

from importlib import import_module

from ds_tp.errors import UserError

# By the trainer's name: the module with its adaptation, `ParallelNAME`, if it needs one.
_MODULES = {
    "SFTTrainer": None,
    "DPOTrainer": None,
    "RewardTrainer": None,
    "KTOTrainer": "kto",
    "GRPOTrainer": "policy_gradient",
    "RLOOTrainer": "policy_gradient",
    "DistillationTrainer": "distillation",
}


def trl_trainer_of(trainer: type) -> type | None:
    return next((base for base in trainer.__mro__ if base.__module__.startswith("trl.")), None)


def adapt(trainer: type) -> None:
    """Add the adaptation to the bases of a parallel trainer's class. Refuse a trainer of TRL's that has none."""
    if (base := trl_trainer_of(trainer)) is None:
        return
    name = base.__name__
    if name not in _MODULES or not base.__module__.startswith("trl.trainer."):
        raise UserError(
            f"Of TRL's trainers, ParallelTrainerMixin takes {', '.join(_MODULES)}, not {base.__module__}.{name}."
        )
    if (module := _MODULES[name]) is None:
        return
    adaptation = getattr(import_module(f"{__name__}.{module}"), f"Parallel{name}")
    if not issubclass(trainer, adaptation):
        bases = trainer.__bases__
        place = next((at for at, each in enumerate(bases) if issubclass(adaptation, each)), len(bases))
        trainer.__bases__ = (*bases[:place], adaptation, *bases[place:])
