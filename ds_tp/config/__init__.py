"""The settings of a run. Nothing here imports torch, so a mistake is reported at once."""

from ds_tp.config.deepspeed.block import resolve_deepspeed
from ds_tp.config.parallelism import ContextParallelMode, ParallelismConfig, TensorParallelLinearMode
from ds_tp.config.root import Config
from ds_tp.config.sections import DataConfig, ModelConfig, TrainConfig, WandbConfig

__all__ = [
    "Config",
    "ContextParallelMode",
    "DataConfig",
    "ModelConfig",
    "ParallelismConfig",
    "TensorParallelLinearMode",
    "TrainConfig",
    "WandbConfig",
    "resolve_deepspeed",
]
