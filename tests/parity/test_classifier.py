"""A sequence classifier on real ranks and DeepSpeed's engines, against one untouched process."""

import warnings

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, LlamaForSequenceClassification

import ds_tp
from ds_tp.checkpoint.gathering import gather_weights
from ds_tp.cli import main
from ds_tp.engine.backend import Backend
from ds_tp.models.lora.peft_model import parameters_of
from ds_tp.models.stage import stage_of
from tests.support.experts import moe_model
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, describe, relative_error, shared_context, tiny_model, world_of
from tests.support.zoo import zoo_model

TP, SP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}
PAD, RATE = 3, 0.1
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
SOURCES = {"llama": lambda: tiny_model(tie_word_embeddings=True), "moe": moe_model}


def classifier(folder, labels, lora=False):
    torch.manual_seed(0)
    options = {"num_labels": labels, **EAGER}
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options).train()
    model.config.get_text_config().pad_token_id = PAD
    if not lora:
        return model
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear", init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, config)


def batch(labels):
    """Rows of unequal lengths. One has the pad token in its middle, and as its last real token."""
    generator = torch.Generator().manual_seed(1)
    mask = (torch.arange(13) < torch.tensor([[13], [2], [9], [6]])).long()
    input_ids = torch.randint(4, 90, mask.shape, generator=generator).masked_fill(mask == 0, PAD)
    input_ids[2, [4, 8]] = PAD
    targets = torch.randn(4, generator=generator) if labels == 1 else torch.randint(labels, (4,), generator=generator)
    return {"input_ids": input_ids, "attention_mask": mask, "labels": targets}


def _engine(folder, layout, zero, labels, lora):
    context = shared_context(layout)
    model = ds_tp.parallelize(classifier(folder, labels, lora), context, **layout)
    optimizer = {"type": "SGD", "params": {"lr": RATE}}
    config = deepspeed_config(zero, 4 // context.data_parallel_size, 1, clip=1e9, optimizer=optimizer)
    return context, ds_tp.initialize(model, context, config)


def _trains(folder, layout, zero, labels, lora):
    context, engine = _engine(folder / "source", layout, zero, labels, lora)
    reference, samples = classifier(folder / "source", labels, lora), batch(labels)
    parameters = parameters_of(reference) if lora else dict(reference.named_parameters())
    before = {name: each.detach().clone() for name, each in parameters.items() if each.requires_grad}
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    local = {name: field.chunk(context.data_parallel_size)[context.dp_rank] for name, field in samples.items()}
    for _ in range(2):
        with torch.no_grad():
            expected = reference(**local)
        output = engine(**local)
        assert_close((output.logits, output.loss), (expected.logits, expected.loss), rtol=1e-4, atol=1e-4)
        engine.backward(output.loss)
        engine.step()
        optimizer.zero_grad()
        reference(**samples).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1e9)
        assert float(Backend(engine).grad_norm) == pytest.approx(float(norm), rel=1e-4)
        optimizer.step()
    for name, weight in gather_weights(Backend(engine), before).items():
        update = parameters[name].detach() - before[name]
        assert relative_error(weight - before[name], update) < 1e-3 or update.norm() < 1e-6, name
    assert "score.weight" in before

    ds_tp.save_checkpoint(engine, folder / "checkpoint")
    _, resumed = _engine(folder / "source", {"cp": world_of(layout)}, 1, labels, lora)
    ds_tp.load_checkpoint(resumed, folder / "checkpoint")
    with torch.no_grad():
        assert_close(resumed(**samples).logits, logits := reference(**samples).logits, rtol=1e-4, atol=1e-4)
    return logits.tolist(), [block.is_replicated for block in stage_of(engine.module).spec.embeddings]


@pytest.mark.parametrize(
    ("layout", "zero", "name", "labels", "lora"),
    [
        (SP | {"cp": 2}, 3, "llama", 1, True),
        (TP | {"dp": 2}, 1, "llama", 3, False),
        swept(SP | {"dp": 2, "recompute_layer": True}, 3, "llama", 1, False),
        swept(SP | {"dp": 2, "ep": 4}, 2, "moe", 2, False),
        swept(TP | {"cp": 2, "cp_mode": "ulysses"}, 0, "qwen3", 1, True),
        swept({"cp": 2, "ep": 2}, 3, "qwen3_moe", 1, False),
        *(swept(SP, 0, name, 2, False) for name in ("qwen2", "gemma2", "gemma3_text", "gpt2", "bloom")),
    ],
    ids=describe,
)
def test_it_trains_resumes_and_exports_as_one_process(tmp_path, capsys, layout, zero, name, labels, lora):
    (SOURCES[name]() if name in SOURCES else zoo_model(name)).save_pretrained(tmp_path / "source")
    logits, are_replicated = SHARED.run(world_of(layout), _trains, tmp_path, layout, zero, labels, lora)[0]
    assert not any(are_replicated)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "export"), *["--merge"] * lora]) == 0
    exported = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export", **EAGER)
    assert_close(exported(**batch(labels)).logits, torch.tensor(logits), rtol=1e-4, atol=1e-4)
    assert main(["generate", str(tmp_path / "checkpoint"), "--prompt=a", "--tokenizer=bytes"]) == 2
    assert "holds a sequence classifier" in capsys.readouterr().err


class Squashed(LlamaForSequenceClassification):
    def forward(self, input_ids, **options):
        output = super().forward(input_ids, **options)
        output.logits = output.logits.sigmoid()
        return output


def _refusals(folder):
    (context, engine), samples = _engine(folder, TP, 0, 1, False), batch(1)
    tokens = {"input_ids": samples["input_ids"]}
    for call in (ds_tp.train_step, ds_tp.token_logprobs):
        with pytest.raises(ds_tp.UserError, match="predicts no tokens"):
            call(engine, tokens)
    with pytest.raises(ds_tp.UserError, match="predicts no tokens"):
        engine.module.generate(**tokens)
    for pad_id, message in ((None, "finds each row's end"), (PAD + 1, "attention_mask hides")):
        engine.module.config.pad_token_id = pad_id
        with pytest.raises(ds_tp.UserError, match=message):
            engine(**samples)
    with pytest.raises(ds_tp.UserError, match="not the scores of a row's last token"):
        ds_tp.parallelize(Squashed.from_pretrained(folder), context)
    with pytest.raises(ds_tp.UserError, match="classifier does not work with pp"):
        ds_tp.parallelize(classifier(folder, 1), shared_context({"pp": 2}))


def test_what_a_classifier_cannot_do_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    SHARED.run(2, _refusals, tmp_path)
