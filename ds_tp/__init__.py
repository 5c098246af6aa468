"""Tensor, sequence, context and expert parallelism for DeepSpeed.

The names in `__all__` are the public interface; the modules behind them may move.
They load on first use, so that a command can check its config before torch has been imported.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "config": "Config ContextParallelMode DataConfig ModelConfig ParallelismConfig TensorParallelLinearMode "
    "TrainConfig WandbConfig",
    "errors": "CollectiveError RunError UserError",
    "comm.meter": "Meter",
    "tensor_parallel.mappings": "enter_parallel gather_sequence leave_parallel split_sequence sum_gradients",
    "tensor_parallel.dropout": "TensorParallelDropout",
    "tensor_parallel.embedding": "TensorParallelEmbedding",
    "tensor_parallel.functional": "column_linear row_linear",
    "tensor_parallel.linear": "TensorParallelColumnLinear TensorParallelRowLinear",
    "tensor_parallel.head": "TensorParallelHead",
    "tensor_parallel.loss": "vocab_parallel_cross_entropy",
    "tensor_parallel.mlp": "TensorParallelMLP",
    "tensor_parallel.norm": "TensorParallelLayerNorm TensorParallelRMSNorm",
    "context_parallel.attention": "context_parallel_attention",
    "context_parallel.collator": "Batch ContextParallelCollator",
    "parallelization": "parallelize",
    "models.weights": "open_model",
    "engine.mpu": "ParallelContext",
    "engine.pipeline": "pipeline_module",
    "engine.setup": "initialize",
    "engine.backend": "token_logprobs train_step",
    "checkpoint.saving": "save_checkpoint",
    "checkpoint.loading": "load_checkpoint",
    "verification.check": "verify",
    "training.trainer": "Trainer",
    "training.callbacks": "Callback",
    "integrations.lazy": "from_pretrained",
    "integrations.mixin": "ParallelTrainerMixin",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
