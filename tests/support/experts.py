"""Tiny mixtures of experts, and their check against one untouched process."""

import copy
from contextlib import nullcontext

import torch
from torch.testing import assert_close

import ds_tp
from ds_tp.engine.backend import Backend
from ds_tp.models.reference import per_document_loss
from tests.support.nccl import as_on_gpus
from tests.support.ranks import SHARED
from tests.support.tiny import (
    deepspeed_config,
    random_samples,
    shared_context,
    tiny_model,
    world_of,
)

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
# With a shared expert, and the balancing loss.
MOE = BALANCED | {
    "model_type": "qwen2_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,  # no multiple of 16 bytes
    "shared_expert_intermediate_size": 16,
    "initializer_range": 0.2,
}


def moe_model(**fields):
    model = tiny_model(**MOE | fields)
    model.set_experts_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight.detach().normal_(std=0.2)
    return model


def _to_the_first_experts(model):
    """Every token's hidden states get a large first feature, which the routers hold against the other experts."""
    model.model.embed_tokens.weight.detach()[:, 0] = 50
    for layer in model.model.layers:
        layer.mlp.gate.weight.detach()[:, 0] = torch.tensor([0.0] * 4 + [-3.0] * 4)


def _freezing(*parts):
    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not any(part in name for part in parts)

    return freeze


CHANGES = {
    None: lambda model: None,
    "starved": _to_the_first_experts,
    "frozen experts": _freezing(".experts."),
    "experts alone": _freezing("embed", "attn", "norm", "shared", "gate.", "head"),
}


def _verified(layout, zero, fields, change, backend):
    with as_on_gpus() if backend == "nccl" else nullcontext():
        context, reference = shared_context(layout), moe_model(**fields)
        CHANGES[change](reference)
        model = ds_tp.parallelize(copy.deepcopy(reference), context, ds_tp.ParallelismConfig(**layout))
        accumulation = 2 * layout["pp"] if "pp_engine" in layout else 2
        rows = accumulation * 2 * context.data_parallel_size
        batches = [random_samples(rows, 13, seed, documents=0.1, masked=0.2) for seed in range(2)]
        config = deepspeed_config(zero, accumulation=accumulation)
        return ds_tp.verify(model, reference, context, config, batches, tolerance=1e-4)


def assert_exact(layout, zero=0, fields=None, change=None, backend="gloo"):
    result = SHARED.run(world_of(layout), _verified, layout, zero, fields or {}, change, backend)[0]
    assert result.passed, str(result)


def bf16_step(layout, settings, fields):
    """One step of SGD at a rate of 1 moves each fp32 weight by its gradient. With all experts chosen, none can flip."""
    context, reference = shared_context(layout), moe_model(num_experts_per_tok=8, **fields).bfloat16().float()
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ds_tp.ParallelismConfig(**layout))
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}, "bf16": {"enabled": True}}
    engine = ds_tp.initialize(model, context, deepspeed_config(**settings, micro=1, accumulation=4, clip=0, **sgd))
    samples = random_samples(4 * context.data_parallel_size, 16)
    result = ds_tp.train_step(engine, {name: rows.split(4)[context.dp_rank] for name, rows in samples.items()})
    loss = per_document_loss(reference, samples)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert_close([*map(float, result)], [float(loss), float(norm)], rtol=2e-2, atol=0)
    for fragment in Backend(engine).fragments():
        true = reference.get_parameter(fragment.name)
        for box, after in fragment.pieces(fragment.master_buffer, fragment.elements):
            error = (box.of(true.detach()) - after - box.of(true.grad)).norm()
            assert error < 0.1 * max(true.grad.norm(), 0.01 * norm), fragment.name


FP32_SUMS = {"zero": 1, "data_types": {"grad_accum_dtype": "fp32"}}
NAMED = ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "olmoe", "glm4_moe", "deepseek_v3"]
