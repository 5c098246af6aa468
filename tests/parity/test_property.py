"""Random models, batches and layouts against one process. A seed names each draw."""

import math
import random

import pytest
from transformers import AutoConfig

import ds_tp
from ds_tp.models.measure import shape_of
from ds_tp.sharding.shape import divisors, layout_errors
from tests.support.parity import verdict_of


def draw_model(draw):
    family = draw.choice(["llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text"])
    kv_heads, layers, vocab = draw.randint(1, 4), draw.randint(1, 4), draw.randint(9, 130)
    heads = kv_heads * draw.randint(1, 3)
    model = {
        "model_type": family,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": draw.choice([4, 6, 8]),
        "hidden_size": heads * draw.randint(max(2, 12 // heads), 12),
        "intermediate_size": draw.randint(8, 50),
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "tie_word_embeddings": draw.random() < 0.5,
        "pad_token_id": draw.choice([None, draw.randrange(vocab)]),
    }
    if family in ("llama", "qwen3", "smollm3", "gemma3_text"):
        model["attention_bias"] = draw.random() < 0.5
    if family in ("llama", "smollm3"):
        model["mlp_bias"] = draw.random() < 0.5
    if family != "llama":
        model["sliding_window"] = draw.randint(2, 20)
    if family not in ("llama", "mistral"):
        model["layer_types"] = draw.choices(["sliding_attention", "full_attention"], k=layers)
    if family in ("qwen2", "qwen3", "smollm3"):
        model["use_sliding_window"] = True
    if family == "smollm3":
        model["no_rope_layers"] = draw.choices([0, 1], k=layers)
    if family == "gemma3_text":
        model |= {"final_logit_softcapping": draw.choice([None, 3.0]), "query_pre_attn_scalar": draw.randint(2, 16)}
    return model


def draw_layout(draw, model):
    shape = shape_of(AutoConfig.for_model(**model))
    while True:
        sizes = {axis: draw.choice([1, 1, 2, 2, 3, 4]) for axis in ("tp", "cp", "pp")} | {
            "dp": draw.choice([1, 1, 2, 3])
        }
        ulysses = draw.choice(divisors(sizes["cp"]))
        if (
            1 < math.prod(sizes.values()) <= 8
            and sizes["tp"] <= shape.heads
            and not any(layout_errors(shape, tp=sizes["tp"], pp=sizes["pp"], ulysses=ulysses))
        ):
            break
    cp_mode = "ring" if ulysses == 1 else "ulysses" if ulysses == sizes["cp"] else "hybrid"
    switches = ("tp_linear_async_communication", "tp_recompute_allgather", "recompute_layer")
    return sizes | {
        "tp_mode": draw.choice(list(ds_tp.TensorParallelLinearMode)).value,
        "cp_mode": cp_mode,
        "ulysses_size": ulysses if cp_mode == "hybrid" else None,
        **{switch: draw.random() < 0.5 for switch in switches},
    }


def check_draw(seed):
    draw = random.Random(seed)
    model = draw_model(draw)
    layout = draw_layout(draw, model)
    options = {
        "zero": draw.randint(0, 1 if layout["pp"] > 1 else 3),
        "micro": draw.randint(1, 3),
        "accumulation": draw.randint(1, 3),
        "clip": draw.choice([0, 0.01, 1.0]),
        "length": draw.randint(3, 50),
        "data": {"documents": draw.choice([0, 0.05, 0.3]), "masked": draw.choice([0, 0.3, 0.8])},
    }
    verdict = verdict_of(layout, model=model, steps=2, **options)
    assert verdict.passed, f"seed {seed}: {layout} {model} {options}\n{verdict}"
    return verdict.worst


@pytest.mark.parametrize("seed", range(4))
def test_a_draw(seed):
    check_draw(seed)


@pytest.mark.slow
def test_two_hundred_draws(subtests, capsys):
    errors = []
    for seed in range(200):
        with subtests.test(seed=seed):
            errors.append(check_draw(seed))
    with capsys.disabled():
        print(f"\n{len(errors)} draws passed; the worst relative error was {max(errors):.1e}")
