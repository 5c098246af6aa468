"""`generate` on the model that trains, on real ranks and DeepSpeed's engines, against one untouched process."""

import warnings
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.testing import assert_close
from transformers import DynamicCache, GenerationConfig, StoppingCriteria

import ds_tp
from ds_tp.comm.meter import Meter
from ds_tp.kernels import choice
from ds_tp.models.generation import generate, partitions
from ds_tp.models.lora.sources import FreshAdapters
from ds_tp.models.reference import per_document_loss
from ds_tp.models.stage import stage_of
from ds_tp.probe.generation import left_padded
from ds_tp.verification.reference import untouched_model
from tests.support.experts import moe_model
from tests.support.families import DELTA_NET
from tests.support.parity import swept
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import deepspeed_config, describe, random_samples, shared_context, tiny_model, world_of
from tests.support.zoo import RECURRENT, zoo_model

TP, SP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}
RATE = 0.05
SGD = {"type": "SGD", "params": {"lr": RATE}}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
MODELS = {
    "llama": lambda: tiny_model(attention_bias=True, initializer_range=0.3),
    "moe": lambda: moe_model(output_router_logits=False),
    "balanced moe": moe_model,  # transformers' own generate fails on it
    "delta net": lambda: tiny_model(**DELTA_NET),
    "longrope": lambda: tiny_model(rope_parameters=LONGROPE | {"original_max_position_embeddings": 10}),
}


def build(name, lora=False):
    model = MODELS[name]() if name in MODELS else zoo_model(name, **RECURRENT.get(name, {}))
    model.generation_config = GenerationConfig()
    if not lora:
        return model
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def prompts(*lengths):
    return left_padded([(7 * torch.arange(length) + length) % 29 + 1 for length in lengths])


def engine_for(model, context, zero, weights=None, **zero_options):
    config = deepspeed_config(zero, micro=2, accumulation=1, clip=0.0, optimizer=SGD)
    config["zero_optimization"] |= zero_options
    return ds_tp.initialize(model, context, config, weights=weights)


def assert_generates_as(reference, call):
    """The first row ends early, so that ranks finish at different times. One prompt leaves a rank with no rows."""
    inputs = prompts(3, 8, 6) | {"max_new_tokens": 6, "pad_token_id": 0}
    logged = inputs | {"return_dict_in_generate": True, "output_logits": True}
    expected, actual = reference.eval().generate(**logged), call(**logged)
    assert_close(actual.logits, expected.logits, rtol=0, atol=2e-4)
    assert actual.sequences.equal(expected.sequences) and actual.cache is None
    inputs["eos_token_id"] = [int(expected.sequences[0, -5]), int(expected.sequences[1, -4])]
    assert call(**inputs).equal(reference.generate(**inputs))
    one = inputs | prompts(5)
    assert call(**one).equal(reference.generate(**one))


def _generates_between_steps(layout, zero, name, lora=False, is_tight=False, **zero_options):
    context, reference = shared_context(layout), build(name, lora)
    model, twin = (ds_tp.parallelize(build(name, lora), context, **layout) for _ in range(2))
    stage, options = stage_of(model), prompts(4, 2) | {"max_new_tokens": 3, "pad_token_id": 0}
    before_engine = model.generate(**options)
    assert name == "balanced moe" or before_engine.equal(reference.eval().generate(**options))
    engines = [engine_for(each, context, zero, **zero_options) for each in (model, twin)]
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    for step in range(3):
        samples = random_samples(2 * context.data_parallel_size, 12, step, vocab=30)
        local = {key: field.chunk(context.data_parallel_size)[context.dp_rank] for key, field in samples.items()}
        results = []
        for engine in engines:
            with Meter(context.device) as meter:
                loss, norm = map(float, ds_tp.train_step(engine, local))
            traffic = {key: (cost.calls, cost.bytes) for key, cost in meter.costs.items()}
            results.append((loss, norm, traffic, stage_of(engine.module).routing.metrics()))
        assert results[0] == results[1]
        if step == 2:
            break
        if name != "balanced moe":
            optimizer.zero_grad()
            assert results[0][0] == pytest.approx(float(per_document_loss(reference.train(), samples)), rel=1e-4)
            optimizer.step()
        before = [dict(vars(module)) for module in model.modules()]
        no_room = mock.patch.object(partitions, "free_bytes", lambda _: 2**40 * (context.rank > 0))
        with no_room if is_tight else nullcontext():
            if name == "balanced moe":
                model.generate(**options)
            elif step == 0:
                assert_generates_as(reference, lambda **given: generate(stage, context.dp_cp_pg, **given))
            else:  # each dp rank has its own prompts
                options = prompts(*range(2, 4 + context.dp_rank)) | {"max_new_tokens": 2 + 3 * context.dp_rank}
                for is_on in (False, True)[not lora :]:
                    with (
                        nullcontext() if is_on else model.disable_adapter(),
                        nullcontext() if is_on else reference.disable_adapter(),
                        torch.inference_mode(),
                    ):
                        assert model.generate(**options).equal(reference.eval().generate(**options))
        for module, attributes in zip(model.modules(), before, strict=True):
            assert vars(module).keys() == attributes.keys()
            assert all(vars(module)[key] is value for key, value in attributes.items())
    form = stage.generation_form()
    assert form.use_cache and form.takes_padding
    return form.shards_prompt


