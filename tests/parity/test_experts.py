"""Mixtures of experts on real ranks and DeepSpeed's engines, against one untouched process."""

import copy
import itertools
import json
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ds_tp
from ds_tp.cli import main
from ds_tp.engine.backend import Backend
from ds_tp.hf.moe import find_experts
from ds_tp.models.reference import per_document_loss
from ds_tp.models.stage import stage_of
from tests.support.experts import (
    BALANCED,
    FP32_SUMS,
    MOE,
    NAMED,
    assert_exact,
    bf16_step,
    moe_model,
)
from tests.support.nccl import as_on_gpus
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import (
    SHAPE,
    deepspeed_config,
    describe,
    make_workspace,
    random_samples,
    run_config,
    shared_context,
    tiny_model,
    train_on_ranks,
    world_of,
)
from tests.support.zoo import TOKENS, model_of, zoo_config

SP = {"tp": 2, "tp_mode": "reduce_scatter"}
DENSE_FIRST = {"mlp_only_layers": [0]}
DENSE_LAST = {"num_hidden_layers": 3, "mlp_only_layers": [1, 2]}


ULYSSES, HYBRID = {"cp": 2, "cp_mode": "ulysses"}, {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}
V = {"pp": 2, "pp_engine": "dualpipev"}


@pytest.mark.parametrize(
    ("layout", "zero"),
    [
        ({"dp": 2, "ep": 2}, 0),
        ({"tp": 2, "ep": 2}, 1),
        ({"tp": 2}, 2),
        (SP, 3),
        ({"cp": 2, "ep": 2, "recompute_layer": True}, 3),
        (ULYSSES | {"ep": 2, "moe_layer_recompute": True}, 2),
        (SP | {"dp": 2, "ep": 4}, 2),
        ({"tp": 2, "dp": 2, "ep": 2, "moe_layer_recompute": True}, 3),
        (HYBRID | {"ep": 2}, 1),
        (SP | {"cp": 2, "ep": 2}, 0),
        (SP | {"pp": 2, "ep": 2, "recompute_layer": True}, 1),
    ],
    ids=describe,
)
def test_ep_with_each_mode_and_zero_stage(layout, zero):
    assert_exact(layout, zero)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp_mode", "cp", "pp", "zero"),
    [
        case
        for case in itertools.product(
            ("all_reduce", "reduce_scatter"), ({"dp": 2}, {"cp": 2}, ULYSSES, HYBRID), ({}, {"pp": 2}, V), range(4)
        )
        if not (case[2] and (case[3] > 1 or case[1] == HYBRID))
    ],
    ids=describe,
)
def test_ep_in_every_combination(tp_mode, cp, pp, zero):
    ep = random.Random(repr((tp_mode, cp, pp, zero))).choice([2, 4])
    assert_exact({"tp": 2, "tp_mode": tp_mode, "ep": ep} | cp | pp, zero, {"num_hidden_layers": 3})


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", [{"pp": 2}, V], ids=describe)
def test_all_five_axes_at_once(pipeline):
    assert_exact(SP | {"cp": 2, "dp": 2, "ep": 4} | pipeline, 1, {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    ("layout", "zero"), [(SP | {"ep": 2, "recompute_layer": True}, 0), swept({"dp": 4, "ep": 2}, 3)], ids=describe
)
def test_dispatch_keeps_nccl_s_rules(layout, zero):
    assert_exact(layout, zero, backend="nccl")


@pytest.mark.parametrize("zero", [swept(0), swept(1), 2, 3])
def test_a_rank_that_gets_no_tokens(zero):
    assert_exact({"dp": 2, "ep": 2}, zero, change="starved")


@pytest.mark.parametrize(
    ("fields", "zero"), [(DENSE_FIRST, 1), swept(DENSE_FIRST, 0), swept(DENSE_LAST, 1)], ids=describe
)
def test_a_stage_with_no_experts(fields, zero):
    assert_exact({"pp": 2, "dp": 2, "ep": 2}, zero, fields)


@pytest.mark.parametrize(
    ("change", "layout", "zero"),
    [
        ("frozen experts", {"dp": 2, "ep": 2}, 1),
        ("experts alone", {"dp": 2, "ep": 2}, 3),
        swept("frozen experts", {"dp": 2, "ep": 2}, 3),
        swept("experts alone", {"dp": 2, "pp": 2, "ep": 2}, 1),
    ],
    ids=describe,
)
def test_with_frozen_weights(change, layout, zero):
    assert_exact(layout, zero, DENSE_FIRST, change)


@pytest.mark.parametrize(
    ("layout", "settings", "fields"),
    [
        ({"dp": 2, "ep": 2}, {"zero": 0}, {}),
        ({"dp": 2, "pp": 2, "ep": 2}, FP32_SUMS, DENSE_FIRST),
        swept({"tp": 2, "dp": 2, "ep": 2}, {"zero": 0}, {}),
        swept({"tp": 2, "dp": 2, "ep": 4}, FP32_SUMS, {}),
        swept({"tp": 2, "dp": 2, "ep": 2}, {"zero": 2}, {}),
        swept({"tp": 2, "dp": 2, "ep": 2}, {"zero": 3}, {}),
        swept({"tp": 2, "ep": 2} | V, {"zero": 0}, DENSE_LAST),
    ],
    ids=describe,
)
def test_in_bf16_the_norm_counts_the_experts(layout, settings, fields):
    SHARED.run(world_of(layout), bf16_step, layout, settings, fields)


NAMED += ["gpt_oss", "qwen3_5_moe"]
NAMED_LAYOUTS = [{"tp": 2, "ep": 2}, SP | {"cp": 2, "ep": 4}, {"dp": 2, "pp": 2, "ep": 2}]


def _named(hf_config, layout):
    context, reference = shared_context(layout), model_of(hf_config)
    for buffer in (each for name, each in reference.named_buffers() if "bias" in name):
        buffer.normal_(std=0.1)
    # As initialised, a delta rule forgets within one token, and its decay's gradient is mostly rounding.
    for decay in (each for name, each in reference.named_parameters() if name.endswith("A_log")):
        decay.detach().sub_(4)
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ds_tp.ParallelismConfig(**layout))
    stage = stage_of(model)
    for block in (block for index in stage.layers for block in stage.spec.blocks[index]):
        assert not block.is_replicated or "Delta" in block.class_name or not block.has_matrices
        assert not block.has_experts or len(block.experts.down_proj) * layout["ep"] == block.experts.num_experts
    rows = 4 * context.data_parallel_size
    batches = [random_samples(rows, 32, seed, TOKENS, documents=0.04, masked=0.2) for seed in range(2)]
    return ds_tp.verify(model, reference, context, deepspeed_config(1), batches, tolerance=1e-4)


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        (pytest.param if name in ("deepseek_v3", "gpt_oss") and not number else swept)(name, layout)
        for name in NAMED
        for number, layout in enumerate(NAMED_LAYOUTS)
    ],
    ids=describe,
)
def test_a_named_family_is_exact_with_its_experts_shared_out_and_its_attention_split(model_type, layout):
    hf_config = copy.deepcopy(zoo_config(model_type))
    if hasattr(text := hf_config.get_text_config(), "router_aux_loss_coef"):
        text.update(BALANCED)
    result = SHARED.run(world_of(layout), _named, hf_config, layout)[0]
    assert result.passed, str(result)


