"""LoRA on weights that stay packed, on real ranks and DeepSpeed's engines, against peft on the decoded weights."""

import gc
from contextlib import nullcontext

import pytest
import torch

import ds_tp
from ds_tp.config import ModelConfig
from ds_tp.engine.backend import Backend
from ds_tp.kernels.packed import BlockFormat
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.experts import MOE
from tests.support.families import DELTA_NET
from tests.support.nccl import as_on_gpus
from tests.support.parity import swept
from tests.support.quantized import GPT_OSS, to_fp8, to_mxfp4, verified
from tests.support.ranks import SHARED
from tests.support.tiny import SHAPE, deepspeed_config, describe, random_samples, shared_context, tiny_model, world_of
from tests.support.zoo import TOKENS, zoo_model

TP, SP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}
SGD = {"type": "SGD", "params": {"lr": 0.1}}
MODELS = {
    "llama": {"attention_bias": True, "hidden_size": 64, "intermediate_size": 192},  # shards cut blocks of 64
    "one kv head": {"num_key_value_heads": 1},
    "moe": MOE | {"model_type": "qwen3_moe"},
    "shared expert": MOE,
    "gpt-oss": GPT_OSS,
    "delta net": DELTA_NET,
}
# peft cannot adapt all of these models' linear layers.
TARGETS = {"jamba": ["q_proj", "o_proj"], "llama4_text": ["q_proj", "up_proj"], "deepseek_v4": ["q_b_proj", "o_b_proj"]}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 101}
ALL_CHOSEN = SHAPE | MOE | {"num_experts_per_tok": 8}  # so that rounding cannot change the routing
CASES = [
    (SP | {"dp": 2}, 3, "llama", "nf4"),
    (TP | {"pp": 2}, 1, "one kv head", "fp8"),
    (SP | {"ep": 2, "recompute_layer": True}, 2, "gpt-oss", "mxfp4"),
    (TP, 0, "gpt2", "nf4"),
]
SWEPT = [
    ({"dp": 2, "ep": 2}, 3, "moe", "fp8"),
    ({}, 0, "llama", "nf4"),
    (SP | {"cp": 2, "recompute_layer": True}, 3, "llama", "fp8"),
    (SP | {"tp": 4}, 1, "llama", "nf4"),
    ({"cp": 2, "cp_mode": "ulysses"}, 2, "llama", "nf4"),
    ({"pp": 2, "pp_engine": "dualpipev", "dp": 2, "ep": 2}, 1, "qwen3_next", "nf4"),
    (SP | {"dp": 2, "ep": 2}, 3, "gpt-oss", "mxfp4"),
    ({"dp": 2}, 0, "gpt-oss", "nf4"),
    (TP | {"ep": 2, "moe_layer_recompute": True}, 1, "shared expert", "nf4"),
    (SP | {"cp": 2}, 3, "delta net", "fp8"),
    (SP | {"cp": 2, "ep": 2}, 3, "llama4_text", "nf4"),
    (SP | {"dp": 2, "ep": 2}, 3, "deepseek_v3", "fp8"),
    *[(SP | {"dp": 2}, 3, model, "nf4") for model in ("phi3", "gpt2", "gpt_neox", "opt", "gemma3")],
    *[(TP, 1, model, "nf4") for model in ("deepseek_v4", "deepseek_v32", "granitemoehybrid", "bloom", "jamba")],
]


def _settings(folder, model, scheme):
    (tiny_model(**MODELS[model]) if model in MODELS else zoo_model(model)).save_pretrained(folder)
    {"fp8": lambda: to_fp8(folder, (16, 16)), "mxfp4": lambda: to_mxfp4(folder), "nf4": lambda: None}[scheme]()
    lora = {"r": 4, "lora_alpha": 12, "target_modules": TARGETS.get(model, "all-linear")}
    return ModelConfig(name_or_path=folder, lora=lora, quantize="nf4" if scheme == "nf4" else None)


def _verified(settings, layout, zero, tokens):
    with as_on_gpus() if "recompute_layer" in layout else nullcontext():
        context, micro_batches = shared_context(layout), 4 if "pp_engine" in layout else 2
        rows = 2 * micro_batches * context.data_parallel_size
        batches = [random_samples(rows, 24, seed, tokens, documents=0.06, masked=0.2) for seed in range(2)]
        result, model = verified(settings, context, layout, deepspeed_config(zero, 2, micro_batches), batches)
    return result, sum(parameter.dtype == torch.uint8 for parameter in model.parameters())


