"""Recurrent mixers and sparse attention, on real ranks and DeepSpeed's engines, against one untouched process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ds_tp
from ds_tp.context_parallel import selected
from ds_tp.hf.config import model_class_of
from ds_tp.models.stage import stage_of
from ds_tp.probe.shrink import probed_config
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.shares import activation_share, weight_share
from tests.support.tiny import deepspeed_config, describe, random_samples, shared_context, world_of
from tests.support.zoo import RECURRENT, TOKENS, model_of, zoo_config

SPARSE = (
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "hy_v4",  # with sinks
    "llama4_text",
    "qwen4_text",
    "qwen4_moe_text",
    "minimax_m3_vl_text",
)
WITHOUT_EXPERTS = ("qwen3_5_text", "falcon_h1", "lfm2", "qwen4_text")

TP, SP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}
ULYSSES, HYBRID = {"cp": 2, "cp_mode": "ulysses"}, {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}
LAYOUTS = [  # each with its ZeRO stage
    (SP | {"cp": 2, "ep": 2}, 3),
    (TP | ULYSSES | {"recompute_layer": True}, 2),
    (HYBRID | {"ep": 2}, 1),
    ({"cp": 3, "recompute_layer": True}, 0),
    ({"tp": 3, "tp_mode": "reduce_scatter"}, 1),
    (TP | {"pp": 2, "ep": 2}, 0),
    ({"cp": 2, "pp": 2}, 1),
    (SP | ULYSSES, 0),
    (TP | {"cp": 2}, 3),
]
QUICK = {"qwen3_5_text": 0, "granitemoehybrid": 1, "deepseek_v32": 0, "llama4_text": 0}  # the rest are in the sweep


def _verified(hf_config, layout, zero):
    context, model = shared_context(layout), model_of(hf_config, attention=None)
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    reference = model_of(hf_config) if dist.get_rank() == 0 else None
    torch.manual_seed(0)  # rank 0 alone has drawn the reference
    documents = [1, 2, 39, 1, 4], [47]
    batches = [random_samples(4, 47, seed, TOKENS, each, masked=0.2) for seed, each in enumerate(documents)]
    with mock.patch.object(selected, "PAIRS_PER_TILE", 7 * 47):
        result = ds_tp.verify(model, reference, context, deepspeed_config(zero), batches, tolerance=1e-4)
    blocks = stage_of(model).spec.all_blocks
    return result, {block.class_name for block in blocks if block.has_matrices and block.is_replicated}


def _cases():
    for model_type in (*RECURRENT, *SPARSE):
        for number, (layout, zero) in enumerate(LAYOUTS):
            own = {key: value for key, value in layout.items() if key != "ep" or model_type not in WITHOUT_EXPERTS}
            yield (pytest.param if QUICK.get(model_type) == number else swept)(model_type, own, zero)


@pytest.mark.parametrize(("model_type", "layout", "zero"), [*_cases()], ids=describe)
def test_it_is_split_and_exact(model_type, layout, zero):
    hf_config = zoo_config(model_type, **RECURRENT.get(model_type, {}))
    if model_type == "hy_v4" and "pp" in layout:  # a selection that several layers share cannot cross stages
        hf_config = copy.deepcopy(hf_config)
        hf_config.indexer_types = ["full"] * hf_config.num_hidden_layers
    if model_type in SPARSE:  # with budgets, blocks and chunks that a few tokens exceed
        hf_config = probed_config(model_class_of(hf_config), hf_config, hf_config.num_hidden_layers)
    result, replicated = SHARED.run(world_of(layout), _verified, hf_config, layout, zero)[0]
    assert result.passed, str(result)
    assert not replicated


@pytest.mark.parametrize("model_type", [name if name == "qwen3_5_text" else swept(name) for name in RECURRENT])
def test_two_ranks_hold_little_more_than_half_each(model_type):
    hf_config = zoo_config(model_type, **RECURRENT[model_type])
    assert weight_share(hf_config) <= 0.6
    assert max(activation_share(hf_config, tp=2), activation_share(hf_config, cp=2)) <= 0.6
