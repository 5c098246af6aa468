"""Images under the mixin, against the stock trainers."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

import ds_tp
from ds_tp.engine.workarounds import without_shared_memory_op
from ds_tp.hf.towers import tower_parameters
from tests.support.image_scripts import image_script, rows_with_images, save_image_model
from tests.support.images import IMAGE, NAMED, image_model
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    PARALLEL,
    RANKS,
    SIGNS,
    TP_CP,
    TP_DP,
    Run,
    Script,
    assert_exact,
    build,
    resumed,
    run,
    zero,
)
from tests.support.parity import swept
from tests.support.ranks import free_port, run_ranks
from tests.support.tiny import describe
from tests.support.trl_scripts import GREEDY

EXAMPLE = Path(__file__).parents[2] / "examples" / "trl_images.py"
SP_DP, ULYSSES_DP = TP_DP | {"tp_mode": "reduce_scatter"}, CP_DP | {"cp_mode": "ulysses"}
EVERYWHERE = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_image_model(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize(
    ("kind", "layout", "stage"),
    [
        (pytest.param if (kind, layout) == ("qwen3_vl", SP_DP) else swept)(kind, layout, (first + second) % 4)
        for first, kind in enumerate(NAMED)
        for second, layout in enumerate([TP_DP, CP_DP, SP_DP, ULYSSES_DP])
    ],
    ids=describe,
)
def test_sft_equals_the_stock_trainer_tower_included(saved, tmp_path, kind, layout, stage):
    updates = assert_exact(image_script(saved(kind), kind, "SFT", zero(stage)), tmp_path, layout).updates()
    assert any(update.any() for name, update in updates.items() if "vis" in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "trainer", "layout", "stage", "options"),
    [
        ("gemma3", "Trainer", TP_DP, 1, {"padding_side": "left"}),
        ("qwen3_vl", "Trainer", CP_DP, 2, {"padding_side": "left", "freezes_tower": True}),
        ("qwen3_vl", "Trainer", CP_DP, 3, {"packs": True}),
        ("qwen3_vl_moe", "SFT", SP_DP | {"ep": 4}, 2, {}),
        ("mistral3", "SFT", TP_CP, 3, {"lora": EVERYWHERE}),
        ("qwen3_vl", "DPO", TP_CP, 3, {}),
        ("gemma3", "DPO", CP_DP, 2, {"lora": EVERYWHERE | {"target_modules": ["q_proj", "fc1"]}}),
        ("qwen3_5", "KTO", TP_DP, 1, {}),
        ("mistral3", "GRPO", SP_DP, 1, {}),
        ("qwen3_vl", "Distillation", SP_DP, 2, {}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_other_scripts_do_too(saved, tmp_path, kind, trainer, layout, stage, options):
    assert_exact(image_script(saved(kind), kind, trainer, zero(stage), **options), tmp_path, layout, ignoring=SIGNS)


@pytest.mark.slow
def test_rloo_does_too(saved, tmp_path):
    """Over whole groups its loss would be 0 but for rounding, and after small updates so would its KL."""
    arguments = zero(3) | {"steps_per_generation": 4, "learning_rate": 0.05}
    assert_exact(image_script(saved("gemma3"), "gemma3", "RLOO", arguments), tmp_path, CP_DP)


@pytest.mark.slow
def test_packed_documents_of_gemma_3_train_as_they_would_alone(saved, tmp_path):
    """Packed, transformers' own result differs from that."""
    packed, padded = (image_script(saved("gemma3"), "gemma3", "Trainer", packs=packs) for packs in (True, False))
    assert_exact(packed, tmp_path, SP_DP, ignoring=["total_flos"], stock=padded)


@pytest.mark.slow
def test_neftune_and_label_smoothing_go_with_images(saved, tmp_path):
    arguments = {"neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1, "activation_checkpointing": True}
    assert_exact(image_script(saved("qwen3_vl"), "qwen3_vl", "Trainer", arguments), tmp_path, SP_DP)


@pytest.mark.slow
def test_the_example_trains_the_tower(saved, tmp_path):
    rows = rows_with_images("SFTTrainer", [1, 0, 2, 1])
    for row in rows:
        images, row["images"] = row["images"], [str(tmp_path / f"{id(image)}.png") for image in row["images"]]
        for image, path in zip(images, row["images"], strict=True):
            image.save(path)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [
        "--model",
        saved("gemma3"),
        "--data",
        tmp_path / "data.jsonl",
        "--output_dir",
        tmp_path / "out",
        "--cp",
        2,
    ]
    options += ["--use_cpu", "--bf16", "false", "--max_steps", 1]
    launcher = ["-m", "deepspeed.launcher.runner", "--num_gpus", 2, "--master_port", free_port()]
    environment = os.environ | {"CI": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run(
        [*map(str, (sys.executable, *launcher, EXAMPLE, *options))], env=environment, check=True, timeout=300
    )
    updates = Run(tmp_path / "out", [], saved("gemma3")).updates()
    assert any(update.any() for name, update in updates.items() if "vision_tower" in name)


@pytest.mark.slow
def test_grpo_generates_from_images(saved, tmp_path):
    # A group's greedy completions are equal, so their advantages cancel. The entropy gives a gradient.
    greedy = GREEDY | {"generation_kwargs": {"do_sample": False, "suppress_tokens": [IMAGE]}, "max_steps": 2}
    script = image_script(saved("qwen3_vl"), "qwen3_vl", "GRPO", greedy | {"entropy_coef": 0.3})
    assert_exact(replace(script, methods=None), tmp_path, SP_DP)


@pytest.mark.slow
def test_a_run_resumes_in_another_layout(saved, tmp_path):
    script = image_script(saved("gemma3"), "gemma3", "SFT", EVERY_STEP)
    first = run(script, tmp_path, TP_CP)
    assert_exact(resumed(script, first, 2), tmp_path, CP_DP, ignoring=["train_loss", "num_tokens"], stock=script)


def _tower_is_frozen_for_text(script, folder):
    trainer = build(script, folder, TP_DP)
    trainer.train()
    assert not any(parameter.requires_grad for parameter in tower_parameters(trainer.model).values())
    ids = trainer.data_collator(trainer.train_dataset[:2])["input_ids"]
    with pytest.raises(ds_tp.UserError, match="Pass images=True"):
        trainer.model(input_ids=ids, pixel_values=ids.float())


def test_a_run_on_text_keeps_the_tower_frozen(saved, tmp_path):
    script = Script(saved("gemma3"), arguments={"max_steps": 1})
    PARALLEL.run(RANKS, _tower_is_frozen_for_text, script, tmp_path)


def _loss_when_loaded_under_zero_3(folder):
    class Parallel(ds_tp.ParallelTrainerMixin, transformers.Trainer):
        pass

    ids = torch.arange(3, 15)
    with without_shared_memory_op():
        args = transformers.TrainingArguments(folder / "run", max_steps=1, save_strategy="no", **zero(3))
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        return (
            Parallel(model, args, train_dataset=[{"input_ids": ids, "labels": ids}], images=True).train().training_loss
        )


@pytest.mark.slow
def test_a_tower_whose_code_is_first_imported_under_zero_3_passes_the_probe(tmp_path):
    (model := image_model("mistral3")).save_pretrained(tmp_path)
    ids = torch.arange(3, 15)[None]
    expected = model(input_ids=ids, labels=ids).loss.item()
    assert run_ranks(1, _loss_when_loaded_under_zero_3, tmp_path) == [pytest.approx(expected, rel=1e-4)]
