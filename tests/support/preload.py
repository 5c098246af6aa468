"""What the ranks' fork server imports once."""

import gc

import deepspeed.module_inject.auto_ep_layer
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import pytest  # noqa: F401
import transformers

import ds_tp

for name in ds_tp.__all__:
    getattr(ds_tp, name)
for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Gemma3"):
    getattr(transformers, f"{family}ForCausalLM")
assert transformers.AutoModelForCausalLM
gc.freeze()
gc.set_threshold(50_000)
