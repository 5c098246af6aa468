"""Models that are parallelised in place: the planner follows the probe, and says what it could not trace."""

from pathlib import Path

import pytest
from transformers import Phi3ForCausalLM

from ds_tp import Config, TensorParallelLinearMode, UserError
from ds_tp.planner.cluster import PRESETS
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.search import plan
from ds_tp.planner.table import summary
from tests.support.plans import QWEN3_30B_A3B, config_for
from tests.support.tiny import SHAPE

H100, ALL_REDUCE = PRESETS["h100"], TensorParallelLinearMode.ALL_REDUCE


def job_for(model_type, **fields):
    return Workload.of(config_for(SHAPE | {"model_type": model_type} | fields, 32, 4))


def test_a_token_pays_for_its_own_experts_and_tp_ranks_divide_the_tokens():
    job = job_for("mixtral", num_local_experts=4, num_experts_per_tok=1)
    (one,), (two,) = (job.model.trace(tp, ALL_REDUCE).layers for tp in (1, 2))
    expert, attention, router = 3 * 32 * 44, 2 * 32 * (32 + 16), 4 * 32
    assert sum(two.experts) == sum(one.experts) == 4 * expert
    assert one.flops(1) == 2 * two.flops(1) == 6 * (expert + attention + router)


def test_replicated_experts_are_whole_on_each_rank_and_are_called_an_estimate(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("ds_tp.models.blocks.experts.find_experts", lambda _: None)
    job = job_for("mixtral", num_local_experts=4, num_experts_per_tok=1)
    (one,), (two,) = (job.model.trace(tp, ALL_REDUCE).layers for tp in (1, 2))
    expert, attention, router = 3 * 32 * 44, 2 * 32 * (32 + 16), 4 * 32
    assert sum(two.tensors) == sum(one.tensors) - attention // 2 > 4 * expert
    assert two.flops(1) == pytest.approx(6 * (expert + attention / 2 + router), rel=0.05)
    text = summary(job, H100, 2, plan(job, H100, 2), 1)
    assert "MixtralSparseMoeBlock replicated" in text
    assert "MixtralExperts cannot be traced" in text
    with pytest.raises(UserError, match="ep is 2, but the model has no experts that can be sharded"):
        plan(job, H100, 2, {"ep": 2})


def test_the_search_shares_out_a_large_mixture_and_the_shipped_layout_fits():
    shipped = Config.from_file(Path(__file__).parents[2] / "configs/qwen3-30b-a3b-16gpu.yaml")
    config = shipped.updated({"model": {"overrides": QWEN3_30B_A3B | shipped.model.overrides}})
    estimates = plan(job := Workload.of(config), H100, 16)
    assert 30e9 < job.shape.parameters < 31e9
    assert Layout.of(config) in [estimate.layout for estimate in estimates]
    assert estimates[0].layout.ep > 1
    for estimate in estimates[:: len(estimates) // 10]:
        assert Layout.of(estimate.layout.applied_to(config)) == estimate.layout


def test_only_an_unknown_recurrence_is_repeated_on_every_cp_rank():
    for layer in job_for("lfm2", layer_types=["conv", "full_attention"]).model.trace(1, ALL_REDUCE).layers:
        assert layer.flops(2) == layer.flops(1) > 0
    mamba = {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 101}
    (layer,) = Workload.of(config_for(mamba, 32, 4)).model.trace(1, ALL_REDUCE).layers
    assert layer.flops(2) == 2 * layer.flops(1) > 0


def test_a_model_that_fails_on_meta_tensors_is_estimated_and_the_table_says_so(monkeypatch):
    job = job_for("phi3")
    (traced,) = job.model.trace(2, ALL_REDUCE).layers
    job = job_for("phi3")
    monkeypatch.setattr(Phi3ForCausalLM, "forward", lambda self, input_ids, **_: input_ids.nonzero())
    (estimated,) = job.model.trace(2, ALL_REDUCE).layers
    assert (estimated.tensors, estimated.flops(1)) == (traced.tensors, traced.flops(1))
    assert "does not run on meta tensors" in summary(job, H100, 2, plan(job, H100, 2), 1)


def test_what_the_probe_refuses_is_not_offered(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("ds_tp.probe.trial.Trial.pipeline_problem", lambda *_: "its layers share keys")
    job = job_for("phi3")
    assert {estimate.layout.pp for estimate in plan(job, H100, 2)} == {1}
    with pytest.raises(UserError, match="cannot be cut into pipeline stages"):
        plan(job, H100, 2, {"pp": 2})


def test_a_length_that_training_would_refuse_is_refused():
    gpt2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 12}
    with pytest.raises(UserError, match="only 12 positions"):
        Workload.of(config_for(gpt2, 32, 4))
