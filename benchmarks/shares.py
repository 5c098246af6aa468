"""The part of a model's weights and activations that each of two ranks holds."""

from tests.support.shares import activation_share, weight_share
from tests.support.zoo import RECURRENT, zoo_config

SPARSE = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "llama4_text", "qwen4_moe_text", "minimax_m3_vl_text")

if __name__ == "__main__":
    print("| Type | Weights at tp 2 | Activations at tp 2 | Activations at cp 2 |\n|---|--:|--:|--:|")
    for model_type in (*RECURRENT, *SPARSE):
        hf_config = zoo_config(model_type, **RECURRENT.get(model_type, {}))
        shares = weight_share(hf_config), activation_share(hf_config, tp=2), activation_share(hf_config, cp=2)
        print(f"| `{model_type}` | {' | '.join(f'{share:.2f}' for share in shares)} |", flush=True)
