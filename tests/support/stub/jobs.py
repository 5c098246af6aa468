"""The models and layouts whose launches are counted."""

from tests.support.stub.counting import Job


def _model(model_type, hidden, mlp, heads, kv_heads, head_dim, vocab, **others):
    widths = {"hidden_size": hidden, "intermediate_size": mlp, "head_dim": head_dim, "vocab_size": vocab}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | widths | others


_LLAMA_3_8B = _model("llama", 4096, 14336, 32, 8, 128, 128256)
_QWEN3_30B = _model("qwen3_moe", 2048, 6144, 32, 4, 128, 151936, num_experts=128, num_experts_per_tok=8)
_QWEN3_30B |= {"moe_intermediate_size": 768, "norm_topk_prob": True, "output_router_logits": True}
_GPT_OSS_20B = _model("gpt_oss", 2880, 2880, 64, 8, 64, 201088, num_local_experts=32, num_experts_per_tok=4)
_GEMMA_3_12B = _model("gemma3_text", 3840, 15360, 16, 8, 256, 262208, sliding_window=1024)
_GEMMA_2_9B = _model("gemma2", 3584, 14336, 16, 8, 256, 256000, sliding_window=4096)
_QWEN3_5_9B = _model("qwen3_5_text", 4096, 12288, 16, 4, 256, 248320)
_LORA = {"r": 16, "target_modules": "all-linear"}

JOBS = {
    "Llama-3-8B": Job(_LLAMA_3_8B, layout={"tp": 4}),
    "Llama-3-8B, LoRA": Job(_LLAMA_3_8B, layout={"tp": 4}, lora=_LORA),
    "Llama-3-8B, LoRA with dropout": Job(_LLAMA_3_8B, layout={"tp": 4}, lora=_LORA | {"lora_dropout": 0.05}),
    "Llama-3-8B, 128k": Job(_LLAMA_3_8B, 131072, layout={"tp": 4, "cp": 8}),
    "Llama-3-8B, 128k, packed": Job(_LLAMA_3_8B, 131072, 369, {"tp": 4, "cp": 8}),
    "Qwen3-30B-A3B": Job(_QWEN3_30B, layout={"tp": 2, "cp": 2, "dp": 2, "ep": 8}),
    "gpt-oss-20b": Job(_GPT_OSS_20B, layout={"dp": 8, "ep": 8}),
    "Gemma 3 12B": Job(_GEMMA_3_12B, documents=32),
    "Gemma 2 9B": Job(_GEMMA_2_9B, documents=32),
    "Qwen3.5 9B": Job(_QWEN3_5_9B),
    "Qwen3.5 9B, 32k": Job(_QWEN3_5_9B, 32768, 85, {"tp": 2, "cp": 4}),
    "Qwen3.5 9B, 32k, Ulysses": Job(_QWEN3_5_9B, 32768, 85, {"tp": 2, "cp": 4, "cp_mode": "ulysses"}),
}
