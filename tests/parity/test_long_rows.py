"""Offload, tiles, groups of heads and kept attention, on real ranks and DeepSpeed's engines, against one process."""

from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.models.llama import modeling_llama

import ds_tp
from ds_tp.context_parallel import ring
from ds_tp.engine.backend import Backend
from ds_tp.models import activations, offload, tiles
from ds_tp.models.reference import per_document_loss
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.experts import moe_model
from tests.support.nccl import as_on_gpus
from tests.support.parity import small_tiles, swept
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, describe, random_samples, shared_context, tiny_model, world_of
from tests.support.zoo import RECURRENT, zoo_model

OFFLOAD, RECOMPUTE = {"activation_offload": True}, {"recompute_layer": True}
SP, ULYSSES = {"tp": 2, "tp_mode": "reduce_scatter"}, {"cp": 2, "cp_mode": "ulysses"}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
SGD = {"type": "SGD", "params": {"lr": 0.1}}


def _with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    )


MODELS = {
    "llama": lambda: tiny_model(**HEADS, mlp_bias=True),
    "deep": lambda: tiny_model(**HEADS, num_hidden_layers=4),
    "lora": lambda: _with_lora(tiny_model(**HEADS)),
    "experts": lambda: moe_model(**HEADS),
    "experts with lora": lambda: _with_lora(moe_model(), target_parameters=["experts.gate_up_proj"]),
}


def _model(name):
    return MODELS[name]() if name in MODELS else zoo_model(name, **RECURRENT.get(name, {}))


def _verified(name, layout, zero, backend):
    with as_on_gpus() if backend == "nccl" else nullcontext(), small_tiles(6):
        context, micro_batches = shared_context(layout), 4 if layout.get("pp_engine") else 2
        model = ds_tp.parallelize(_model(name), context, ds_tp.ParallelismConfig(**layout))
        rows, reference = micro_batches * context.data_parallel_size, _model(name)
        # From the third step on, attention's outputs are kept.
        batches = [random_samples(rows, 52, seed, documents=0.04, masked=0.2) for seed in range(3)]
        settings = deepspeed_config(zero, micro=1, accumulation=micro_batches)
        with mock.patch.object(tiles._TiledBackward, "apply", wraps=tiles._TiledBackward.apply) as tiled:
            return ds_tp.verify(model, reference, context, settings, batches, tolerance=1e-4), tiled.called


@pytest.mark.parametrize(
    ("name", "layout", "zero", "backend"),
    [
        ("llama", SP | {"cp": 2} | OFFLOAD, 3, "nccl"),
        ("llama", ULYSSES | RECOMPUTE, 2, "gloo"),
        ("experts", SP | {"dp": 2, "ep": 4} | OFFLOAD, 1, "nccl"),
        ("lora", SP | OFFLOAD, 0, "nccl"),
        ("deep", {"pp": 2} | OFFLOAD, 0, "gloo"),
        swept("llama", OFFLOAD, 0, "gloo"),
        swept("llama", {"tp": 2, "dp": 2} | OFFLOAD, 3, "gloo"),
        swept("llama", {"cp": 3} | OFFLOAD, 1, "nccl"),
        swept("llama", {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2} | OFFLOAD, 1, "nccl"),
        swept("deep", {"pp": 2, "cp": 2, "pp_engine": "dualpipev"} | OFFLOAD, 1, "gloo"),
        swept("lora", SP | {"cp": 2} | RECOMPUTE, 3, "nccl"),
        swept("experts", {"tp": 2, "cp": 2, "ep": 2} | RECOMPUTE, 3, "nccl"),
        swept("experts with lora", {"cp": 2, "ep": 2} | OFFLOAD, 2, "nccl"),
        swept("gpt2", SP | {"cp": 2} | OFFLOAD, 3, "gloo"),  # an MLP that runs its own code
        swept("gemma2", SP | OFFLOAD, 1, "gloo"),  # a norm after the MLP
        swept("gpt_oss", {"cp": 2, "ep": 2} | OFFLOAD, 1, "gloo"),  # sinks
        swept("llama4_text", {"cp": 2, "ep": 2} | OFFLOAD, 3, "gloo"),
        swept("qwen3_5_text", SP | {"cp": 2} | OFFLOAD, 1, "gloo"),
        swept("deepseek_v4", {"cp": 2, "ep": 2} | OFFLOAD, 1, "gloo"),
    ],
    ids=describe,
)
def test_it_is_exact(name, layout, zero, backend):
    verdict, was_tiled = SHARED.run(world_of(layout), _verified, name, layout, zero, backend)[0]
    assert verdict.passed, str(verdict)
    assert was_tiled


