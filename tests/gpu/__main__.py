"""Parity, kernels, resume and generation on real NCCL ranks. With fewer GPUs than ranks, they share."""

import sys

import torch

from tests.gpu import cases
from tests.support.gpu_runner import Runner, parser_of
from tests.support.quantized import GPT_OSS
from tests.support.tiny import world_of

SP = {"tp": 2, "tp_mode": "reduce_scatter"}
TIED = {"tie_word_embeddings": True}
WINDOWS = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"model_type": "gemma3_text", "final_logit_softcapping": 5.0, **WINDOWS}
MOE = {"model_type": "qwen2_moe", "num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
MOE |= {"num_experts_per_tok": 2, "output_router_logits": True}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
HYBRID = MIXED | {"model_type": "qwen3_5_text"}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}  # of 128 dimensions each, as in the real models
KDA = MIXED | {"model_type": "kimi_linear", "linear_num_heads": 4, "mlp_layer_types": ["dense"] * 2}
MAMBA_2 = MIXED | {"model_type": "granitemoehybrid", "mamba_n_heads": 8, "mamba_d_state": 64, "num_local_experts": 0}
LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
# With every earlier key selected, rounding cannot change the selection.
INDEXED = LATENT | {"model_type": "deepseek_v32", "index_topk": cases.FULL.length, "index_n_heads": 2, "head_dim": 32}
CHUNKED = {"model_type": "llama4_text", "attention_chunk_size": 100, "no_rope_layers": [1, 0], "floor_scale": 64}
CHUNKED |= {"num_local_experts": 4}
# A name, the layout, the ZeRO stage, and the model's fields.
PARITY = [
    ("one rank", {}, 0, {}),
    ("tp all_reduce", {"tp": 2}, 0, TIED),
    ("tp reduce_scatter", SP, 0, {}),
    ("tp reduce_scatter, one gather", SP | {"tp_recompute_allgather": False}, 1, {}),
    ("Gemma 3, recomputed", SP | {"recompute_layer": True}, 2, GEMMA),
    ("cp ring", {"cp": 2}, 1, {}),
    ("cp ulysses", {"cp": 2, "cp_mode": "ulysses"}, 2, {}),
    ("dp", {"dp": 2}, 3, {}),
    ("pp", {"pp": 2}, 0, TIED),
    *((f"tp x cp, ZeRO-{zero}", SP | {"cp": 2}, zero, TIED) for zero in range(4)),
    ("tp 4 with shared kv heads", SP | {"tp": 4}, 1, {}),
    ("cp hybrid", {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}, 1, {}),
    ("cp ring that skips hops", {"cp": 4}, 0, {"model_type": "mistral", "sliding_window": 20}),
    ("tp x pp", SP | {"pp": 2}, 1, TIED),
    ("ep over tp", SP | {"ep": 2}, 0, MOE),
    ("ep over tp x dp", {"tp": 2, "dp": 2, "ep": 4, "moe_layer_recompute": True}, 2, MOE),
    ("ep with ZeRO-3", {"dp": 4, "ep": 2}, 3, MOE),
    ("offload and tiles", {"cp": 2, "activation_offload": True}, 3, {}),
    ("offload and tiles, ep", {"cp": 2, "ep": 2, "activation_offload": True}, 1, MOE),
    ("indexed attention", {"cp": 2}, 1, INDEXED),
    ("Llama 4", {"cp": 2, "ep": 2}, 1, CHUNKED),
    ("DualPipeV", {"pp": 2, "pp_engine": "dualpipev"}, 1, TIED | {"num_hidden_layers": 4}),
]
# A name, the layout, the ZeRO stage, whether rows are packed, the dtype of the gradients' sum, and the model's fields.
BF16 = [
    ("one rank", {}, 0, False, "fp32"),
    ("tp reduce_scatter", SP, 1, False, "fp32"),
    ("cp ring", {"cp": 2}, 2, False, "fp32"),
    ("pp", {"pp": 2}, 1, True, "fp32"),
    ("tp x cp", SP | {"cp": 2}, 3, True, "bf16"),
    # With every expert chosen, bf16's rounding cannot change the routing.
    ("ep", {"dp": 2, "ep": 2}, 1, True, "fp32", MOE | {"num_experts_per_tok": 8}),
]
RECURRENCE = [
    ("one rank", {}, HYBRID),
    ("tp x cp", SP | {"cp": 2}, HYBRID),
    ("ulysses", {"cp": 2, "cp_mode": "ulysses"}, HYBRID),
    ("Mamba-2 with one group", SP | {"cp": 2}, MAMBA_2),
]
PACKED = [
    ("nf4", {"dp": 2}, 3, {}, "nf4"),
    ("fp8", SP, 1, {"quantization_config": {"quant_method": "fp8"}}, None),
    ("mxfp4", SP | {"ep": 2}, 0, GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, None),
]
IMAGES = [
    ("qwen3_vl", SP | {"recompute_layer": True}, 3),
    ("gemma3", {"cp": 2}, 2),
    ("mistral3", {"tp": 2}, 0),
    ("qwen3_5", {"cp": 2, "cp_mode": "ulysses"}, 1),
]
# fla has a kernel for each. Only a ring gives it a state to start from.
SCANS = {"delta net": HYBRID, "KDA": KDA | LATENT, "Mamba-2": MAMBA_2}


def all_cases():
    """A name, the ranks, the function and its arguments. The likeliest faults and the smallest jobs come first."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    return [
        ("connect", 2, cases.connect),
        *((f"elementwise {name}", 1, cases.elementwise, dtype) for name, dtype in dtypes.items()),
        *(
            (f"attention {name}, cp {cp}", cp, cases.attention, name)
            for cp in (1, 2)
            for name in ("flash", "efficient", "chosen")
        ),
        ("parity tp x cp, plain kernels", 4, cases.parity, SP | {"cp": 2}, 1, {}, False),
        *((f"parity {name}", world_of(layout), cases.parity, layout, *rest) for name, layout, *rest in PARITY),
        *((f"bf16 {name}", world_of(layout), cases.bf16, layout, *rest) for name, layout, *rest in BF16),
        *(
            (f"recurrence, {name}", world_of(layout), cases.recurrence, layout, fields)
            for name, layout, fields in RECURRENCE
        ),
        *((f"packed {name}", world_of(layout), cases.packed, layout, *rest) for name, layout, *rest in PACKED),
        *((f"bf16 idle experts, ep {ep}", ep, cases.idle_experts) for ep in (1, 2)),
        *(
            (f"recurrence in bf16, {name}, cp {cp}", cp, cases.recurrence_in_bf16, fields)
            for cp in (1, 2)
            for name, fields in SCANS.items()
        ),
        *((f"generation {name}", 2, cases.generation, name) for name in ("llama", "phi3", "mixtral")),
        *((f"images {kind}", 2, cases.images, kind, *rest) for kind, *rest in IMAGES),
        ("resume", 2, cases.resume, SP, 3),
        *((f"command {name}", 1, cases.command, name) for name in ("verify", "train")),
        ("command train, auto", 1, cases.command, "train", "parallelism=auto", "--gpus=2"),
    ]


def main(argv=None):
    args = parser_of(__doc__, "runs/test-gpu").parse_args(argv)
    runner = Runner(args)
    for name, world_size, function, *arguments in all_cases():
        runner.run(name, world_size, function, cases.TINY if args.tiny else cases.FULL, *arguments)
    return runner.finish()


if __name__ == "__main__":
    sys.exit(main())