@pytest.mark.parametrize(
    ("layout", "zero", "name", "options"),
    [
        (SP | {"cp": 2, "recompute_layer": True}, 3, "llama", {"lora": True}),
        (TP | {"dp": 2, "ep": 4}, 1, "moe", {}),
        ({"dp": 2}, 3, "llama", {"is_tight": True}),
        swept({"tp": 3}, 0, "llama", {}),
        swept({"tp": 3, "tp_mode": "reduce_scatter"}, 0, "llama", {"lora": True}),
        swept({"cp": 2}, 2, "llama", {"offload_optimizer": {"device": "cpu"}}),
        swept({"cp": 2}, 3, "llama", {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}),
        swept({"dp": 2}, 3, "llama", {"stage3_prefetch_bucket_size": 5000, "stage3_param_persistence_threshold": 50}),
        swept(SP | {"dp": 2, "ep": 2}, 3, "moe", {"is_tight": True}),
        swept(TP | {"dp": 2}, 3, "moe", {"is_tight": True}),
        swept(TP | {"ep": 2}, 0, "moe", {"lora": True}),
        swept({"cp": 2, "ep": 2}, 3, "moe", {}),
        swept(TP | {"ep": 2}, 0, "balanced moe", {}),
        swept(SP | {"cp": 2}, 1, "delta net", {}),
        *(swept(SP, 0, name, {}) for name in ("granitemoehybrid", "falcon_h1", "lfm2", "gpt2", "olmo2", "gemma2")),
        *(swept(SP | {"ep": 2}, 0, name, {}) for name in ("deepseek_v32", "gpt_oss")),
        swept(TP, 0, "bloom", {}),
        swept(TP, 0, "mamba", {}),
    ],
    ids=describe,
)
def test_it_generates_as_one_process_and_training_goes_on_unchanged(layout, zero, name, options):
    shards_prompt = SHARED.run(world_of(layout), _generates_between_steps, layout, zero, name, **options)
    assert set(shards_prompt) == {"tp_mode" in layout}


def _compiles_nothing():
    choice.configure(compile=True)
    context, options = shared_context({}), prompts(3, 5) | {"max_new_tokens": 3}
    model = ds_tp.parallelize(build("moe"), context)
    assert choice.compiles(context.device)
    graphs = counters["stats"]["unique_graphs"]
    assert model.generate(**options).equal(build("moe").eval().generate(**options))
    assert counters["stats"]["unique_graphs"] == graphs
    model(options["input_ids"])
    assert counters["stats"]["unique_graphs"] > graphs


@pytest.mark.slow
def test_it_compiles_no_kernel_and_training_still_does():
    run_ranks(1, _compiles_nothing)


def _calls_for_each_token(layout, zero, name):
    context, calls = shared_context(layout), []
    model = ds_tp.parallelize(build(name, lora=name == "llama"), context, **layout)
    engine_for(model, context, zero)
    for count in (2, 3):
        with Meter(context.device) as meter:
            model.generate(**prompts(3, 5), max_new_tokens=count)
        calls.append(Counter({key: cost.calls for key, cost in meter.costs.items()}))
        assert not meter.timeline.forward_flops
    return calls[1] - calls[0]


def test_a_new_token_takes_one_collective_for_each_block():
    """The embedding and two blocks in each of two layers sum, and the head gathers. ZeRO-3 and adapters add none."""
    head = {("tp", "all_gather", "rollout"): 1}
    dense = SHARED.run(4, _calls_for_each_token, SP | {"dp": 2}, 3, "llama")[0]
    assert dense == head | {("tp", "all_reduce", "rollout"): 5}
    sparse = SHARED.run(2, _calls_for_each_token, TP | {"ep": 2}, 0, "moe")[0]
    assert sparse == head | {("tp", "all_reduce", "rollout"): 3, ("ep", "all_reduce", "rollout"): 2}


def _draws():
    layout = TP | {"dp": 2}
    context = shared_context(layout)
    model = ds_tp.parallelize(build("llama"), context, **layout)
    options = prompts(*[4] * 4) | {"max_new_tokens": 8, "do_sample": True, "temperature": 3.0, "eos_token_id": 1}

    def draw():
        return generate(stage_of(model), context.dp_cp_pg, **options).tolist()

    torch.manual_seed(5)
    first, second, state = draw(), draw(), torch.get_rng_state()
    torch.manual_seed(5 + context.rank)  # all but the first rank have drifted
    assert [draw(), draw()] == [first, second] and first != second and torch.get_rng_state().equal(state)
    model.generate(**options | {"do_sample": False, "temperature": None})
    assert torch.get_rng_state().equal(state)
    return first, model.generate(**options).tolist(), torch.get_rng_state().tolist()