class _PairMLP(modeling_llama.LlamaMLP):
    def forward(self, hidden_states):
        return super().forward(hidden_states), None


class _PairLayer(modeling_llama.LlamaDecoderLayer):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.mlp = _PairMLP(config)

    def forward(self, hidden_states, **kwargs):
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))[0]


class _PairModel(modeling_llama.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers = torch.nn.ModuleList(_PairLayer(config, index) for index in range(config.num_hidden_layers))


MODELS["pair"] = lambda: _PairModel(tiny_model().config)


def test_an_mlp_that_returns_more_than_hidden_states_is_not_tiled():
    verdict, was_tiled = SHARED.run(1, _verified, "pair", RECOMPUTE, 0, "gloo")[0]
    assert verdict.passed, str(verdict)
    assert not was_tiled


def _engine(layout, model, zero=0):
    context = shared_context(layout)
    model = ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    return ds_tp.initialize(model, context, deepspeed_config(zero, micro=1, accumulation=1, clip=0, optimizer=SGD))


def _steps(layout, headrooms, lengths):
    """For each step: the calls of attention's forward, and the bytes that the device holds for backward."""
    engine, rows = _engine(layout, tiny_model(num_hidden_layers=4)), []
    attend, calls = ring._forward, []

    def counted(*arguments):  # a mock would keep the arguments alive
        calls.append(None)
        return attend(*arguments)

    with mock.patch.object(activations.Checkpoints, "_headroom", lambda _: headrooms[torch.distributed.get_rank()]):
        for length in lengths:
            calls.clear()
            with mock.patch.object(ring, "_forward", counted), ActivationMeter() as meter:
                ds_tp.train_step(engine, random_samples(1, length))
            rows.append((len(calls), meter.peak_bytes))
    return rows


def test_attention_is_kept_as_far_as_every_rank_has_room_and_until_a_longer_row_comes():
    layer = 32 * (32 + 4) * 4  # the output and log-sum-exp of a rank's 32 tokens
    ranks = SHARED.run(2, _steps, {"cp": 2} | RECOMPUTE, [1e9, 2.5 * layer / 0.5], [64, 64, 64, 32, 128])
    for rows in ranks:
        assert [calls for calls, _ in rows] == [8, 8, 6, 6, 8]
        assert rows[2][1] - rows[1][1] == 2 * layer


def test_offload_leaves_no_layer_s_input_on_the_device():
    kept, offloaded = (SHARED.run(1, _steps, each, [0], [64])[0][0][1] for each in (RECOMPUTE, OFFLOAD))
    assert kept - offloaded == 4 * 64 * 32 * 4


def test_a_layer_s_input_is_fetched_a_layer_ahead():
    offloader, hidden_states, events = offload.Offloader(), torch.ones(3, requires_grad=True), []
    for number in range(3):
        with offloader.layer():
            hidden_states = (hidden_states + number).sin()
        hidden_states.grad_fn.register_hook(lambda *_: events.append("backward"))
    with mock.patch.object(offload._HostCopy, "_copy", lambda *_: events.append("fetch")):
        hidden_states.sum().backward()
    assert events == ["fetch", "fetch", "backward", "fetch", "backward", "backward"]


def _without_host_memory():
    node = mock.patch.multiple(activations, available_host_bytes=lambda: 1e9, ranks_on_node=lambda: 10**6)
    with node, pytest.raises(ds_tp.UserError) as refusal:
        ds_tp.train_step(_engine(OFFLOAD, tiny_model()), random_samples(1, 8))
    return str(refusal.value)


def test_offload_is_refused_if_the_host_cannot_hold_it():
    assert "needs 2.0 GB of host memory for this node's ranks, and 1.0 GB" in SHARED.run(1, _without_host_memory)[0]


def _with_unequal_lengths(layout, zero):
    samples = [random_samples(1, length, seed=length) for length in (96, 3)]
    reference = moe_model(output_router_logits=False)
    for each in samples:  # the mean over all targets
        before = [0 if weight.grad is None else weight.grad.clone() for weight in reference.parameters()]
        reference.zero_grad()
        per_document_loss(reference, each)
        for weight, earlier in zip(reference.parameters(), before, strict=True):
            weight.grad = earlier + weight.grad * (each["input_ids"].shape[1] - 1) / 97
    with small_tiles():
        engine = _engine(layout, moe_model(output_router_logits=False), zero)
        norm = ds_tp.train_step(engine, samples[Backend(engine).context.dp_rank]).grad_norm
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    assert float(norm) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(("layout", "zero"), [({"ep": 2}, 3), swept({}, 3)], ids=describe)
def test_dp_ranks_with_a_long_row_and_a_short_one_stay_in_step(layout, zero):
    SHARED.run(2, _with_unequal_lengths, {"dp": 2} | layout | RECOMPUTE, zero)


def _with_dropout():
    model = _with_lora(tiny_model(**HEADS, attention_dropout=0.2), lora_dropout=0.3)
    model = ds_tp.parallelize(model, shared_context(SP), ds_tp.ParallelismConfig(**SP | OFFLOAD)).train()
    weight = next(each for name, each in model.named_parameters() if "down_proj" in name and each.shape == (32, 4))

    def loss():
        torch.manual_seed(0)
        return model(**random_samples(1, 32)).loss

    with small_tiles():
        loss().backward()
        step = 1e-2 * weight.grad / weight.grad.norm()
        losses = [(weight.detach().add_(step, alpha=by), loss().item())[1] for by in (1, -2)]
    assert (losses[0] - losses[1]) / 2e-2 == pytest.approx(weight.grad.norm().item(), rel=0.03)


def test_tiles_repeat_their_dropout_in_backward():
    SHARED.run(2, _with_dropout)


def _norm_gradient_with_uneven_heads():
    layout, fields = {"tp": 2} | RECOMPUTE, {"n_embd": 24, "n_head": 3, "n_layer": 1, "vocab_size": 101}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**fields, bos_token_id=0, eos_token_id=0))  # it has dropout everywhere
    model = ds_tp.parallelize(model, shared_context(layout), ds_tp.ParallelismConfig(**layout)).train()
    with small_tiles():
        model(**random_samples(1, 32)).loss.backward()
    return model.transformer.ln_f.weight.grad


def test_tp_ranks_with_unequal_groups_of_heads_drop_the_same_elements_afterwards():
    assert torch.equal(*SHARED.run(2, _norm_gradient_with_uneven_heads))


def _overflows_until_measured():
    context = shared_context(RECOMPUTE)
    model = ds_tp.parallelize(tiny_model(), context, ds_tp.ParallelismConfig(**RECOMPUTE))
    fp16 = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}
    engine = ds_tp.initialize(model, context, deepspeed_config(1, micro=1, accumulation=1, optimizer=SGD, fp16=fp16))
    overflows = []
    with mock.patch.object(activations.Checkpoints, "_headroom", return_value=0) as measure:
        while not measure.called and len(overflows) < 20:
            ds_tp.train_step(engine, random_samples(1, 8))
            overflows.append(Backend(engine).has_overflowed)
    return overflows


def test_steps_that_overflow_fp16_do_not_count_as_measured():
    overflows = SHARED.run(1, _overflows_until_measured)[0]
    assert overflows[0] and overflows.count(False) == 2
