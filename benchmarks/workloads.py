"""The models and tokens that every contestant trains on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import ds_tp

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}
CLIP = 1.0
STEPS_OF_TOKENS = 64
_BEYOND_LLAMA = {
    "phi3": {"pad_token_id": None, "eos_token_id": None},
    "gemma2": {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 256, "pad_token_id": None}
    | {"tie_word_embeddings": False},  # the peers would untie them
    # Qwen3.5's proportions: three delta nets to one attention, with keys half as wide as the values.
    "qwen3_5_text": {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "qwen3_moe": {"head_dim": 64, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 704},
}


class Workload(NamedTuple):
    hidden: int
    layers: int
    mlp: int
    vocab: int
    length: int
    rows: int
    model_type: str = "llama"

    @property
    def fields(self):
        return {
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "max_position_embeddings": self.length,
            "use_cache": False,
        } | _BEYOND_LLAMA.get(self.model_type, {})

    def save(self, folder: Path) -> Path:
        """Write the random model and its random tokens."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM
        from transformers.utils import logging

        logging.disable_progress_bar()
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(self.model_type, **self.fields)).save_pretrained(
            folder / "model"
        )
        tokens = np.random.default_rng(0).integers(self.vocab, size=STEPS_OF_TOKENS * self.rows * self.length)
        np.save(folder / "tokens.npy", tokens)
        return folder

    def config(self, folder: Path, name: str, layout: dict, zero: int = 0) -> ds_tp.Config:
        return ds_tp.Config(
            model={"name_or_path": folder / "model"},
            data={
                "path": folder / "tokens.npy",
                "seq_len": self.length,
                "shuffle": False,
                "cache_dir": folder / "cache",
            },
            train={"steps": STEPS_OF_TOKENS, "output_dir": folder / name, "timeout_seconds": 3600},
            parallelism=layout,
            deepspeed={
                "train_batch_size": self.rows,
                "gradient_accumulation_steps": self.rows if layout.get("pp", 1) > 1 else 1,
                "gradient_clipping": CLIP,
                "optimizer": {"type": "AdamW", "params": ADAMW},
                "zero_optimization": {"stage": zero},
            },
            wandb={"mode": "disabled"},
        )


WORKLOADS = {
    "wide": Workload(hidden=512, layers=4, mlp=1408, vocab=16384, length=512, rows=2),
    "long": Workload(hidden=256, layers=2, mlp=704, vocab=4096, length=8192, rows=1),
}
WORKLOADS["32k"] = WORKLOADS["long"]._replace(length=32768)
WORKLOADS |= {name: WORKLOADS["wide"]._replace(model_type=name) for name in _BEYOND_LLAMA}
