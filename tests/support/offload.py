"""Settings for the cases that offload to the CPU."""

from tests.support.tiny import describe

ZERO = "deepspeed.zero_optimization"
OPTIMIZER, PARAMETERS = ({f"{ZERO}.{key}.device": "cpu"} for key in ("offload_optimizer", "offload_param"))
EXPERTS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}


def ids(value):
    return describe(value) and describe(value).replace(f"{ZERO}.", "").replace("deepspeed.", "")
