"""What the ranks' fork server does once, so that no rank has to: the imports, and filling the libraries' caches."""

import gc
import importlib
import importlib.util
import pkgutil
from pathlib import Path

import deepspeed.module_inject.auto_ep_layer
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import numpy.ma  # noqa: F401
import peft  # noqa: F401
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from trl import DPOTrainer, SFTTrainer  # noqa: F401

import ds_tp
import ds_tp.cli
import tests.support.nccl
import tests.support.parity
import tests.support.zoo  # noqa: F401
from tests.support.quantized import import_bitsandbytes
from tests.support.tiny import run_config

_COMMON_TYPES = """
    llama mistral qwen2 qwen3 smollm3 gemma3_text gemma2 phi3 olmo2 gpt2 qwen3_5_text
    mixtral qwen2_moe qwen3_moe gpt_oss
"""

if importlib.util.find_spec("bitsandbytes"):  # peft would import it on each rank
    import_bitsandbytes()
for name in ds_tp.__all__:
    getattr(ds_tp, name)
for command in pkgutil.iter_modules(ds_tp.cli.__path__, "ds_tp.cli."):
    importlib.import_module(command.name)
for model_type in _COMMON_TYPES.split():
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand patterns
run_config(Path("workspace"), "run")  # builds the config's validators
gc.freeze()
gc.set_threshold(50_000)
