"""What a 16-bit run holds in fp32: the sums of its gradients, and the tensors that transformers keeps so."""

import pytest
import torch
from torch import nn

import ds_tp
from ds_tp.engine.backend import Backend
from tests.parity import swept
from tests.ranks import SHARED
from tests.tiny import deepspeed_config, describe, random_samples, relative_error, shared_context, tiny_model, world_of

SGD = {"type": "SGD", "params": {"lr": 1.0}}
PRECISIONS = {"bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True, "loss_scale": 1}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LARGE = 4096  # adding 1 to it changes nothing in either 16-bit type


def engine_for(model, context, precision, zero, accumulation, zero_keys=None, clip=0, **others):
    settings = deepspeed_config(zero, 1, accumulation, clip, optimizer=SGD, **PRECISIONS[precision], **others)
    settings["zero_optimization"] |= zero_keys or {}
    return ds_tp.initialize(model, context, settings)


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
            for zero in (2, 3)
            for key, value in {"contiguous_gradients": False, "reduce_scatter": False, "reduce_bucket_size": 4}.items()
        ),
    ],
    ids=describe,
)
def test_micro_batches_are_summed_in_fp32_unless_the_config_names_16_bits(precision, zero, zero_keys):
    assert SHARED.run(2, _sums_of_two_steps, precision, zero, zero_keys, None) == [{2 * LARGE + 5}] * 2
    assert SHARED.run(2, _sums_of_two_steps, precision, zero, zero_keys, precision) == [{2 * LARGE}] * 2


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
        ({"dp": 2, "ep": 2}, 1, EXPERTS, False),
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
