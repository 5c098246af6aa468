"""Image models on real ranks and DeepSpeed's engines, against one untouched process."""

import warnings
from itertools import pairwise

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, LlavaForConditionalGeneration

import ds_tp
from ds_tp.checkpoint.gathering import gather_weights
from ds_tp.cli import main
from ds_tp.engine.backend import Backend
from ds_tp.hf.towers import tower_parameters
from ds_tp.models.images.inputs import Images, part_of
from ds_tp.models.reference import per_document_loss
from ds_tp.probe.trial import randomized
from tests.support.images import IMAGE, NAMED, image_config, image_model, image_samples
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, describe, relative_error, shared_context, tiny_model, world_of

TP, SP, CP = {"tp": 2}, {"tp": 2, "tp_mode": "reduce_scatter"}, {"cp": 2}
ULYSSES, RECOMPUTE = CP | {"cp_mode": "ulysses"}, {"recompute_layer": True}
# With micro-batches of one row: more images than ranks, fewer, and none. At dp 2, one dp rank has none as well.
MIXED = [[[(2, 3), (1, 1)], [(3, 4)]], [[]], [[(4, 2)]], [[], [(2, 2), (3, 2)]]]
ONE, NONE = [[[]], [[]], [[]], [[(2, 3)]]], [[[]]] * 4


def _model(kind, trained="all"):
    model = image_model(kind)
    if trained == "text":
        for parameter in tower_parameters(model).values():
            parameter.requires_grad_(False)
    if trained != "lora":
        return model
    with warnings.catch_warnings(action="ignore"):
        targets = "all-linear" if "qwen" in kind else ["q_proj", "down_proj", "fc1"]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)


def _verdict(kind, layout, zero, trained):
    context = shared_context(layout)
    model = ds_tp.parallelize(_model(kind, trained), context, images=True, **layout)
    config = deepspeed_config(zero, micro=1, accumulation=4 // context.data_parallel_size)
    batches = [image_samples(kind, rows, 48, seed) for seed, rows in enumerate([MIXED, NONE, ONE])]
    return ds_tp.verify(model, _model(kind, trained), context, config, batches, tolerance=1e-4)


@pytest.mark.parametrize(
    ("kind", "layout", "zero", "trained"),
    [
        ("qwen3_vl", SP | RECOMPUTE, 3, "all"),
        ("gemma3", CP, 1, "all"),
        swept("qwen3_vl", SP | CP | RECOMPUTE, 3, "all"),
        swept("gemma3", TP | CP, 2, "all"),
        *(swept(kind, layout, zero, "all") for kind in NAMED for zero, layout in enumerate([TP, CP, ULYSSES])),
        *(swept(kind, SP | {"dp": 2}, zero, "all") for zero, kind in enumerate(NAMED)),
        *(swept(kind, SP | CP | RECOMPUTE, 3 - zero, "lora") for zero, kind in enumerate(NAMED)),
        swept("qwen3_vl", {"dp": 2}, 2, "all"),
        swept("gemma3", {"dp": 2} | CP, 3, "text"),
        swept("qwen3_vl", SP, 0, "text"),
        swept("qwen3_vl_moe", SP | {"dp": 2, "ep": 4}, 2, "all"),
        swept("llava", SP | CP, 3, "all"),
    ],
    ids=describe,
)
def test_gradients_equal_one_process(kind, layout, zero, trained):
    verdict = SHARED.run(world_of(layout), _verdict, kind, layout, zero, trained)[0]
    assert verdict.passed, str(verdict)


ADAM = {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.3, "eps": 1e-3}}


