"""The verifier catches faults, and shrinks a model fairly."""

import contextlib
import json
import threading
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ds_tp
from ds_tp.hf.config import read_hf_config
from ds_tp.models import partial_grads
from ds_tp.models.blocks import attention
from ds_tp.models.measure import shape_of
from ds_tp.probe.shrink import with_low_caps, with_short_thresholds
from ds_tp.tensor_parallel import embedding, head, mappings
from ds_tp.tensor_parallel.chunked_loss import ChunkedLoss
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.verification.rank import _verify
from ds_tp.verification.shrink import _shrunk, shrink
from tests.support.families import FAMILIES
from tests.support.parity import _verdict, verdict_of
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import (
    SHAPE,
    deepspeed_config,
    random_samples,
    relative_error,
    run_config,
    shared_context,
    tiny_model,
)

RS = {"tp_mode": "reduce_scatter"}


def _without_the_norm_weight_sum(*arguments):
    partial_grads.sum_gradients = lambda weights, *_: weights
    return _verdict(*arguments)


def _with_a_boundary_the_wrong_way_round(*arguments):
    embedding.leave_parallel = lambda partial, pg, *_: mappings._map(
        partial, pg, mappings.all_reduced, mappings.all_reduced
    )
    return _verdict(*arguments)


def _with_two_boundaries_swapped(*arguments):
    class Swapped(TensorParallel):
        def gather(self, stream):
            return lambda: mappings.all_reduced(stream, self.pg)

        def reduce(self, partial):
            return lambda: partial

    head.ChunkedLoss = lambda tp, *rest, **named: ChunkedLoss(Swapped(**vars(tp)), *rest, **named)
    return _verdict(*arguments)


@pytest.mark.parametrize(
    ("fault", "layout", "culprit"),
    [
        (_without_the_norm_weight_sum, RS, "model.layers.0.input_layernorm.weight"),
        (_with_a_boundary_the_wrong_way_round, {}, "model.embed_tokens.weight"),
        (_with_two_boundaries_swapped, {}, "model.embed_tokens.weight"),
    ],
    ids=["norm sum", "backward", "swapped"],
)
def test_verify_catches_a_planted_fault(fault, layout, culprit):
    verdict = verdict_of({"tp": 2, **layout}, function=fault, steps=2)
    assert not verdict
    assert str(verdict).endswith(f"The first parameter that differs is {culprit}.")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_large_model_shrinks_but_keeps_its_heads_and_its_kinds_of_layer(workspace, tmp_path, family):
    large = AutoConfig.for_model(family, num_hidden_layers=12)
    large.save_pretrained(tmp_path / "large")
    changes = {"data.seq_len": 16384, "model.name_or_path": tmp_path / "large"}
    config = run_config(workspace, tmp_path, {"tp": 2, "pp": 3}, **changes).resolved()
    shrunk, notes = shrink(config, large, 10**8)
    small = read_hf_config(shrunk.model)
    before, after = shape_of(large), shape_of(small)
    assert (after.heads, after.kv_heads) == (before.heads, before.kv_heads)
    assert {window is None for window in after.windows} == {window is None for window in before.windows}
    assert all(2 * window <= shrunk.data.seq_len < 16384 for window in filter(None, after.windows))
    assert shrunk.parallelism == config.parallelism
    assert "shrunk to" in notes[0]
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(small).num_parameters() == after.parameters < 10**8


@pytest.mark.parametrize(
    ("selection", "is_kept"),
    [
        ({"freeze": ["embed_tokens", "layers.0"]}, True),
        ({"freeze": ["layers.5"]}, False),
        ({"freeze": ["layers.[0-3]"]}, False),
        ({"lora": {"r": 2}}, True),
        ({"lora": {"target_modules": r".*\.5\..*q_proj"}}, False),
    ],
    ids=str,
)
def test_a_shrunk_model_trains_in_its_layers_whichever_the_run_picks(workspace, tmp_path, selection, is_kept):
    model = {"overrides": SHAPE | {"num_hidden_layers": 6}} | selection
    config = run_config(workspace, tmp_path, model=model).resolved()
    shrunk, notes = shrink(config, read_hf_config(config.model), 100)
    small, _ = ds_tp.open_model(shrunk.model)
    assert any(each.requires_grad for name, each in small.named_parameters() if ".layers.1." in name)
    assert (shrunk.model.has_lora, "every layer trains" not in " ".join(notes)) == ("lora" in selection, is_kept)
    with pytest.raises(ds_tp.UserError, match="matches no parameter"):
        shrink(config.updated({"model.freeze": ["layers.6"]}), read_hf_config(config.model), 100)


