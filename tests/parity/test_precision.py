"""What a 16-bit run holds in fp32: the sums of its gradients, and the tensors that transformers keeps so."""

import deepspeed
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.engine.allocate import pack
from ds_tp.engine.backend import Backend
from ds_tp.generation.source import open_source
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import (
    deepspeed_config,
    describe,
    random_samples,
    relative_error,
    shared_context,
    tiny_model,
    world_of,
)
from tests.support.zoo import TOKENS, zoo_model

SGD = {"type": "SGD", "params": {"lr": 1.0}}
PRECISIONS = {"bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True, "loss_scale": 1}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LARGE = 4096  # adding 1 to it changes nothing in either 16-bit type


def engine_for(model, context, precision, zero, accumulation, zero_keys=None, *, clip=0, weights=None, **others):
    settings = deepspeed_config(zero, 1, accumulation, clip, optimizer=SGD, **PRECISIONS[precision], **others)
    settings["zero_optimization"] |= zero_keys or {}
    return ds_tp.initialize(model, context, settings, weights=weights)


def masters(engine):
    """This rank's parts of the trained fp32 weights, by name."""
    return {
        each.name: torch.cat([piece.flatten() for _, piece in each.pieces(each.master_buffer, each.elements)])
        for each in Backend(engine).fragments()
        if each.trained
    }


class Weights(nn.Module):
    """Each weight's gradient is the factor that it is called with."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.zeros(8))

    def forward(self, **factors):
        return sum(factor * getattr(self, name).float().sum() for name, factor in factors.items())


def step(engine, micro_batches):
    backend = Backend(engine)
    for factors in micro_batches:
        backend.backward(engine(**factors), is_last=factors is micro_batches[-1])
    backend.optimizer_step()


def _sums_of_two_steps(precision, zero, zero_keys, named):
    context = shared_context({"dp": 2})
    engine = engine_for(Weights(), context, precision, zero, 4, zero_keys, data_types={"grad_accum_dtype": named})
    for length in (4, 3):  # an epoch's last step may be short
        step(engine, [{"first": factor, "second": factor} for factor in [LARGE, 1, 1, 1][:length]])
    return set(torch.cat([*masters(engine).values()]).neg().tolist())


@pytest.mark.parametrize(
    ("precision", "zero", "zero_keys"),
    [
        *((precision, zero, {}) for precision in PRECISIONS for zero in range(4)),
        *(("bf16", zero, OFFLOAD) for zero in (1, 2, 3)),
        *(("bf16", zero, {"overlap_comm": True}) for zero in (1, 2)),
        *(swept("fp16", zero, OFFLOAD) for zero in (1, 2, 3)),
        *(
            swept("bf16", zero, {key: value})
            for zero in (1, 2, 3)
            for key, value in {"contiguous_gradients": False, "reduce_scatter": False, "reduce_bucket_size": 4}.items()
        ),
    ],
    ids=describe,
)
def test_micro_batches_are_summed_in_fp32_unless_the_config_names_16_bits(precision, zero, zero_keys):
    assert SHARED.run(2, _sums_of_two_steps, precision, zero, zero_keys, None) == [{2 * LARGE + 5}] * 2
    assert SHARED.run(2, _sums_of_two_steps, precision, zero, zero_keys, precision) == [{2 * LARGE}] * 2


def _reductions_at_stage_1(zero_keys):
    context = shared_context({"dp": 2})
    engine = engine_for(Weights(), context, "bf16", 1, 2, zero_keys)
    with ds_tp.Meter(context.device) as meter:
        step(engine, [{"first": 1, "second": 1} for _ in range(2)])
    return sum(cost.calls for key, cost in meter.costs.items() if key.phase == "backward")


def test_stage_1_with_fp32_sums_honours_a_bucket_size():
    assert [SHARED.run(2, _reductions_at_stage_1, keys)[0] for keys in ({}, {"reduce_bucket_size": 8})] == [1, 2]


def _mean_over_ranks(zero):
    context = shared_context({"dp": 2, "cp": 2})
    engine = engine_for(Weights(), context, "bf16", zero, 1)
    step(engine, [dict.fromkeys(("first", "second"), [LARGE, 1, -LARGE, 1][context.rank])])
    return set(torch.cat([*masters(engine).values()]).neg().tolist()), engine.get_data_types()[1]


@pytest.mark.parametrize("zero", range(4))
def test_a_lone_micro_batch_has_no_fp32_accumulator_but_is_summed_over_ranks_in_fp32(zero):
    assert SHARED.run(4, _mean_over_ranks, zero) == [({0.5}, torch.bfloat16)] * 4


def _norm_with_a_weight_that_one_rank_uses(zero):
    context = shared_context({"dp": 2})
    engine = engine_for(Weights(), context, "bf16", zero, 2, clip=1.0)
    step(engine, [{"first": 1.5} | ({"second": 4} if context.rank else {}) for _ in range(2)])
    return float(engine.get_global_grad_norm()), masters(engine)


@pytest.mark.parametrize("zero", [0, 1])
def test_a_weight_that_only_some_ranks_use_is_counted_and_clipped_on_all(zero):
    for norm, weights in SHARED.run(2, _norm_with_a_weight_that_one_rank_uses, zero):
        assert norm == pytest.approx(5 * 8**0.5)
        for name, weight in weights.items():
            assert weight.tolist() == pytest.approx([{"first": -3, "second": -4}[name] / norm] * 8)


def _updates_from_one_sample_repeated(layout, zero, fields, has_lora):
    context, updates = shared_context(layout), []
    for repeats in (4, 8):
        model = tiny_model(**fields)
        if has_lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model = ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
        engine = engine_for(model, context, "bf16", zero, repeats)
        before, sample = masters(engine), random_samples(1, 8, seed=context.dp_rank)
        ds_tp.train_step(engine, {name: field.repeat(repeats, 1) for name, field in sample.items()})
        updates.append({name: weight - before[name] for name, weight in masters(engine).items()})
    return updates


TIED = {"tie_word_embeddings": True}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("layout", "zero", "fields", "has_lora"),
    [
        ({"tp": 2, "tp_mode": "reduce_scatter"}, 0, TIED, False),
        ({"pp": 2}, 0, TIED, False),
        swept({"dp": 2, "ep": 2}, 1, EXPERTS, False),
        swept({"pp": 2, "dp": 2, "pp_engine": "dualpipev"}, 0, TIED | {"num_hidden_layers": 4}, False),
        swept({"pp": 2, "dp": 2, "ep": 2}, 1, EXPERTS | TIED, False),
        *(swept({"tp": 2, "dp": 2, "ep": 2}, zero, EXPERTS, False) for zero in (0, 2, 3)),
        *(swept({"tp": 2, "cp": 2}, zero, TIED, True) for zero in range(4)),
    ],
    ids=describe,
)
def test_the_update_does_not_depend_on_the_number_of_micro_batches(layout, zero, fields, has_lora):
    """Each of n copies has exactly 1/n of the gradient, so only their sum can round. In bf16 it would, by 2e-3."""
    for few, many in SHARED.run(world_of(layout), _updates_from_one_sample_repeated, layout, zero, fields, has_lora):
        assert relative_error(torch.cat([*many.values()]), torch.cat([*few.values()])) < 1e-5


DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ERNIE = {"model_type": "ernie4_5_moe", "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}
ERNIE |= {"moe_layer_start_index": 1, "pad_token_id": 0}  # so the first of two stages has no router
BIAS, ROUTER = (f"model.layers.1.mlp.gate.{name}" for name in ("moe_statics.e_score_correction_bias", "weight"))


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    """Its routing biases differ by less than bf16 could show."""
    model, folder = tiny_model(**ERNIE), tmp_path_factory.mktemp("ernie")
    model.get_parameter(BIAS).detach().copy_(64 + 0.05 * torch.arange(4))
    model.save_pretrained(folder)
    return folder, {name: model.get_parameter(name).detach() for name in (BIAS, ROUTER)}


def working_weights(model, names):
    """As the model computes with them."""
    held = {name: parameter for name, parameter in model.named_parameters() if name in names}
    with deepspeed.zero.GatheredParameters(list(held.values())):
        return {name: parameter.detach().clone() for name, parameter in held.items()}


def engine_from(folder, layout, *settings, only=None):
    """`only` names the one weight that is to be trained."""
    context, (model, weights) = shared_context(layout), ds_tp.open_model(str(folder))
    if only:
        model.requires_grad_(False).get_parameter(only).requires_grad_()
    model = ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    return engine_for(model, context, *settings, weights=weights)


def _router_before_and_after_a_step(folder, checkpoint, layout, *settings, only=None):
    engine, resumed = (engine_from(folder, layout, *settings, only=only) for _ in range(2))
    backend, names = Backend(engine), (BIAS, ROUTER)
    before = working_weights(backend.model, names)
    samples = random_samples(backend.samples_per_step, 8, seed=backend.context.dp_rank)
    ds_tp.train_step(engine, samples)
    ds_tp.save_checkpoint(engine, checkpoint)
    ds_tp.load_checkpoint(resumed, checkpoint)
    return before, working_weights(backend.model, names), working_weights(Backend(resumed).model, names)


@pytest.mark.parametrize(
    ("layout", "precision", "zero", "zero_keys", "accumulation"),
    [
        ({"dp": 2}, "bf16", 0, {}, 2),
        swept({"tp": 2, "tp_mode": "reduce_scatter"}, "bf16", 0, {}, 2),
        ({"pp": 2}, "bf16", 1, {}, 2),
        ({"dp": 2}, "fp16", 2, {}, 2),
        swept({"dp": 2, "ep": 2}, "fp16", 2, {}, 2),
        ({"dp": 2}, "bf16", 3, {}, 2),
        *(swept({"dp": 2}, "bf16", zero, keys, 1) for zero in range(4) for keys in ({}, OFFLOAD)),
        *(swept({"dp": 2}, "bf16", zero, OFFLOAD, 2) for zero in (1, 2, 3)),
        *(
            swept({"dp": 2}, "bf16", 2, keys, 1)
            for keys in ({"contiguous_gradients": False}, {"reduce_bucket_size": 4})
        ),
        swept({"pp": 2, "dp": 2, "ep": 2}, "fp16", 1, {}, 2),
        swept({"pp": 2, "dp": 2, "ep": 2}, "bf16", 0, {}, 2),
    ],
    ids=describe,
)
def test_a_router_and_its_bias_stay_in_fp32(ernie, tmp_path, layout, precision, zero, zero_keys, accumulation):
    folder, source = ernie
    case = folder, tmp_path / "saved", layout, precision, zero, accumulation, zero_keys
    before, after, resumed = SHARED.run(world_of(layout), _router_before_and_after_a_step, *case)[-1]
    assert_close(before, source, rtol=0, atol=0)
    assert_close(resumed, after, rtol=0, atol=0)
    assert torch.equal(after[BIAS], source[BIAS])

    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[precision])
    tokens = torch.cat([random_samples(accumulation, 8, seed)["input_ids"] for seed in range(layout.get("dp", 1))])
    stock(tokens, labels=tokens).loss.backward()
    assert relative_error(source[ROUTER] - after[ROUTER], stock.get_parameter(ROUTER).grad) < 5e-2


@pytest.mark.parametrize(
    ("zero", "zero_keys", "only"), [swept(3, {"offload_param": {"device": "cpu"}}, None), swept(2, {}, ROUTER)]
)
def test_where_zero_cannot_train_a_weight_in_fp32_it_still_holds_frozen_ones_so(ernie, tmp_path, zero, zero_keys, only):
    folder, source = ernie
    case = folder, tmp_path / "saved", {"dp": 2}, "fp16", zero, 2, zero_keys
    before, after, _ = SHARED.run(2, _router_before_and_after_a_step, *case, only=only)[0]
    assert_close(before, source | {ROUTER: source[ROUTER].half()}, rtol=0, atol=0)
    assert torch.equal(after[BIAS], source[BIAS]) and not torch.equal(after[ROUTER], before[ROUTER])


def dtypes_of(model):
    return {name: tensor.dtype for name, tensor in model.state_dict().items()}


def _dtypes_and_step(folder, precision, tokens):
    engine = engine_from(folder, {"tp": 2, "tp_mode": "reduce_scatter"}, precision, 1, len(tokens))
    loss, norm = map(float, ds_tp.train_step(engine, {"input_ids": tokens}))
    generating = open_source(str(folder), []).load(engine.parallel_context, DTYPES[precision]).model
    return [dtypes_of(engine.module), dtypes_of(generating)], loss, norm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "precision"),
    [
        *((name, "bf16") for name in ("laguna", "afmoe", "deepseek_v3", "deepseek_v4", "hy_v4", "olmo_hybrid")),
        *((name, "fp16") for name in ("afmoe", "gpt_oss")),
    ],
)
def test_training_and_generation_have_the_dtypes_of_from_pretrained(tmp_path, model_type, precision):
    model = zoo_model(model_type)
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path, dtype=DTYPES[precision], attn_implementation="eager")
    expected = dtypes_of(stock) | {name: torch.float32 for name in stock.state_dict() if "correction_bias" in name}
    tokens = torch.randint(TOKENS, (2, 8), generator=torch.Generator().manual_seed(0))
    dtypes, loss, norm = SHARED.run(2, _dtypes_and_step, tmp_path, precision, tokens)[0]
    assert dtypes == [expected, expected]
    assert loss == pytest.approx(stock(tokens, labels=tokens, use_cache=False).loss.item(), rel=2e-2)
    assert 0 < norm < torch.inf


@pytest.mark.parametrize(("model_type", "name"), [("laguna", "e_score_correction_bias"), ("afmoe", "expert_bias")])
def test_a_loaded_model_keeps_its_routing_biases_when_it_is_cast(model_type, name):
    """As the mixin casts its model and DPO's reference."""
    model = zoo_model(model_type)
    biases = {key: each.detach().normal_().clone() for key, each in model.named_parameters() if key.endswith(name)}
    pack(model, torch.device("cpu"), torch.bfloat16)
    assert biases and model.dtype == torch.bfloat16
    assert_close({key: model.get_parameter(key).data for key in biases}, biases, rtol=0, atol=0)