def _as_transformers_on_one_sequence():
    context, reference = shared_context({"tp": 2}), moe_model()
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ep=2)
    ids = random_samples(1, 11)["input_ids"]
    mask = (torch.arange(11) < 8).long()[None]
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    assert_close(model(**inputs).loss, reference(**inputs).loss)


def test_for_one_sequence_the_loss_is_transformers_own_with_its_balancing_term():
    SHARED.run(2, _as_transformers_on_one_sequence)


def _logged(layout, micro):
    context, reference, samples = shared_context(layout), moe_model(), random_samples(4, 13)
    samples["input_ids"][1, 9:], samples["labels"][1, 9:] = 0, -100  # padding
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ds_tp.ParallelismConfig(**layout))
    own = {name: rows.chunk(context.data_parallel_size)[context.dp_rank] for name, rows in samples.items()}
    engine = ds_tp.initialize(model, context, deepspeed_config(0, micro, len(own["labels"]) // micro))
    loss = ds_tp.train_step(engine, own).loss
    outputs = [reference(row[None, :length]) for row, length in zip(samples["input_ids"], (13, 9, 13, 13), strict=True)]
    layers = map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True))
    loads = [logits.topk(2).indices.flatten().bincount(minlength=8).float() for logits in layers]
    expected = {
        "moe/aux_loss": sum(output.aux_loss.item() for output in outputs) / 4,
        "moe/max_load": max(float(load.max() / load.mean()) for load in loads),
    }
    assert Backend(engine).step_metrics() == pytest.approx(expected, rel=1e-5)
    assert_close(loss, per_document_loss(reference, samples))


