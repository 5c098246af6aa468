"""Models that are parallelised in place, on real ranks, against one untouched process."""

import json
import random

import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ds_tp
from tests.census import TABLE, WITH_EXPERTS, verify_model
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import describe, random_samples, shared_context, world_of
from tests.support.zoo import model_of, zoo_config

SPLIT = ["phi3", "gemma2", "granite", "cohere", "olmo2", "olmo3", "glm4", "starcoder2", "gpt_neox", "gpt2"]
BY_DOCUMENT = ["mamba"]
MULTIMODAL = ["gemma3", "mistral3"]
SP = {"tp": 2, "tp_mode": "reduce_scatter"}
EVERY_MODE = [
    SP | {"cp": 2},
    {"tp": 2, "cp": 2, "cp_mode": "ulysses"},
    SP | {"pp": 2, "recompute_layer": True},
    {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2},
]
# The layout that each type meets in `make test`. The others are left to the sweep.
QUICK = {"phi3": 1, "gemma2": 0, "gpt2": 2, "mamba": 0, "gemma3": 2}
CASES = [
    (pytest.param if QUICK.get(name) == number else swept)(name, layout)
    for name in SPLIT + BY_DOCUMENT + MULTIMODAL
    for number, layout in enumerate(EVERY_MODE)
]


def assert_exact(model_type, layout, settings=None, **options):
    """Returns the largest share of the parameters that a rank holds, and how the model runs."""
    ranks = SHARED.run(world_of(layout), verify_model, zoo_config(model_type, **settings or {}), layout, **options)
    assert ranks[0][0].passed, str(ranks[0][0])
    return max(share for _, share, _ in ranks), ranks[0][2]


@pytest.mark.parametrize(("model_type", "layout"), CASES, ids=describe)
def test_a_named_type_is_exact(model_type, layout):
    share, how = assert_exact(model_type, layout, steps=2)
    if model_type in SPLIT:
        assert how == "split" and (share <= 0.6 or "tp" not in layout)


LONG_ROPE = {
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 48,
        "long_factor": [4.0] * 48,
    },
}
OPTIONS = [
    pytest.param("phi3", SP | {"cp": 2}, LONG_ROPE, id="long rotary, by document"),
    pytest.param("olmo2", {"tp": 4}, {"num_attention_heads": 8, "num_key_value_heads": 2}, id="norm over copied heads"),
    swept("cohere", SP | {"cp": 2}, {"use_qk_norm": True}),
    swept("granite", SP, {"logits_scaling": 8.0, "residual_multiplier": 0.2, "embedding_multiplier": 12.0}),
    swept("gpt2", {"tp": 3, "tp_mode": "reduce_scatter"}, {"n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    swept("gemma3_text", SP | {"cp": 2}, {"attention_dropout": 0.1, "rope_parameters": None}),
    swept("phi", SP, {}),  # a head with a bias
    swept("deepseek_v3", SP | {"cp": 2}, {"num_attention_heads": 4, "num_key_value_heads": 4}),
    swept("gpt_oss", SP | {"cp": 2}, {}),
]


@pytest.mark.parametrize(("model_type", "layout", "settings"), OPTIONS, ids=describe)
def test_an_option_is_honoured_with_attention_split(model_type, layout, settings):
    _, how = assert_exact(model_type, layout, settings)
    assert how != "a document at a time"


@pytest.mark.parametrize(
    ("model_type", "zero"),
    [
        ("mamba", 3),
        swept("lfm2", 3),
        swept("gpt2", 3),
        swept("mixtral", 3),
        swept("gemma3", 3),
        swept("qwen3_next", 3),
        ("bloom", 2),
    ],
)
def test_with_zero(model_type, zero):
    """The dp ranks have different numbers of documents, and so call a recurrent block unequally often."""
    assert_exact(model_type, SP | {"dp": 2}, zero=zero, steps=2)


def _with_transformers_habits(hf_config):
    context, model, reference = shared_context({"tp": 2}), model_of(hf_config, attention=None), model_of(hf_config)
    model.gradient_checkpointing_enable()
    ds_tp.parallelize(model, context, tp_mode="reduce_scatter")
    ids = random_samples(2, 9)["input_ids"]
    options = {"input_ids": ids, "use_cache": False, "return_dict": True}
    assert_close(model(**options, logits_to_keep=2).logits, reference(**options, logits_to_keep=2).logits)
    for each in (model, reference):
        each(**options, labels=ids, num_items_in_batch=5).loss.backward()
    assert_close(model.model.norm.weight.grad, reference.model.norm.weight.grad)
    with pytest.raises(ds_tp.UserError, match="cannot honour output_attentions"):
        model(ids, output_attentions=True)


def test_forward_keeps_transformers_contract():
    SHARED.run(2, _with_transformers_habits, zoo_config("granite"))


def admitted(axes):
    return [name for name, row in json.loads(TABLE.read_text())["types"].items() if row.get(axes) == "exact"]


@pytest.mark.parametrize(("axes", "seed"), [("tp x cp", 0), ("pp", 1), swept("ep", 2)])
def test_a_sample_of_the_census(axes, seed):
    assert_exact(random.Random(seed).choice(admitted(axes)), WITH_EXPERTS[axes])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_any_admitted_type_in_any_layout(seed):
    rng = random.Random(seed)
    layout = rng.choice([*EVERY_MODE, {"tp": 2, "dp": 2}, {"cp": 2, "pp": 2}])
    assert_exact(rng.choice(admitted("pp" if "pp" in layout else "tp x cp")), layout, zero=rng.randrange(2), steps=2)


def _logits_after_changing_modes(folder):
    ids, context = random_samples(2, 8, vocab=20)["input_ids"], shared_context({"cp": 2})
    reference, model = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    ds_tp.parallelize(model, context).train().eval()
    assert_close(model(input_ids=ids).logits, reference(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


def test_a_loaded_model_stays_parallel_when_its_mode_changes(tmp_path):
    """`from_pretrained` turns on hub kernels, which put a mixer's own `forward` back at every change of mode."""
    model_of(zoo_config("qwen3_5_text")).save_pretrained(tmp_path)
    SHARED.run(2, _logits_after_changing_modes, tmp_path)
