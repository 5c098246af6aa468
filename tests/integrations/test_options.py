"""The Trainer's options that read logits or reach inside the model, against the stock trainers in one process."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ds_tp
from ds_tp.kernels import choice
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    PARALLEL,
    RANKS,
    STOCK,
    TP_CP,
    TP_DP,
    Script,
    assert_exact,
    build,
    save_model,
    zero,
)
from tests.support.parity import swept
from tests.support.tiny import describe, tiny_model

SHORT = {"max_steps": 2}


def _accuracy(prediction):
    scores, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    chosen = scores.argmax(-1) if scores.ndim == 3 else scores
    return {"odd": (chosen % 2)[labels != -100].mean(), "rows": len(labels)}


def _choices(logits, _labels):
    return logits.argmax(-1)


def _focal_loss(outputs, labels, num_items_in_batch=None):
    losses = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses * (1 - (-losses).exp())).sum() / (num_items_in_batch or len(labels))


def _with_metrics(_model):
    return {"compute_metrics": _accuracy}


def _with_everything(_model):
    return {"compute_metrics": _accuracy, "preprocess_logits_for_metrics": _choices, "compute_loss_func": _focal_loss}


def _from_a_function(_model):
    return {"model": None, "model_init": lambda: tiny_model(tie_word_embeddings=True, attention_bias=True)}


class _ZLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        z = outputs.logits.logsumexp(-1)[inputs["attention_mask"] == 1]
        loss = outputs[0] + 0.1 * z.square().mean()
        return (loss, outputs) if return_outputs else loss


class _OnHiddenStates:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True, num_items_in_batch=num_items_in_batch)
        assert len(outputs.hidden_states) == 3
        pooled = (states[inputs["attention_mask"] == 1].mean(0) for states in outputs.hidden_states)
        loss = outputs.loss + sum(number * each.sin().sum() / 20 for number, each in enumerate(pooled, 1))
        return (loss, outputs) if return_outputs else loss


def _described(value):
    return (
        describe({key: getattr(each, "__name__", each) for key, each in value.items()})
        if isinstance(value, dict)
        else None
    )


NOISY_AND_SMOOTH = {"neftune_noise_alpha": 20.0, "label_smoothing_factor": 0.2}
LORA = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "layout"),
    [
        ("Trainer", NOISY_AND_SMOOTH | zero(3), {"extras": _with_metrics}, TP_CP),
        swept("Trainer", NOISY_AND_SMOOTH, {}, TP_DP),
        swept("SFTTrainer", NOISY_AND_SMOOTH, {"lora": LORA, "extras": _with_metrics}, CP_DP),
        ("Trainer", {}, {"extras": _with_everything}, TP_DP),
        swept("SFTTrainer", zero(2), {"extras": _with_everything}, TP_CP),
        ("Trainer", zero(3), {"methods": _ZLoss}, TP_DP),
        swept("Trainer", {"activation_checkpointing": True}, {"methods": _ZLoss, "extras": _with_metrics}, TP_CP),
        ("Trainer", {"activation_checkpointing": True}, {"methods": _OnHiddenStates}, TP_CP),
        swept("Trainer", zero(3), {"methods": _OnHiddenStates}, TP_DP),
        swept("Trainer", {}, {"extras": _from_a_function}, TP_DP),
    ],
    ids=_described,
)
def test_an_option_gives_the_result_of_one_process(llama, tmp_path, kind, arguments, options, layout):
    assert_exact(Script(llama, kind, SHORT | arguments, **options), tmp_path, layout)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"model_type": "gemma2", "final_logit_softcapping": 2.0}, {"model_type": "gpt2"}])
def test_noise_and_smoothing_are_exact_on_other_embeddings_and_heads(tmp_path, fields):
    fields |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    script = Script(save_model(tmp_path / "model", **fields), arguments=SHORT | NOISY_AND_SMOOTH)
    assert_exact(script, tmp_path, TP_CP)


def _predictions(script, output, layout):
    trainer = build(script, output, layout)
    return trainer.predict(trainer.eval_dataset)


def test_predict_gives_the_logits_of_all_real_tokens(llama, tmp_path):
    script = Script(llama, extras=_with_metrics)
    (expected,) = STOCK.run(1, _predictions, script, tmp_path, None)
    for actual in PARALLEL.run(RANKS, _predictions, script, tmp_path, TP_DP):
        is_real = expected.label_ids != -100
        np.testing.assert_array_equal(actual.label_ids, expected.label_ids)
        np.testing.assert_allclose(actual.predictions[is_real], expected.predictions[is_real], atol=1e-5)
        assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


class _ReadsTooLate:
    outputs = None

    def compute_loss(self, model, inputs, **_):
        earlier, self.outputs = self.outputs, model(**inputs)
        return self.outputs.loss if earlier is None else earlier.logits.sum()


def _stale_logits(script, output):
    with pytest.raises(ds_tp.UserError, match="the head has changed since"):
        build(script, output, TP_DP).train()


def test_logits_are_not_built_from_newer_weights(llama, tmp_path):
    script = Script(llama, arguments={"gradient_accumulation_steps": 1}, methods=_ReadsTooLate)
    PARALLEL.run(RANKS, _stale_logits, script, tmp_path)


def _taken_over(script, output):
    trainer = build(script, output, TP_DP)
    choice.configure()  # compiling would take a minute
    trainer.train()
    assert trainer.args.activation_offloading  # for the next trainer that gets these arguments
    return trainer.parallelism.activation_offload, trainer.model_wrapped.zero_reduce_bucket_size()


def _compiles(script, output):
    build(script, output, TP_DP)
    try:
        return choice._compile
    finally:
        choice.configure()


def test_settings_for_other_machinery_reach_ours(llama, tmp_path):
    arguments = {"activation_offloading": True, "ddp_bucket_cap_mb": 1, "ddp_static_graph": True, "max_steps": 1}
    script = Script(llama, "SFTTrainer", arguments | {"use_liger_kernel": True})
    assert PARALLEL.run(RANKS, _taken_over, script, tmp_path) == [(True, 2**18)] * RANKS
    for name in ("torch_compile", "use_liger_kernel"):
        assert all(PARALLEL.run(RANKS, _compiles, Script(llama, arguments={name: True}), tmp_path))


class _TerminatedOnOneRank:
    def training_step(self, *args, **kwargs):
        if dist.get_rank() == 2 and self.state.global_step == 1 and not hasattr(self, "was_signalled"):
            manager = self.callback_handler.callbacks[-1]._original.jit_manager
            self.was_signalled, manager.kill_wait = True, 0
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                torch.zeros(1)
        return super().training_step(*args, **kwargs)


def _steps_until_stopped(script, output):
    trainer = build(script, output, TP_DP)
    trainer.train()
    return trainer.state.global_step


def test_after_sigterm_on_one_rank_all_save_and_stop_together(llama, tmp_path):
    script = Script(llama, arguments={"enable_jit_checkpoint": True}, methods=_TerminatedOnOneRank)
    assert PARALLEL.run(RANKS, _steps_until_stopped, script, tmp_path) == [2] * RANKS
    assert (tmp_path / "checkpoint-2/ds_tp/manifest.json").is_file()


def _forms_of_the_output(script, output):
    trainer = build(script, output, TP_DP)
    trainer.evaluate()
    ids = torch.arange(5, 21).view(4, 4)
    with torch.no_grad():
        lazy = trainer.model(ids, labels=ids)
        loss, logits = trainer.model(ids, labels=ids, return_dict=False)
    assert "logits" in lazy and logits.dtype == torch.float32
    torch.testing.assert_close((lazy[0], lazy[1], lazy["logits"]), (loss, logits, logits))
    return trainer.model.generate(ids, labels=ids, max_new_tokens=1).shape  # as Seq2SeqTrainer calls it


def test_a_16_bit_model_gives_fp32_logits_in_every_form_of_its_output(llama, tmp_path):
    script = Script(llama, arguments={"bf16": True, "use_cpu": True})
    assert PARALLEL.run(RANKS, _forms_of_the_output, script, tmp_path) == [(4, 5)] * RANKS


def _next_draw(script, output, layout, checkpoint=None):
    trainer = build(script, output, layout)
    if checkpoint:
        if dist.get_rank() == 0:
            (checkpoint / "rng_state_3.pth").unlink()  # as if the job had had fewer ranks
        dist.barrier()
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return torch.rand(()).item()


@pytest.mark.slow
def test_a_job_that_has_grown_goes_on_with_its_generators(llama, tmp_path):
    script = Script(llama, arguments=SHORT | EVERY_STEP | {"neftune_noise_alpha": 5.0})
    unbroken = PARALLEL.run(RANKS, _next_draw, script, tmp_path, TP_DP)
    assert PARALLEL.run(RANKS, _next_draw, script, tmp_path, TP_DP, tmp_path / "checkpoint-1") == unbroken