def _ignoring_the_window(*tensors, window, **options):
    is_probe = threading.current_thread() is not threading.main_thread()
    return ds_tp.context_parallel_attention(*tensors, window=window if is_probe else None, **options)


def _report_on(is_faulty, config, most_parameters, most_logits, report):
    if is_faulty:
        attention.context_parallel_attention = _ignoring_the_window
    with mock.patch("ds_tp.verification.shrink._MOST_LOGITS", most_logits):
        config, notes = shrink(config, read_hf_config(config.model), most_parameters)
    with contextlib.suppress(ds_tp.errors.RunError):
        _verify(config, 1, None, report)
    return "\n".join([*notes, report.read_text()])


@pytest.mark.parametrize(
    ("vocab", "most_parameters", "most_logits", "outcome"),
    [
        pytest.param(262_144, 5e8, 2**27, "FAILED", id="a large vocabulary", marks=pytest.mark.slow),
        pytest.param(101, 5e8, 101 * 512, "FAILED", id="cut to the window's length"),
        pytest.param(101, 5e8, 2**27, "FAILED", id="short documents"),
        pytest.param(101, 100, 101 * 64, "FAILED", id="few layers"),
        pytest.param(101, 100, 101 * 64, "PASSED", id="no fault"),
    ],
)
def test_attention_that_ignores_the_window_fails(workspace, tmp_path, vocab, most_parameters, most_logits, outcome):
    fields = SHAPE | {"model_type": "ministral", "vocab_size": vocab, "sliding_window": 512, "num_hidden_layers": 4}
    fields["layer_types"] = ["full_attention"] * 2 + ["sliding_attention"] * 2
    changes = {"model": {"overrides": fields}, "data.seq_len": 1024, "deepspeed": {}, "data.cache_dir": tmp_path}
    config = run_config(workspace, tmp_path, **changes).resolved()
    limits = most_parameters, most_logits
    (report,) = run_ranks(1, _report_on, outcome == "FAILED", config, *limits, tmp_path / "report.txt")
    assert report.splitlines()[-1].startswith(outcome), report


def _rope(kind, theta=5e5, **others):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **others}}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 4.0, "original_max_position_embeddings": 8192, "attention_factor": 1.0}
LONG = {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("model_type", "real", "field", "off"),
    [
        ("gemma2", {}, "final_logit_softcapping", None),
        ("gemma2", {}, "attn_logit_softcapping", None),
        ("gemma2", {}, "sliding_window", 10**6),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}, "sliding_window", 10**6),
        ("smollm3", {}, "no_rope_layers", [1] * 36),
        ("olmo", {"clip_qkv": 8.0}, "clip_qkv", None),
        ("llama", {}, "rms_norm_eps", 0.0),
        ("llama", _rope("llama3", **LLAMA3), "factor", 1.0),
        ("llama", _rope("llama3", **LLAMA3), "high_freq_factor", 1.01),
        ("llama", _rope("yarn", 1e6, **YARN), "factor", 1.0),
        ("llama", _rope("dynamic", factor=4.0), "factor", 1.0),
        ("phi3", _rope("longrope", **LONG), "long_factor", [1.0] * 6),
    ],
)
def test_each_mechanism_of_a_real_config_still_changes_a_small_model(model_type, real, field, off):
    large = AutoConfig.for_model(model_type, vocab_size=101, pad_token_id=None, **real)
    fields = with_low_caps(with_short_thresholds(_shrunk(large, chunks=1, ep=1), seq_len=32768, document=48))
    without = json.loads(json.dumps(fields))
    (without if field in without else without["rope_parameters"])[field] = off

    def logits(fields):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), attn_implementation="eager")
        return model(torch.arange(48)[None]).logits.detach()

    assert relative_error(logits(without), logits(fields)) > 2e-3


