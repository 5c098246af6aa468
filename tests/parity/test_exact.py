"""Every layout gives one process's loss, gradient norm and gradients, on the real DeepSpeed engines.

`make test` takes the cases through the NCCL branches, under the checker. `make sweep` takes them through gloo's too.
"""

from functools import partial

import pytest
import torch

import ds_tp
from tests.support import parity
from tests.support.families import FAMILIES, WINDOWS
from tests.support.parity import halved, swept
from tests.support.ranks import run_ranks
from tests.support.tiny import context_for, deepspeed_config, describe, random_samples, tiny_model

RS = {"tp_mode": "reduce_scatter"}
MODES = ["all_reduce", "reduce_scatter"]
TIED = {"tie_word_embeddings": True}
PACKED = {"documents": 0.12, "masked": 0.3}
CP_MODES = {
    "ring": {"cp": 2},
    "ulysses": {"cp": 2, "cp_mode": "ulysses"},
    "hybrid": {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2},
}


@pytest.fixture(params=["nccl", swept("gloo")])
def assert_exact(request):
    return partial(parity.assert_exact, backend=request.param)


@pytest.mark.parametrize(
    ("cp_mode", "tp_mode", "zero"),
    [
        *halved(["ring", "ulysses"], MODES, range(4)),
        *(swept("hybrid", mode, zero) for mode in MODES for zero in range(4)),
    ],
)
def test_tp_and_cp_modes_at_every_zero_stage(assert_exact, cp_mode, tp_mode, zero):
    assert_exact({"tp": 2, "tp_mode": tp_mode, **CP_MODES[cp_mode]}, zero=zero, model=TIED, data=PACKED, steps=2)


@pytest.mark.parametrize(("cp_mode", "zero"), halved(CP_MODES, [0, 1]))
def test_cp_modes_in_a_pipeline_with_recomputation(assert_exact, cp_mode, zero):
    layout = {"pp": 2, "recompute_layer": True, **CP_MODES[cp_mode]}
    assert_exact(layout, zero=zero, model=TIED, data=PACKED, steps=2)


@pytest.mark.parametrize(
    ("tp_mode", "zero"), [swept(MODES[0], 0), swept(MODES[0], 1), swept(MODES[1], 0), (MODES[1], 1)]
)
def test_tp_in_a_pipeline(assert_exact, tp_mode, zero):
    assert_exact({"tp": 2, "pp": 2, "dp": 2, "tp_mode": tp_mode}, zero=zero, data=PACKED, steps=2)


@pytest.mark.parametrize(("zero", "steps"), [*((zero, 1) for zero in range(4)), *(swept(zero, 3) for zero in range(4))])
def test_cp_with_dp_has_one_gradient_norm(assert_exact, zero, steps):
    assert_exact({"cp": 2, "dp": 2}, zero=zero, clip=0, steps=steps)


@pytest.mark.parametrize("cp_mode", ["ulysses", "hybrid"])
def test_the_other_cp_modes_with_dp(assert_exact, cp_mode):
    assert_exact({"dp": 2, **CP_MODES[cp_mode]}, zero=2, steps=1)


@pytest.mark.parametrize("steps", [2, swept(10)])
@pytest.mark.parametrize("zero", range(4))
def test_norm_weights_stay_right_over_steps_of_accumulation(assert_exact, zero, steps):
    assert_exact({"tp": 2, **RS}, zero=zero, accumulation=3, steps=steps)


@pytest.mark.parametrize(
    ("tp_mode", "zero"), [*halved(MODES, [0, 3]), *(swept(mode, zero) for mode in MODES for zero in (1, 2))]
)
def test_recomputation(assert_exact, tp_mode, zero):
    layout = {"tp": 2, "cp": 2, "tp_mode": tp_mode, "recompute_layer": True}
    assert_exact(layout, zero=zero, model={"model_type": "qwen3", "num_key_value_heads": 1}, steps=1 + (zero == 3))


@pytest.mark.parametrize(("overlap", "recompute_allgather"), halved([True, False], [False, True]))
def test_tuning_switches_change_no_result(assert_exact, overlap, recompute_allgather):
    switches = {"tp_linear_async_communication": overlap, "tp_recompute_allgather": recompute_allgather}
    assert_exact({"tp": 2, **RS, **switches}, length=600, steps=1, model={"attention_bias": True, "mlp_bias": True})


IN_PIECES = [
    {"tp": 2, "tp_recompute_allgather": False, "zero": 0},
    {"tp": 2, "tp_linear_async_communication": False, "zero": 0},
    {"tp": 3, "recompute_layer": True, "zero": 2},
    {"tp": 2, "pp": 2, "zero": 1},
    {"tp": 2, "cp": 2, "zero": 3},
]


