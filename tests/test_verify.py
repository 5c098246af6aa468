"""The verifier catches faults, and shrinks a model fairly."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ds_tp
from ds_tp.models.description import read_description, shape_of
from ds_tp.proof.shrink import shrink
from ds_tp.tensor import boundaries, norm
from ds_tp.tensor.overlap import TensorAxis
from tests.parity import _verdict, verdict_of
from tests.test_exact import FAMILIES
from tests.tiny import run_config

RS = {"tp_mode": "reduce_scatter"}


def _without_the_norm_weight_sum(*arguments):
    norm.sum_gradients = lambda weights, pg: weights
    return _verdict(*arguments)


def _with_a_boundary_the_wrong_way_round(*arguments):
    ds_tp.tensor.embedding.leave_parallel = lambda partial, pg, *_: boundaries._cross(
        partial, pg, boundaries.all_reduced, boundaries.all_reduced
    )
    return _verdict(*arguments)


def _with_two_boundaries_swapped(*arguments):
    class Swapped(TensorAxis):
        def gather(self, stream):
            return lambda: boundaries.all_reduced(stream, self.pg)

        def reduce(self, partial):
            return lambda: partial

    ds_tp.tensor.head.TensorAxis = Swapped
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
    config = run_config(workspace, tmp_path, {"tp": 2, "pp": 3}, **{"data.seq_len": 16384}).resolved()
    shrunk, notes = shrink(config, large, 10**8)
    small = read_description(shrunk.model)
    before, after = shape_of(large), shape_of(small)
    assert (after.heads, after.kv_heads) == (before.heads, before.kv_heads)
    assert {window is None for window in after.windows} == {window is None for window in before.windows}
    assert all(2 * window <= shrunk.data.seq_len < 16384 for window in filter(None, after.windows))
    assert shrunk.parallelism == config.parallelism
    assert "shrunk to" in notes[0]
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(small).num_parameters() == after.parameters < 10**8
