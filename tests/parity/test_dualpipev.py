"""DeepSpeed's DualPipeV engine, with two chunks of the model on each rank."""

import pytest
from torch.testing import assert_close

import ds_tp
from tests.support import experts
from tests.support.parity import assert_exact, swept
from tests.support.ranks import SHARED
from tests.support.tiny import (
    column,
    deepspeed_config,
    describe,
    make_workspace,
    random_samples,
    run_config,
    shared_context,
    stored,
    tiny_model,
    train_on_ranks,
    world_of,
)

V = {"pp": 2, "pp_engine": "dualpipev"}
SP = {"tp": 2, "tp_mode": "reduce_scatter"}
TIED = {"num_hidden_layers": 4, "tie_word_embeddings": True}
PACKED = {"documents": 0.1, "masked": 0.2}


@pytest.mark.parametrize(
    ("layout", "zero", "model", "backend"),
    [
        (V, 0, TIED, "nccl"),
        (V | SP | {"recompute_layer": True}, 1, {"num_hidden_layers": 3}, "gloo"),  # the last chunk is the head alone
        swept(V | {"cp": 2}, 1, TIED, "gloo"),
        swept(V | {"dp": 2}, 0, TIED, "gloo"),
        swept(V | {"tp": 2, "cp": 2, "cp_mode": "ulysses"}, 1, TIED, "nccl"),
        swept(V | {"pp": 4}, 1, TIED | {"num_hidden_layers": 9}, "gloo"),
        swept(V | {"pp": 3}, 0, {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 4}, "nccl"),
    ],
    ids=describe,
)
def test_it_equals_one_process(layout, zero, model, backend):
    batch = {"micro": 1, "accumulation": 2 * layout["pp"] + zero}
    assert_exact(layout, zero=zero, model=model, data=PACKED, backend=backend, steps=2, **batch)


def test_with_experts_and_their_balancing_loss():
    experts.assert_exact(V | {"dp": 2, "ep": 2}, 1, {"num_hidden_layers": 4})


@pytest.mark.parametrize("settings", [{"zero": 0}, swept({"zero": 1}), experts.FP32_SUMS], ids=describe)
def test_in_bf16_no_gradient_is_counted_twice(settings):
    SHARED.run(2, experts.bf16_step, V, settings, TIED)


def _scored_and_metered(layout):
    context = shared_context(layout)
    model = ds_tp.parallelize(tiny_model(**TIED), context, ds_tp.ParallelismConfig(**layout))
    engine = ds_tp.initialize(model, context, deepspeed_config(micro=2, accumulation=4))
    samples = random_samples(3, 9)  # fewer micro-batches than the V takes, and of two shapes
    logits = tiny_model(**TIED)(samples["input_ids"]).logits[:, :-1].log_softmax(-1)
    assert_close(ds_tp.token_logprobs(engine, samples)[:, 1:], logits.gather(2, samples["labels"][:, 1:, None])[..., 0])
    ds_tp.train_step(engine, random_samples(8, 16))
    with ds_tp.Meter(context.device) as meter:
        ds_tp.train_step(engine, random_samples(8, 16))
    return sum(cost.bytes for key, cost in meter.costs.items() if key[:2] == ("pp", "send_recv"))


def test_it_scores_any_number_of_samples_and_its_transfers_are_metered():
    assert SHARED.run(world_of(V), _scored_and_metered, V) == [2 * 8 * 16 * 32 * 4] * 2


def test_a_run_resumes_from_and_to_1f1b(tmp_path):
    folder = make_workspace(tmp_path, **TIED)
    changes = {"deepspeed.train_micro_batch_size_per_gpu": 2, "data.eval_path": folder / "data.jsonl"}
    changes |= {"deepspeed.optimizer": {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.5}}, "train.eval_samples": 3}
    for steps, layout in enumerate(({"pp": 2}, V, {"pp": 2}), 1):
        rows = train_on_ranks(run_config(folder, folder / "run", layout, 1, steps, **changes))
    expected = train_on_ranks(run_config(folder, folder / "alone", {}, 0, 3, **changes, **{"train.eval_every": 1}))
    for key in ("loss", "grad_norm", "eval/loss"):
        assert column(rows, key) == pytest.approx(column(expected, key), rel=1e-4)
    assert_close(stored(folder / "run"), stored(folder / "alone"), rtol=1e-4, atol=1e-6)