def test_thresholds_stay_apart_and_one_that_the_run_never_reaches_stays():
    fields = {"sliding_windows": [4, 512, 1024], "attention_chunk_size": 8192, "max_window_layers": 28}
    assert with_short_thresholds(fields, 4096, 60) == fields | {"sliding_windows": [4, 20, 30]}


def _ill_conditioned(fault, tolerance):
    """Large weights make a shallow model amplify its rounding as a deep one does."""
    context, fields = shared_context({"tp": 2}), {"initializer_range": 0.8, "num_hidden_layers": 5}
    model = ds_tp.parallelize(tiny_model(**fields), context)
    model.model.norm.weight.register_hook(lambda grad: grad * (1 + fault))
    batches = [random_samples(1, 48, seed) for seed in range(3)]
    config = deepspeed_config(micro=1, accumulation=1)
    return ds_tp.verify(model, tiny_model(**fields), context, config, batches, tolerance=tolerance)


def test_the_default_tolerance_follows_the_reference_s_own_rounding_but_a_given_one_does_not():
    right, strict, faulty = (SHARED.run(2, _ill_conditioned, *case)[0] for case in [(0, None), (0, 1e-4), (0.02, None)])
    assert right.passed and right.worst > 1e-4 and right.tolerance == 4 * right.rounding, str(right)
    assert "rounding alone moves the reference" in str(right)
    assert (strict.passed, strict.tolerance, strict.worst) == (False, 1e-4, right.worst)
    assert (faulty.passed, faulty.first_difference) == (False, "model.norm.weight")


def _with_a_weight_frozen_by_mistake():
    context, model = shared_context({"tp": 2}), tiny_model()
    model.model.layers[1].input_layernorm.requires_grad_(False)
    config, batches = deepspeed_config(micro=1, accumulation=1), [random_samples(1, 8)]
    return ds_tp.verify(ds_tp.parallelize(model, context), tiny_model(), context, config, batches, tolerance=0.05)


def test_a_weight_that_only_the_reference_trains_fails_though_the_norm_hardly_shows_it():
    result = SHARED.run(2, _with_a_weight_frozen_by_mistake)[0]
    assert (result.passed, result.first_difference) == (False, "model.layers.1.input_layernorm.weight")


def test_a_large_mixture_shrinks_to_experts_and_layers_that_its_layout_can_hold(workspace, tmp_path):
    large = AutoConfig.for_model("qwen3_moe", num_experts=96)
    large.save_pretrained(tmp_path / "large")
    layout = {"cp": 12, "ep": 12, "pp": 2, "pp_engine": "dualpipev"}
    changes = {"model.name_or_path": tmp_path / "large", "deepspeed.train_batch_size": 64}
    shrunk, _ = shrink(run_config(workspace, tmp_path, layout, **changes).resolved(), large, 10**8)
    shape = shape_of(read_hf_config(shrunk.model))
    assert (shape.experts, shape.layers, shrunk.accumulation_steps) == (24, 4, 5)


def test_llama_4_loses_most_of_its_layers_but_keeps_both_kinds():
    small = _shrunk(AutoConfig.for_model("llama4_text"), chunks=1, ep=1)
    assert small["num_hidden_layers"] <= 5 and set(small["layer_types"]) == {"chunked_attention", "full_attention"}


def test_a_shrunk_model_may_have_derived_fields_and_those_of_other_readers(workspace, tmp_path):
    large = AutoConfig.for_model("deepseek_v3", num_hidden_layers=4, num_attention_heads=2, num_key_value_heads=2)
    large.update({"d_model": large.hidden_size})
    large.save_pretrained(tmp_path / "large")
    config = run_config(workspace, tmp_path, **{"model.name_or_path": tmp_path / "large"}).resolved()
    small = read_hf_config(shrink(config, read_hf_config(config.model), 10**8)[0].model)
    assert small.qk_head_dim == small.qk_nope_head_dim + small.qk_rope_head_dim < large.qk_head_dim
