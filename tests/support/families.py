"""Settings for a tiny model of each tested type, which turn on what sets the type apart."""

WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "mistral": {"sliding_window": 7, "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"attention_bias": True, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **WINDOWS},
    "gemma3_text": {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3, "pad_token_id": 0, **WINDOWS},
}
DELTA_NET = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
