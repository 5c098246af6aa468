"""Exports, as transformers 4.57 reads them. `make test-old-reader` makes its environment and sets OLD_PYTHON."""

import os
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_tp
from tests.support import read_export
from tests.support.exports import END, LLAMA3_ROPE, SIZES, TEMPLATE, YES, exported, tune, write_source, write_tokenizer
from tests.support.ranks import run_ranks
from tests.support.tiny import context_for, deepspeed_config

pytestmark = [pytest.mark.slow, pytest.mark.separate]
SMOL = "HuggingFaceTB/SmolLM2-135M"
LINEAR = {"rope_type": "linear", "factor": 2.0}
GEMMA = {"model_type": "gemma3_text", "rope_local_base_freq": 30, "sliding_window": 4, "sliding_window_pattern": 2}
CASES = {  # the source's fields, and the overrides
    "llama3": ({"rope_scaling": LLAMA3_ROPE}, {}),
    "overridden": ({"rope_scaling": LLAMA3_ROPE}, {"rope_parameters": LINEAR | {"rope_theta": 90}}),
    "qwen3": ({"model_type": "qwen3", "sliding_window": 4}, {"use_sliding_window": True, "max_window_layers": 1}),
    "gemma3": (GEMMA, {"rope_scaling": LINEAR}),
    "no source": (None, SIZES | {"rope_theta": 90}),
}


def _save_unchanged(checkpoint):
    context = context_for({})
    model, weights = ds_tp.open_model(SMOL)
    engine = ds_tp.initialize(ds_tp.parallelize(model, context), context, deepspeed_config(), weights=weights)
    ds_tp.save_checkpoint(engine, checkpoint)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folders = {}
    for name, (fields, overrides) in CASES.items():
        folder = tmp_path_factory.mktemp("old_reader")
        model = {"overrides": overrides, "tokenizer": write_tokenizer(folder / "words", chat_template=TEMPLATE)}
        model["name_or_path"] = None if fields is None else write_source(folder / "source", **fields)
        folders[name] = exported(tune(folder, model, steps=12), folder / "out")
    folder = tmp_path_factory.mktemp("smollm2")
    run_ranks(1, _save_unchanged, folder / "checkpoint", timeout=900)
    return folders | {SMOL: exported(folder / "checkpoint", folder / "out", "--dtype=fp32")}


@pytest.fixture(scope="module")
def seen(exports, tmp_path_factory):
    file = tmp_path_factory.mktemp("seen") / "seen.pt"
    subprocess.run([os.environ["OLD_PYTHON"], read_export.__file__, file, *exports.values()], check=True, timeout=900)
    version, results = torch.load(file)
    assert version.startswith("4.57.")
    return {name: results[str(folder)] for name, folder in exports.items()}


@pytest.mark.parametrize("name", [*CASES, SMOL])
def test_it_reads_an_export_as_transformers_5_does(exports, seen, name):
    torch.testing.assert_close(seen[name], read_export.read(exports[name]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_it_stops_at_the_end_of_the_turn(seen, name):
    assert seen[name]["answer"] == [YES, END]


def test_smollm2_unchanged_is_still_smollm2(seen):
    logits = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(torch.arange(40).unsqueeze(0)).logits
    torch.testing.assert_close(seen[SMOL]["logits"], logits[0, :, :100], rtol=1e-4, atol=1e-4)