@pytest.mark.parametrize(
    ("layout", "micro"),
    [({"tp": 2, "ep": 2, "recompute_layer": True}, 4), ({"cp": 2, "pp": 2}, 1), ({"dp": 2, "ep": 2}, 2)],
    ids=describe,
)
def test_the_logged_figures_are_those_of_the_real_tokens_in_any_layout(layout, micro):
    SHARED.run(world_of(layout), _logged, layout, micro)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__.partition(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def _calls_of_a_pass(experts, tp_mode):
    context, samples = shared_context({"tp": 2}), random_samples(2, 64)
    model = ds_tp.parallelize(moe_model(num_experts=experts, num_hidden_layers=1), context, ep=2, tp_mode=tp_mode)
    model(**samples)  # the head looks at its first logits
    with ds_tp.Meter(context.device) as meter, _Calls() as calls:
        model(**samples).loss.backward()
    costs = {key[1:]: (cost.calls, cost.bytes) for key, cost in meter.costs.items() if key.axis == "ep"}
    return calls.names, costs


@pytest.mark.parametrize("tp_mode", ["all_reduce", "reduce_scatter"])
def test_more_experts_take_no_more_calls_and_each_token_is_sent_once(tp_mode):
    few, many = (SHARED.run(2, _calls_of_a_pass, experts, tp_mode) for experts in (8, 64))
    assert few[0][0] == many[0][0] and few[0][0]["_grouped_mm"] == 2 * 4 + 2  # each piece's, and the wgrads
    for ranks in (few, many):
        calls = {key: count for key, (count, _) in ranks[0][1].items()}
        assert calls == {("all_gather", "forward"): 1, ("all_to_all", "forward"): 2, ("all_to_all", "backward"): 2}
        copies = sum(costs["all_to_all", "forward"][1] for _, costs in ranks) / (2 * 32 * 4)  # out and back
        assert copies == pytest.approx(2 * 64 * 2 / 2, rel=0.2)  # half of all tokens' two choices are elsewhere


class _Reads(TorchFunctionMode):
    """Of a tensor's values by the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = (
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "bincount",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
        )
        self.count += function.__name__ in names
        return function(*args, **(kwargs or {}))


def _reads_of_a_pass(layers):
    model = ds_tp.parallelize(moe_model(num_hidden_layers=layers), shared_context({"dp": 2}), ep=2)
    with _Reads() as reads:
        model(**random_samples(2, 12)).loss.backward()
    return reads.count


def test_the_host_waits_once_per_layer():
    assert SHARED.run(2, _reads_of_a_pass, 2)[0] - SHARED.run(2, _reads_of_a_pass, 1)[0] == 1


def _matmuls_beside_transfers():
    context = shared_context({"dp": 2})
    with as_on_gpus(watch_reads=False) as checker:
        model, beside = ds_tp.parallelize(moe_model(num_hidden_layers=1), context, ep=2), []

        class Matmuls(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function is torch.ops.aten.mm.default:
                    beside.extend(transfer.name for transfer in checker.under_way)
                return function(*args, **(kwargs or {}))

        with Matmuls():
            loss = model(**random_samples(2, 12)).loss
            in_forward = len(beside)
            loss.backward()
    return set(beside), in_forward, len(beside) - in_forward


def test_the_shared_expert_runs_while_the_tokens_travel():
    assert SHARED.run(2, _matmuls_beside_transfers)[0] == ({"all_to_all_single"}, 2 * 2, 4 * 2)  # beside both pieces


def _jittered(layout):
    fields = {"model_type": "mixtral", "num_local_experts": 4, "router_jitter_noise": 0.1, "intermediate_size": 16}
    model = ds_tp.parallelize(tiny_model(**fields), shared_context(layout), ds_tp.ParallelismConfig(**layout))
    torch.manual_seed(0)
    model(**random_samples(2, 12)).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("switch", ["moe_layer_recompute", "recompute_layer"])
def test_recomputation_repeats_a_router_s_jitter(switch):
    layout = SP | {"ep": 2}
    assert_close(SHARED.run(2, _jittered, layout | {switch: True}), SHARED.run(2, _jittered, layout))


def _with_a_near_tie():
    context, reference = shared_context({"dp": 2}), moe_model(output_router_logits=False)
    gate = reference.model.layers[0].mlp.gate.weight.detach()
    gate[7] = gate[0] * (1 + 2**-22)
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ep=2)
    return ds_tp.verify(model, reference, context, deepspeed_config(), [random_samples(8, 13)], tolerance=1e-4)


def test_verify_leaves_out_what_follows_a_near_tie_and_says_so():
    result = SHARED.run(2, _with_a_near_tie)[0]
    assert result.passed and 0 < result.near_ties < 8 * 12, str(result)
    assert f"{result.near_ties} targets follow a near-tie in routing" in str(result)


def _refusals():
    import deepspeed

    context = shared_context({"dp": 2})
    with pytest.raises(ds_tp.UserError, match=r"no experts to shard\. Use --ep 1"):
        ds_tp.parallelize(tiny_model(), context, ep=2)
    with pytest.raises(ds_tp.UserError, match="should divide tp 1 x cp 1 x dp 2 = 2"):
        ds_tp.parallelize(moe_model(), context, ds_tp.ParallelismConfig(ep=4))
    model = ds_tp.parallelize(moe_model(), context, ep=2)
    with pytest.raises(ds_tp.UserError, match="would give this model's experts the data group of its other weights"):
        deepspeed.initialize(model=model, config=deepspeed_config(), mpu=context.mpu)
    for key in ("contiguous_gradients", "reduce_scatter"):
        with pytest.raises(ds_tp.UserError, match=f"{key}.*would average different experts"):
            ds_tp.initialize(model, context, deepspeed_config(zero_optimization={"stage": 1, key: False}))


def test_what_would_be_wrong_is_refused():
    SHARED.run(2, _refusals)


def _held_after_the_first_broadcast(zero):
    """The context gives ep, and the weights are in memory already."""
    context, reference = ds_tp.ParallelContext(1, 1, 2, expert_parallel_size=2), moe_model()
    engine = ds_tp.initialize(ds_tp.parallelize(copy.deepcopy(reference), context), context, deepspeed_config(zero))
    (fragment,) = (each for each in Backend(engine).fragments() if each.name == "model.layers.0.mlp.experts.down_proj")
    ((box, values),) = fragment.pieces(fragment.master_buffer, fragment.elements)
    assert box.rows == range(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    assert torch.equal(values, box.of(find_experts(reference.model.layers[0].mlp).down_proj))
    ds_tp.train_step(engine, random_samples(4, 12))
    state = Backend(engine).optimizer.state
    masters = {each.master_buffer for each in Backend(engine).fragments() if ".experts." in each.name}
    whole = sum(each.numel() for name, each in reference.named_parameters() if ".experts." in name)
    assert sum(state[master]["exp_avg"].numel() for master in masters) == whole / 2


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_each_rank_keeps_its_own_experts_and_their_state_alone(zero):
    SHARED.run(2, _held_after_the_first_broadcast, zero)


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, "--dp 2 --ep 2", "ep is 2, but the model has no experts to shard. Use --ep 1."),
        ({}, "parallelism.moe_layer_recompute=true", "the model has no experts. Use recompute_layer."),
        (MOE, "--ep 2", "should divide tp 1 x cp 1 x dp 1 = 1, since it adds no ranks; use --ep 1, or --dp 2"),
        (MOE, "--cp 6 --ep 6", "does not divide the model's 8 experts. The nearest layout that works: --ep 2"),
        (MOE, "--tp 2 deepspeed.zero_optimization.contiguous_gradients=false", "would average different experts"),
        ({}, "--pp 2 parallelism.pp_engine=dualpipev", "2 x pp = 4 chunks, but 2 layers and the head fill at most 3"),
        ({}, "--pp 4 parallelism.pp_engine=dualpipev", "needs at least 2 x pp = 8 micro-batches"),
        ({"quantization_config": {"quant_method": "awq"}}, "", "quantised with awq, and ds_tp reads only"),
        (
            {"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 8, "output_router_logits": True},
            "",
            "has no balancing loss. Set model.overrides.output_router_logits=false.",
        ),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(workspace, tmp_path, capsys, fields, arguments, message):
    changes = {"model": {"overrides": SHAPE | fields}, "deepspeed.train_micro_batch_size_per_gpu": 2}
    (tmp_path / "run.json").write_text(json.dumps(run_config(workspace, tmp_path / "run", zero=1, **changes).to_dict()))
    assert main(["train", str(tmp_path / "run.json"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run" / "logs").exists()


def test_a_run_logs_and_reports_its_experts(tmp_path):
    rows = train_on_ranks(run_config(make_workspace(tmp_path, **MOE), tmp_path / "run", {"dp": 2, "ep": 2}, 1))
    assert all(row["moe/aux_loss"] > 1 and row["moe/max_load"] > 1 and row["comm/ep/bytes"] > 0 for row in rows)
    assert rows[0]["comm/ep/all_to_all/backward/calls"] == 2 * 2 * 2  # layers x micro-batches x out and back
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report.html")]) == 0
    assert all(part in (tmp_path / "report.html").read_text() for part in ("ep 2", "Balancing loss", "ep all_to_all"))
