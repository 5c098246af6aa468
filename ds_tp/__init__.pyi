"""The public names. `__init__.py` loads them lazily; this is what type checkers and editors see."""

from ds_tp.checkpoint.loading import load_checkpoint as load_checkpoint
from ds_tp.checkpoint.saving import save_checkpoint as save_checkpoint
from ds_tp.comm.meter import Meter as Meter
from ds_tp.config import Config as Config
from ds_tp.config import ContextParallelMode as ContextParallelMode
from ds_tp.config import DataConfig as DataConfig
from ds_tp.config import ModelConfig as ModelConfig
from ds_tp.config import ParallelismConfig as ParallelismConfig
from ds_tp.config import TensorParallelLinearMode as TensorParallelLinearMode
from ds_tp.config import TrainConfig as TrainConfig
from ds_tp.config import WandbConfig as WandbConfig
from ds_tp.context_parallel.attention import context_parallel_attention as context_parallel_attention
from ds_tp.context_parallel.collator import Batch as Batch
from ds_tp.context_parallel.collator import ContextParallelCollator as ContextParallelCollator
from ds_tp.engine.backend import token_logprobs as token_logprobs
from ds_tp.engine.backend import train_step as train_step
from ds_tp.engine.mpu import ParallelContext as ParallelContext
from ds_tp.engine.pipeline import pipeline_module as pipeline_module
from ds_tp.engine.setup import initialize as initialize
from ds_tp.errors import CollectiveError as CollectiveError
from ds_tp.errors import RunError as RunError
from ds_tp.errors import UserError as UserError
from ds_tp.integrations.mixin import ParallelTrainerMixin as ParallelTrainerMixin
from ds_tp.models.weights import open_model as open_model
from ds_tp.parallelization import parallelize as parallelize
from ds_tp.tensor_parallel.dropout import TensorParallelDropout as TensorParallelDropout
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding as TensorParallelEmbedding
from ds_tp.tensor_parallel.functional import column_linear as column_linear
from ds_tp.tensor_parallel.functional import row_linear as row_linear
from ds_tp.tensor_parallel.head import TensorParallelHead as TensorParallelHead
from ds_tp.tensor_parallel.linear import TensorParallelColumnLinear as TensorParallelColumnLinear
from ds_tp.tensor_parallel.linear import TensorParallelRowLinear as TensorParallelRowLinear
from ds_tp.tensor_parallel.loss import vocab_parallel_cross_entropy as vocab_parallel_cross_entropy
from ds_tp.tensor_parallel.mappings import enter_parallel as enter_parallel
from ds_tp.tensor_parallel.mappings import gather_sequence as gather_sequence
from ds_tp.tensor_parallel.mappings import leave_parallel as leave_parallel
from ds_tp.tensor_parallel.mappings import split_sequence as split_sequence
from ds_tp.tensor_parallel.mappings import sum_gradients as sum_gradients
from ds_tp.tensor_parallel.mlp import TensorParallelMLP as TensorParallelMLP
from ds_tp.tensor_parallel.norm import TensorParallelLayerNorm as TensorParallelLayerNorm
from ds_tp.tensor_parallel.norm import TensorParallelRMSNorm as TensorParallelRMSNorm
from ds_tp.training.callbacks import Callback as Callback
from ds_tp.training.trainer import Trainer as Trainer
from ds_tp.verification.check import verify as verify

__version__: str