@pytest.mark.parametrize(
    ("layout", "zero", "model", "scheme"), [*CASES, *(swept(*case) for case in SWEPT)], ids=describe
)
def test_training_equals_peft_s(tmp_path, layout, zero, model, scheme):
    settings, tokens = _settings(tmp_path, model, scheme), 101 if model in MODELS else TOKENS
    result, packed = SHARED.run(world_of(layout), _verified, settings, layout, zero, tokens)[0]
    assert result.passed, str(result)
    assert packed >= 4


def _engine(fields, quantize, layout, zero, **others):
    context = shared_context(layout)
    lora = {"target_modules": ["c_fc"] if fields == GPT2 else ["q_proj"]}
    model, weights = ds_tp.open_model(ModelConfig(overrides=fields, lora=lora, quantize=quantize))
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    return ds_tp.initialize(model, context, deepspeed_config(zero, optimizer=SGD, **others), weights=weights)


def _memory_of_a_step(fields, layout):
    """The bytes saved for backward with and without packing, and the most decoded matrices that are alive at once."""
    saved, alive, most, decode = [], [], 0, BlockFormat.decode

    def watched(*args, **kwargs):
        nonlocal most
        matrix = decode(*args, **kwargs)
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(matrix.untyped_storage()))
        most = max(most, sum(not storage.expired() for storage in alive))
        return matrix

    for engine in [_engine(fields, quantize, layout, 1) for quantize in (None, "nf4")]:
        gc.disable()  # nothing may wait for the collector
        with ActivationMeter() as meter, pytest.MonkeyPatch.context() as patch:
            patch.setattr(BlockFormat, "decode", watched)
            ds_tp.train_step(engine, random_samples(4, 8))
        gc.enable()
        saved.append(meter.peak_bytes)
    return *saved, most


@pytest.mark.parametrize(
    ("fields", "layout"),
    [(ALL_CHOSEN, SP | {"ep": 2}), (GPT2, {}), swept(SHAPE | DELTA_NET, TP)],
    ids=["experts", "gpt2", "delta net"],
)
def test_one_decoded_matrix_is_alive_at_a_time(fields, layout):
    plain, packed, decoded = SHARED.run(world_of(layout), _memory_of_a_step, fields, layout)[0]
    assert (packed, decoded) == (plain, 1)


def _losses_with(precision, partitionings):
    engines = [_engine(SHAPE, "nf4", {"dp": 2}, 3, zero_optimization=each, **precision) for each in partitionings]
    return [[ds_tp.train_step(engine, random_samples(4, 8)).loss.item() for _ in range(3)] for engine in engines]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_zero_3_may_keep_packed_weights_gathered_or_offload_them(precision):
    offloaded = {"stage": 3, "offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    partitionings = [{"stage": 2}, {"stage": 3}, offloaded | {"stage3_param_persistence_threshold": 0}]
    settings = {precision: {"enabled": True} | ({"initial_scale_power": 8} if precision == "fp16" else {})}
    expected, *others = SHARED.run(2, _losses_with, settings, partitionings)[0]
    assert others == [pytest.approx(expected, rel=1e-3)] * 2 and expected[2] < expected[0]


def _weight_bytes():
    fields, bf16 = SHAPE | {"hidden_size": 128, "intermediate_size": 1024}, {"enabled": True}
    engines = [
        _engine(fields, quantize, {"dp": 2}, zero, bf16=bf16) for quantize, zero in ((None, 0), ("nf4", 0), ("nf4", 3))
    ]
    losses = [ds_tp.train_step(engine, random_samples(4, 8)).loss.item() for engine in engines]
    assert losses[1] == losses[2] != losses[0]
    return [Backend(engine).state_bytes().weights for engine in engines]


def test_packed_weights_take_their_bits_and_zero_3_partitions_them():
    plain, packed, partitioned = SHARED.run(2, _weight_bytes)[0]
    assert 4.5 / 16 < packed / plain < 0.32
    assert partitioned == pytest.approx(packed / 2, rel=0.01)