def _engine(kind, layout, zero, images=True, **settings):
    context = shared_context(layout)
    model = ds_tp.parallelize(image_model(kind), context, images=images, **layout)
    config = deepspeed_config(zero, 1, 4 // context.data_parallel_size, clip=1e9, optimizer=ADAM, **settings)
    return context, ds_tp.initialize(model, context, config)


def _local(samples, context):
    size = len(samples["input_ids"]) // context.data_parallel_size
    return part_of(samples, slice(context.dp_rank * size, (context.dp_rank + 1) * size), Images.of(samples, IMAGE))


def _adam_steps(folder, kind, layout, zero):
    reference, (context, engine) = image_model(kind), _engine(kind, layout, zero)
    before = {name: each.detach().clone() for name, each in reference.named_parameters()}
    optimizer = torch.optim.AdamW(reference.parameters(), **ADAM["params"])
    for step, rows in enumerate([NONE, ONE, NONE, MIXED]):
        samples = image_samples(kind, rows, 48, step)
        ds_tp.train_step(engine, _local(samples, context))
        optimizer.zero_grad()
        per_document_loss(reference, samples)
        optimizer.step()
        if step in (0, 2):  # before the tower has any state, and when it has counted fewer steps
            ds_tp.save_checkpoint(engine, folder / str(step))
            _, engine = _engine(kind, layout, (zero + 1) % 4)
            ds_tp.load_checkpoint(engine, folder / str(step))
    for name, weight in gather_weights(Backend(engine), before).items():
        update = reference.get_parameter(name).detach() - before[name]
        assert relative_error(weight - before[name], update) < 1e-3 if update.any() else weight.equal(before[name]), (
            name
        )


@pytest.mark.parametrize(
    ("kind", "layout", "zero"),
    [
        ("gemma3", CP, 1),
        swept("gemma3", {"dp": 2}, 1),
        swept("llava", TP, 3),
        swept("qwen3_vl", CP, 2),
        swept("mistral3", SP, 0),
    ],
    ids=describe,
)
def test_a_step_with_no_image_leaves_the_tower_alone_also_across_a_resume(tmp_path, kind, layout, zero):
    SHARED.run(world_of(layout), _adam_steps, tmp_path, kind, layout, zero)


def _in_16_bits(folder, layout, zero, settings):
    context, (model, weights) = shared_context(layout), ds_tp.open_model(str(folder / "source"))
    config = deepspeed_config(zero, 1, 4, optimizer=ADAM, bf16={"enabled": True})
    config["zero_optimization"] |= settings
    engine = ds_tp.initialize(
        ds_tp.parallelize(model, context, images=True, **layout), context, config, weights=weights
    )
    reference = image_model("qwen3_vl")
    towers = [tower_parameters(reference)]
    for step, rows in enumerate([MIXED, NONE, ONE]):
        result = ds_tp.train_step(engine, samples := image_samples("qwen3_vl", rows, 48))
        towers.append(gather_weights(Backend(engine), towers[0]))
        if step == 0:
            loss = per_document_loss(reference, samples)
            norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
            assert [*map(float, result)] == pytest.approx([float(loss), float(norm)], rel=3e-2)
    ds_tp.save_checkpoint(engine, folder / "checkpoint")
    moved = [{not after[name].equal(before[name]) for name in after} for before, after in pairwise(towers)]
    return moved, towers[-1]["model.visual.pos_embed.weight"].tolist() if towers[-1] else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "zero", "settings"),
    [(SP, 0, {}), (CP, 1, {}), (CP, 2, {"offload_optimizer": {"device": "cpu"}}), (CP | RECOMPUTE, 3, {})],
    ids=str,
)
def test_an_opened_model_trains_in_16_bits_and_exports(tmp_path, layout, zero, settings):
    image_model("qwen3_vl").save_pretrained(tmp_path / "source")
    moved, trained = SHARED.run(2, _in_16_bits, tmp_path, layout, zero, settings)[0]
    assert moved == [{True}, {False}, {True}]
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "export")]) == 0
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    assert exported.model.visual.pos_embed.weight.tolist() == trained


