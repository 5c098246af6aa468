"""Whole runs of models with recurrent mixers: checkpoints, evaluation, 16 bits and `ds-tp verify`."""

import contextlib

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_tp.context_parallel import recurrence
from ds_tp.errors import RunError
from ds_tp.export.model import export
from ds_tp.hf.config import read_hf_config
from ds_tp.models.reference import per_document_loss
from ds_tp.verification.rank import _verify
from ds_tp.verification.shrink import shrink
from tests.support.parity import swept
from tests.support.ranks import run_ranks
from tests.support.tiny import column, make_workspace, read_rows, run_config, train_on_ranks
from tests.support.zoo import zoo_model

SP = {"tp": 2, "tp_mode": "reduce_scatter"}
# With a large epsilon, Adam does not magnify rounding.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}


def _workspace(folder, model_type):
    """Its eight rows are one step's."""
    model = zoo_model(model_type)
    model.save_pretrained(make_workspace(folder, rows=8) / "other")
    changes = {"model.name_or_path": folder / "other", "data.eval_path": folder / "data.jsonl"}
    return model, changes | {"deepspeed.optimizer.params": ADAM}


def _train_untouched(model, rows, steps):
    """The loss and the gradient norm before each step, and the loss after the last."""
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), **ADAM), [], []
    for _ in range(steps):
        losses.append(per_document_loss(model, rows).item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, per_document_loss(model, rows).item()


@pytest.mark.parametrize("model_type", ["granitemoehybrid", *map(swept, ["qwen3_5_text", "kimi_linear", "falcon_h1"])])
def test_a_run_resumes_in_another_layout_and_exports_what_one_process_trains(tmp_path, model_type):
    """The fused projections and the convolution have several spans on each rank, which ZeRO cuts across."""
    model, changes = _workspace(tmp_path, model_type)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for steps, (layout, zero) in enumerate([(SP | {"cp": 2}, 3), ({"tp": 4}, 1)], 1):
        rows = train_on_ranks(run_config(tmp_path, tmp_path / "run", layout, zero, steps, **changes))
    export(tmp_path / "run", tmp_path / "out", None, plugins=[], say=lambda _: None)
    losses, norms, last_loss = _train_untouched(model, read_rows(tmp_path / "data.jsonl"), 2)
    assert [*column(rows, "loss"), rows[-1]["eval/loss"]] == pytest.approx([*losses, last_loss], rel=1e-4)
    assert column(rows, "grad_norm") == pytest.approx(norms, rel=1e-4)
    for name, exported in AutoModelForCausalLM.from_pretrained(tmp_path / "out").named_parameters():
        update = model.get_parameter(name).detach() - start[name]
        # Stored weights are rounded to fp32, which is more than 1e-4 of a small update.
        assert (exported - start[name] - update).norm() <= 1e-4 * update.norm() + 2e-7 * start[name].norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "precision", "layout"),
    [
        ("qwen3_5_text", "bf16", SP | {"cp": 2, "recompute_layer": True}),
        ("falcon_h1", "fp16", SP | {"cp": 2}),
        ("granitemoehybrid", "bf16", {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}),
    ],
    ids=["delta net", "fp16", "hybrid"],
)
def test_a_step_in_16_bits_is_that_of_fp32_but_for_rounding(tmp_path, model_type, precision, layout):
    model, changes = _workspace(tmp_path, model_type)
    changes[f"deepspeed.{precision}"] = {"enabled": True} | ({"loss_scale": 128} if precision == "fp16" else {})
    (row,) = train_on_ranks(run_config(tmp_path, tmp_path / "run", layout, 2, 1, **changes))
    (loss,), (norm,), last_loss = _train_untouched(model, read_rows(tmp_path / "data.jsonl"), 1)
    assert [row["loss"], row["grad_norm"], row["eval/loss"]] == pytest.approx([loss, norm, last_loss], rel=2e-2)


def _report(config, report, is_faulty):
    """The fault loses the state that enters a run of tokens, where it should reach the next run."""
    exchanged = recurrence._exchanged

    def forgetful(*arguments):
        updates, transitions = exchanged(*arguments)
        return updates, transitions.zero_()

    if is_faulty:
        recurrence._exchanged = forgetful
    with contextlib.suppress(RunError):
        _verify(config, 1, None, report)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "granitemoehybrid"])
def test_verify_shrinks_a_large_hybrid_and_sees_a_state_that_is_lost(workspace, tmp_path, model_type):
    mixed = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    AutoConfig.for_model(model_type, vocab_size=101, **mixed).save_pretrained(tmp_path / "large")
    changes = {"model.name_or_path": tmp_path / "large", "data.seq_len": 128, "data.cache_dir": tmp_path}
    config = run_config(workspace, tmp_path, {"cp": 2}, deepspeed={}, **changes).resolved()
    config, notes = shrink(config, read_hf_config(config.model), 10**7)
    assert "shrunk to" in notes[0]
    for is_faulty in (False, True):
        run_ranks(2, _report, config, report := tmp_path / f"{is_faulty}.txt", is_faulty)
        assert report.read_text().splitlines()[-1].startswith("FAILED" if is_faulty else "PASSED"), report.read_text()