@pytest.mark.parametrize("steps", [1, swept(2)])
@pytest.mark.parametrize(
    ("layout", "backend", "tp_mode"), halved(IN_PIECES, ["nccl", "gloo"], MODES[::-1]), ids=describe
)
def test_matmuls_in_many_pieces_and_the_loss_in_many_chunks(layout, backend, tp_mode, steps):
    layout, model = layout | {"tp_mode": tp_mode}, {"model_type": "gemma3_text", **FAMILIES["gemma3_text"]}
    options = {"model": model, "data": PACKED, "length": 90, "steps": steps, "accumulation": steps}
    parity.assert_exact(layout, zero=layout.pop("zero"), backend=backend, small_pieces=True, **options)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2), swept(4, 2)])
def test_a_tight_clip_with_tied_embeddings(assert_exact, tp, pp):
    assert_exact({"tp": tp, "pp": pp}, model=TIED, clip=0.01, steps=2)


@pytest.mark.parametrize("layout", [{"cp": 2}, {"dp": 2}, {}], ids=["cp", "dp", "micro-batches"])
def test_the_loss_weighs_every_counted_token_alike(assert_exact, layout):
    batch = random_samples(2, 32)
    counted = torch.zeros(2, 32, dtype=torch.bool)
    counted[0, 2] = counted[1, 9:24] = True  # at cp 2, the second rank predicts tokens 9 to 24
    batch["labels"][~counted] = -100
    assert_exact(layout, batches=[batch], micro=1, accumulation=2 // layout.get("dp", 1))


def test_steps_with_two_counted_labels_and_with_none(assert_exact):
    few, none = random_samples(4, 32), random_samples(4, 32, seed=1, masked=1.0)
    few["labels"][:, :-2] = -100
    assert_exact({"cp": 4}, batches=[few, none, few], zero=1)


@pytest.mark.parametrize(
    ("layout", "model", "length"),
    [
        ({"cp": 4}, {}, 30),
        swept({"cp": 2, "tp": 4, **RS}, {}, 20),
        ({"cp": 3, "tp": 2, **RS}, {}, 2),
        ({"tp": 4}, {"num_attention_heads": 8, "attention_bias": True}, 24),
        ({"tp": 2, **RS}, {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}, 23),
        ({"tp": 5, **RS}, {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}, 23),
        ({"tp": 3}, {"num_key_value_heads": 1, "intermediate_size": 7, "pad_token_id": 50}, 24),
        ({"cp": 3, "cp_mode": "ulysses"}, {}, 25),
        swept({"pp": 3}, {}, 24),
        ({"pp": 3}, {"num_hidden_layers": 5, **TIED}, 24),
    ],
    ids=describe,
)
def test_shapes_that_do_not_divide(assert_exact, layout, model, length):
    assert_exact(layout, model=model, length=length, steps=1)


def test_the_ends_of_an_uneven_vocabulary(assert_exact):
    batch = random_samples(4, 12)
    batch["labels"][:, 1:] = torch.tensor([0, 100, -100, 25, 26, 50, 51, 75, 76, 100, 0])
    assert_exact({"tp": 4}, batches=[batch])


def _train_then_evaluate(batches):
    context, reference = context_for({"pp": 2}), tiny_model()
    frozen = deepspeed_config(optimizer={"type": "SGD", "params": {"lr": 0.0}})
    engine = ds_tp.initialize(ds_tp.parallelize(tiny_model(), context), context, frozen)
    losses = [ds_tp.train_step(engine, batch).loss for batch in batches[:-1]]
    losses.append(-ds_tp.token_logprobs(engine, batches[-1])[:, 1:].mean())
    torch.testing.assert_close(losses, [reference(**batch).loss.detach() for batch in batches])


def test_a_pipeline_takes_batches_of_changing_length_and_then_an_evaluation(assert_exact):
    batches = [random_samples(4, length) for length in (32, 48, 16, 20)]
    assert_exact({"pp": 2}, batches=batches[:-1])
    run_ranks(2, _train_then_evaluate, batches)


@pytest.mark.parametrize("documents", [[32], [8, 16, 8], [5, 13, 1, 13], [1, 30, 1]], ids=str)
@pytest.mark.parametrize("layout", [{"cp": 4}, swept({"cp": 2, "pp": 2})], ids=describe)
def test_documents_across_shards_and_on_their_edges(assert_exact, layout, documents):
    assert_exact(layout, length=32, data={"documents": documents}, steps=1)


@pytest.mark.parametrize("layout", [{"cp": 4}, {"cp": 6, "cp_mode": "hybrid", "ulysses_size": 2}], ids=describe)
def test_a_ring_that_skips_hops(assert_exact, layout):
    model = {"model_type": "qwen2", "use_sliding_window": True, **WINDOWS, "sliding_window": 3}
    assert_exact(layout, model=model, length=48, data={"documents": [8, 8, 13, 19]}, accumulation=1, steps=1)


@pytest.mark.parametrize(
    ("family", "layout"),
    halved(FAMILIES, [{"tp": 2, "pp": 2}, {"tp": 2, "cp": 2, **RS}, {"cp": 2, "cp_mode": "ulysses"}]),
    ids=describe,
)
def test_families(assert_exact, family, layout):
    assert_exact(layout, model={"model_type": family, **FAMILIES[family]}, data={"documents": 0.04}, zero=1, steps=2)