def _classifier_scores():
    def classifier():
        torch.manual_seed(0)
        return randomized(AutoModelForSequenceClassification.from_config(image_config("gemma3", num_labels=1)))

    model = ds_tp.parallelize(classifier(), shared_context(SP), images=True, **SP)
    inputs = image_samples("gemma3", [[[(3, 3)]], [[]]], 16)
    del inputs["labels"], inputs["position_ids"]
    assert_close(model(**inputs).logits, classifier()(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_classifier_takes_images():
    SHARED.run(2, _classifier_scores)


def _failing_the_probe():
    context, samples = shared_context(CP), image_samples("llava", NONE, 12)
    with pytest.raises(ds_tp.UserError, match="LlavaNextForConditionalGeneration cannot take images"):
        ds_tp.parallelize(model := image_model("llava_next"), context, images=True)
    batches = [{name: samples[name] for name in ("input_ids", "labels")}]
    config = deepspeed_config(1, 2, 2)
    assert ds_tp.verify(ds_tp.parallelize(model, context), image_model("llava_next"), context, config, batches).passed
    with pytest.raises(ds_tp.UserError, match="in a tiny copy, the loss is"):
        ds_tp.parallelize(Dimmed(image_config("llava")), context, images=True)


class Dimmed(LlavaForConditionalGeneration):
    """Its `forward` does more to an image than the tower does."""

    def forward(self, input_ids, pixel_values=None, **options):
        return super().forward(input_ids, pixel_values=None if pixel_values is None else pixel_values / 2, **options)


@pytest.mark.slow
def test_a_model_that_fails_the_probe_is_refused_by_name_and_still_trains_on_text():
    SHARED.run(2, _failing_the_probe)


def _calls(kind, layout, zero):
    reference, (_, engine) = image_model(kind).eval(), _engine(kind, layout, zero)
    inputs = image_samples(kind, [[[(2, 3), (2, 2)]], [[]], [[(3, 2)]]], 27)
    del inputs["position_ids"]
    labels = inputs.pop("labels")
    with torch.no_grad():
        assert_close(engine(**inputs).logits, reference(**inputs).logits, rtol=1e-4, atol=1e-4)
        assert_close(engine(**inputs, labels=labels).loss, reference(**inputs, labels=labels).loss)
        if "qwen" in kind:  # as a packing collator gives them
            axes = torch.randint(20, (3, *labels.shape), generator=torch.Generator().manual_seed(0))
            text = torch.arange(27) % (21 if kind == "qwen3_vl" else 27)  # transformers' recurrence ignores documents
            given = inputs | {"position_ids": torch.cat([text.expand(1, 3, -1), axes])}
            assert_close(engine(**given).logits, reference(**given, use_cache=False).logits, rtol=1e-4, atol=1e-4)
    inputs["attention_mask"] = (torch.arange(27) >= torch.tensor([[0], [5], [1]])).long()
    options = {"max_new_tokens": 4, "do_sample": False}
    assert engine.module.generate(**inputs, **options).equal(reference.generate(**inputs, **options))


@pytest.mark.parametrize(
    ("kind", "layout", "zero"),
    [("qwen3_vl", SP, 0), *(swept(kind, SP | CP, 3 - zero) for zero, kind in enumerate(NAMED))],
    ids=describe,
)
def test_forward_and_generate_take_a_processors_batch(kind, layout, zero):
    SHARED.run(world_of(layout), _calls, kind, layout, zero)


def _refusals():
    (context, engine), samples = _engine("gemma3", CP, 1), image_samples("gemma3", ONE, 12)
    truncated = {name: each if name == "pixel_values" else each[:, :8] for name, each in samples.items()}
    for message, inputs in {
        "7 image tokens in input_ids do not match the batch's 1 images": truncated,
        "no video. Remove pixel_values_videos": samples | {"pixel_values_videos": torch.zeros(4, 1)},
        "no sound. Remove input_features": samples | {"input_features": torch.zeros(4, 1)},
        "token_type_ids must be 1 at": samples | {"token_type_ids": 1 - samples["token_type_ids"]},
        "as pixel_values, not as pixel_values and image_sizes": samples | {"image_sizes": torch.tensor([[12, 12]])},
    }.items():
        with pytest.raises(ds_tp.UserError, match=message):
            engine(**inputs)
    _, engine = _engine("gemma3", CP, 1, images=False)
    assert not any(parameter.requires_grad for parameter in tower_parameters(engine.module).values())
    with pytest.raises(ds_tp.UserError, match="Pass images=True"):
        ds_tp.train_step(engine, samples)
    with pytest.raises(ds_tp.UserError, match="Images do not work with pp"):
        ds_tp.parallelize(image_model("gemma3"), shared_context({"pp": 2}), images=True)
    with pytest.raises(ds_tp.UserError, match="has no vision tower"):
        ds_tp.parallelize(tiny_model(), context, images=True)


def test_what_cannot_be_done_is_refused():
    SHARED.run(2, _refusals)