def test_ranks_draw_alike_for_the_same_rows_and_apart_for_others():
    shared, by_dp_rank, states = zip(*SHARED.run(4, _draws), strict=True)
    assert shared == shared[:1] * 4 and states == states[:1] * 4
    assert by_dp_rank[0] == by_dp_rank[1] and by_dp_rank[2] == by_dp_rank[3]
    assert len({tuple(row) for row in (*shared[0], *by_dp_rank[0], *by_dp_rank[2])}) == 12


class StopsByRow(StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= torch.tensor([10, 9, 12])


def _options():
    context, reference = shared_context({"cp": 2}), build("llama").eval()
    model = ds_tp.parallelize(build("llama").requires_grad_(False), context)
    inputs = prompts(3, 8, 6) | {"pad_token_id": 0, "eos_token_id": 7, "max_new_tokens": 5}
    for options in (
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"prefix_allowed_tokens_fn": lambda row, _: [10 + row, 20 + row]},
        {"stopping_criteria": [StopsByRow()]},
        {"logits_processor": [lambda _, scores: scores + 9 * torch.eye(3, 101)]},
        {"attention_mask": None, "repetition_penalty": 2.0, "use_cache": False},
        {"max_new_tokens": None, "max_length": 11, "prefill_chunk_size": 3},
    ):
        assert model.generate(**inputs | options).equal(reference.generate(**inputs | options)), options
    streamer, config = mock.Mock(), GenerationConfig(max_new_tokens=3)
    sequences = model.generate(prompts(4, 4)["input_ids"], config, streamer=streamer)
    assert torch.column_stack([call.args[0] for call in streamer.put.call_args_list]).equal(sequences)

    for message, options in {
        "inputs_embeds": {"input_ids": None, "inputs_embeds": torch.zeros(3, 8, 32)},
        "pixel_values": {"pixel_values": torch.zeros(1)},
        "past_key_values": {"past_key_values": DynamicCache()},
        "assistant_model": {"assistant_model": reference},
        "assisted generation": {"prompt_lookup_num_tokens": 2},
        "output_hidden_states": {"output_hidden_states": True},
        "max_time": {"max_time": 1.0},
        "cache_implementation='static'": {"cache_implementation": "static"},
        "needs input_ids": {"input_ids": None},
        "attention_mask has the shape": {"attention_mask": torch.ones(3, 2)},
        "outside the model's vocabulary of 101": {"input_ids": torch.full((3, 8), 101)},
        "different prompts": {"input_ids": torch.full((3, 8), context.rank)},
        "different tokens": {"prefix_allowed_tokens_fn": lambda *_: [10 + dist.get_rank()]},
    }.items():
        with pytest.raises(ds_tp.UserError, match=message):
            model.generate(**inputs | options)
    with pytest.raises(ds_tp.UserError, match="does not work with pp"):
        ds_tp.parallelize(build("llama"), shared_context({"pp": 2})).generate(**inputs)


def test_an_option_works_or_is_refused_by_name():
    SHARED.run(2, _options)


def _one_at_a_time(name, layout):
    context, reference, inputs = shared_context(layout), build(name).eval(), prompts(2, 12, 5)
    model = ds_tp.parallelize(build(name), context, **layout)
    sequences = model.generate(**inputs, max_length=16)
    assert sequences[:, :12].equal(inputs["input_ids"])
    for row, length in zip(sequences, (2, 12, 5), strict=True):
        assert row[12 - length :].equal(reference.generate(**prompts(length), max_new_tokens=4)[0])
    with pytest.raises(ds_tp.UserError, match="With num_beams, give generate one prompt"):
        model.generate(**inputs, num_beams=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("longrope", {"cp": 2}), ("llama4_text", SP | {"ep": 2})], ids=describe)
def test_prompts_run_one_at_a_time_where_a_batch_would_change_their_answers(name, layout):
    SHARED.run(2, _one_at_a_time, name, layout)


def _packed(folder):
    layout, settings = TP | {"dp": 2}, ds_tp.ModelConfig(name_or_path=folder, quantize="nf4", lora={"r": 4})
    context, (model, weights) = shared_context(layout), ds_tp.open_model(settings)
    weights = FreshAdapters(weights, 0, random_B=True)
    reference = untouched_model(settings, model.config, weights)
    ds_tp.parallelize(model, context)
    with pytest.raises(ds_tp.UserError, match="no weights yet"):
        model.generate(**prompts(2))
    engine_for(model, context, 3, weights)
    assert torch.uint8 in {parameter.dtype for parameter in model.parameters()}
    assert_generates_as(reference, model.generate)


@pytest.mark.slow
def test_packed_weights_generate_as_their_decoded_values_do(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    SHARED.run(4, _packed, str(tmp_path))
