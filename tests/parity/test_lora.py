"""LoRA on real ranks and DeepSpeed's engines, against peft in one untouched process."""

import json
import warnings
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import ds_tp
from ds_tp.engine.backend import Backend
from ds_tp.models.lora.adapter import Adapter
from ds_tp.models.reference import per_document_loss
from ds_tp.sharding.placement import placement_of
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.experts import moe_model
from tests.support.families import DELTA_NET
from tests.support.nccl import as_on_gpus
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, describe, random_samples, shared_context, tiny_model, world_of
from tests.support.zoo import TOKENS, model_of, zoo_config

TP, SP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}
ULYSSES = {"cp": 2, "cp_mode": "ulysses"}
MIXER_TARGETS = {
    **dict.fromkeys(("kimi_linear", "granitemoehybrid", "lfm2", "deepseek_v32"), "all-linear"),
    "falcon_h1": ["in_proj"],  # peft refuses its out_proj
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ENDS = {"modules_to_save": ["embed_tokens", "lm_head", "model.norm"]}
SGD = {"type": "SGD", "params": {"lr": 0.1}}
MODELS = {
    "llama": lambda: tiny_model(attention_bias=True),
    "gelu": lambda: tiny_model(hidden_act="gelu"),
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "one kv head": lambda: tiny_model(num_key_value_heads=1),
    "moe": moe_model,
    "delta net": lambda: tiny_model(**DELTA_NET),
}


def base_model(model):
    return MODELS[model]() if model in MODELS else model_of(zoo_config(model))


def peft_model(model="llama", **options):
    """B is random, so that A has a gradient."""
    base = base_model(model)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.detach().mul_(0.1)
    return adapted


def _verified(layout, zero, model, options, backend):
    with as_on_gpus() if backend == "nccl" else nullcontext():
        context, reference = shared_context(layout), peft_model(model, **options)
        parallel = ds_tp.parallelize(peft_model(model, **options), context, ds_tp.ParallelismConfig(**layout))
        micro_batches = 4 if layout.get("pp_engine") else 2
        rows, tokens = 2 * micro_batches * context.data_parallel_size, 101 if model in MODELS else TOKENS
        batches = [random_samples(rows, 24, seed, tokens, documents=0.06, masked=0.2) for seed in range(2)]
        settings = deepspeed_config(zero, accumulation=micro_batches)
        return ds_tp.verify(parallel, reference, context, settings, batches, tolerance=1e-4)


def _case(layout, zero=0, model="llama", options=None, backend="gloo"):
    return layout, zero, model, options or {}, backend


CASES = [
    _case({}),
    _case(TP, 1, options={"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 5}}),
    _case(SP | {"recompute_layer": True}, 2, "one kv head", backend="nccl"),
    _case(SP | {"dp": 2}, 3, options={"target_modules": ["q_proj", "v_proj", "up_proj"]}),
    _case(TP | {"cp": 2}, 1, "tied", ENDS),
    _case({"pp": 2}, 1, "tied", {"target_modules": ["o_proj"], "layers_to_transform": [1]}),
    _case(TP, 0, "gpt2"),
    _case(SP, 0, "deepseek_v3"),
    _case(TP | {"ep": 2}, 1, "moe", EXPERTS),
    _case(SP | {"dp": 2, "ep": 4}, 3, "qwen3_moe"),
    _case(SP | {"cp": 2}, 3, "delta net"),
]
SWEPT = [
    *[_case(mode | {"pp": 2}, 1, "tied", options) for mode in (TP, SP) for options in ({}, ENDS)],
    _case({"pp": 2, "pp_engine": "dualpipev", "dp": 2, "ep": 2}, 1, "qwen3_next"),
    _case({"pp": 2}, 0, "tied", {"target_modules": ["o_proj"], "layers_to_transform": [0]}),
    *[_case(SP | {"cp": 2, "cp_mode": mode}, 2) for mode in ("ring", "ulysses")],
    *[_case(mode, 0, "one kv head") for mode in (TP, SP)],
    _case({"dp": 2}, 0, "moe", EXPERTS),
    _case({"dp": 2, "ep": 2, "moe_layer_recompute": True}, 2, "moe", EXPERTS, "nccl"),
    _case(TP | {"ep": 2}, 0, "gpt_oss", EXPERTS),
    *[
        _case(mode | {"dp": 2}, zero, model)
        for model in ("phi3", "gpt2", "gpt_neox", "olmo2", "opt", "gemma3", "lfm2", "mixtral", "deepseek_v3")
        for mode, zero in ((TP, 3), (SP, 1))
    ],
    _case(SP | {"cp": 2, "ep": 2}, 3, "llama4_text", EXPERTS | {"target_modules": ["q_proj", "o_proj", "up_proj"]}),
    _case(TP | ULYSSES, 1, "delta net"),
    _case(TP | {"cp": 2}, 0, "delta net", {"target_modules": ["in_proj_qkv"]}),
    _case({"cp": 2, "recompute_layer": True}, 2, "delta net", {"target_modules": ["in_proj_a", "out_proj"]}),
    *[
        _case(layout, zero, model, {"target_modules": targets})
        for model, targets in MIXER_TARGETS.items()
        for layout, zero in ((TP | ULYSSES, 1), (SP | {"cp": 2}, 3))
    ],
]


@pytest.mark.parametrize(
    ("layout", "zero", "model", "options", "backend"), [*CASES, *(swept(*case) for case in SWEPT)], ids=describe
)
def test_training_equals_peft_s(layout, zero, model, options, backend):
    result = SHARED.run(world_of(layout), _verified, layout, zero, model, options, backend)[0]
    assert result.passed, str(result)


def _without_the_adapter():
    context, samples = shared_context(SP | {"ep": 2}), random_samples(2, 8)
    reference = peft_model("moe", **EXPERTS)
    model = ds_tp.parallelize(peft_model("moe", **EXPERTS), context, tp_mode="reduce_scatter", ep=2)
    for is_on in (True, False, True):
        with (
            nullcontext() if is_on else model.disable_adapter(),
            nullcontext() if is_on else reference.disable_adapter(),
        ):
            assert_close(model(samples["input_ids"]).logits, reference(samples["input_ids"]).logits, rtol=0, atol=1e-4)
    with pytest.raises(ds_tp.UserError, match="only part of the model"):
        model.merge_and_unload()
    with pytest.raises(ds_tp.UserError, match="modules_to_save"):
        ds_tp.parallelize(peft_model(**ENDS), context).disable_adapter()


def test_the_adapter_can_be_switched_off():
    SHARED.run(2, _without_the_adapter)


def _saved_bytes(layout, model, options):
    """In full training, and with LoRA."""
    context, samples, saved = shared_context(layout), random_samples(2, 16, vocab=min(TOKENS, 101)), []
    for given in (base_model(model), peft_model(model, **options)):
        parallel = ds_tp.parallelize(given, context, ds_tp.ParallelismConfig(**layout)).train()
        with ActivationMeter() as meter:
            parallel(**samples).loss.backward()
        saved.append(meter.peak_bytes)
    adapters = [each for each in parallel.modules() if isinstance(each, Adapter) and each.A.ndim == 2]
    return *saved, sum(4 * samples["input_ids"].numel() * adapter.target.rank for adapter in adapters)


DROPOUT = {"lora_dropout": 0.1}


@pytest.mark.parametrize(
    ("layout", "model", "options"),
    [
        *[(layout, "llama", options) for layout in (TP, SP) for options in ({}, DROPOUT)],
        (SP | {"tp_recompute_allgather": False}, "gelu", DROPOUT | {"rank_pattern": {"v_proj": 2}}),
        (TP, "gpt2", DROPOUT),
        (SP | {"ep": 2}, "moe", EXPERTS | {"target_modules": ["q_proj"]}),
    ],
    ids=describe,
)
def test_backward_keeps_what_full_training_does_and_each_adapter_s_narrow_product(layout, model, options):
    for full, lora, narrow_products in SHARED.run(2, _saved_bytes, layout, model, options):
        assert 0 < lora <= full + narrow_products < 1.2 * full


def _with_dropout(layout, model):
    """With one mask in forward, in recomputation and on all tp ranks, the gradient is that of the loss."""
    context, samples = shared_context(layout), random_samples(2, 8, vocab=min(TOKENS, 101))
    targets = ["q_a_proj", "q_b_proj", "o_proj"] if model == "deepseek_v3" else "all-linear"
    adapted = peft_model(model, lora_dropout=0.3, target_modules=targets)
    parallel = ds_tp.parallelize(adapted, context, ds_tp.ParallelismConfig(**layout)).train()

    def loss(seed=0):
        torch.manual_seed(seed)
        return parallel(**samples).loss

    loss().backward()
    assert loss(1) != loss(0) == loss(0)
    for adapter in [module for module in parallel.modules() if isinstance(module, Adapter)][:4]:
        whole = adapter.B if placement_of(adapter.A) else adapter.A
        copies = [torch.empty_like(whole.grad) for _ in range(2)]
        dist.all_gather(copies, whole.grad.contiguous())
        assert_close(*copies)
        step = 1e-2 * whole.grad / whole.grad.norm()
        losses = [(whole.detach().add_(step, alpha=by), loss().item())[1] for by in (1, -2, 1)]
        assert (losses[0] - losses[1]) / 2e-2 == pytest.approx(whole.grad.norm().item(), rel=0.03, abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "model"),
    [(TP, "llama"), (SP | {"recompute_layer": True}, "llama"), (TP, "deepseek_v3"), swept(SP, "delta net")],
    ids=describe,
)
def test_dropout_gives_the_gradient_of_its_loss(layout, model):
    SHARED.run(2, _with_dropout, layout, model)


def _work_and_state():
    context, samples, flops = shared_context(TP), random_samples(4, 8), []
    for model in (tiny_model(), peft_model(r=1)):
        engine = ds_tp.initialize(ds_tp.parallelize(model, context), context, deepspeed_config(1, optimizer=SGD))
        with FlopCounterMode(display=False) as counter:
            ds_tp.train_step(engine, samples)
        flops.append(counter.get_total_flops())
    optimized = sum(each.numel() for group in Backend(engine).optimizer.param_groups for each in group["params"])
    trained = sum(
        each.numel() for module in model.modules() if isinstance(module, Adapter) for each in module.parameters()
    )
    assert trained <= optimized < trained + 8
    assert flops[1] < 0.8 * flops[0]


def test_frozen_weights_get_no_gradient_matmul_and_no_optimizer_state():
    SHARED.run(2, _work_and_state)


def _own_loop(layout, zero, folder, load):
    context, model = shared_context(layout), peft_model()
    model = ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    engine = ds_tp.initialize(model, context, deepspeed_config(zero, 2 // context.data_parallel_size, optimizer=SGD))
    if load:
        ds_tp.load_checkpoint(engine, folder / "1")
    rows = {
        name: each.chunk(context.data_parallel_size)[context.dp_rank] for name, each in random_samples(4, 8).items()
    }
    loss = ds_tp.train_step(engine, rows).loss.item()
    ds_tp.save_checkpoint(engine, folder / str(1 + load))
    return loss


def test_an_own_loop_s_checkpoint_moves_between_layouts(tmp_path):
    losses = [
        SHARED.run(2, _own_loop, TP, 0, tmp_path, False)[0],
        SHARED.run(2, _own_loop, {"dp": 2}, 3, tmp_path, True)[0],
    ]
    reference = peft_model()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for loss in losses:
        optimizer.zero_grad()
        assert loss == pytest.approx(per_document_loss(reference, random_samples(4, 8)).item(), rel=1e-5)
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
    first, second = (json.loads((tmp_path / step / "manifest.json").read_text()) for step in "12")
    assert first["base_fingerprint"] == second["base_fingerprint"]


def _refusals():
    context = shared_context({})
    for options, message in [
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"target_modules": ["lm_head"]}, "lm_head.*modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*modules_to_save"),
        ({"trainable_token_indices": {"k_proj": [1]}, "target_modules": ["q_proj"]}, "names .*k_proj"),
    ]:
        with pytest.raises(ds_tp.UserError, match=message):
            ds_tp.parallelize(peft_model(**options), context)
    model = peft_model()
    model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(ds_tp.UserError, match=r"embed_tokens\.weight trains, but would not be in the adapter"):
        ds_tp.parallelize(model, context)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ds_tp.UserError, match="second"):
        ds_tp.parallelize(model, context)


def _refuse_rows_in_a_pipeline():
    with pytest.raises(ds_tp.UserError, match="trainable_token_indices does not work with pp"):
        ds_tp.parallelize(peft_model(trainable_token_indices=[1]), shared_context({"pp": 2}))


def test_trained_rows_are_refused_in_a_pipeline():
    SHARED.run(2, _refuse_rows_in_a_pipeline)


def test_what_is_not_honoured_is_refused_by_name():
    SHARED.run(1, _refusals)
