"""The mixin on the CUDA path, with the hub offline, against the stock trainers on the CPU."""

import pytest

from tests.support.image_scripts import image_script, save_image_model
from tests.support.images import NAMED
from tests.support.mixin_runs import PARALLEL, STOCK, Script, assert_exact, save_model, zero
from tests.support.mixin_scripts import other_reference
from tests.support.parity import swept
from tests.support.trl_scripts import GREEDY, Hinted, script_for

TP_CP = {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}
ZERO_3 = zero(3) | {"use_cpu": False}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    yield save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
    PARALLEL.close()
    STOCK.close()


@pytest.mark.parametrize(
    ("kind", "layout", "arguments", "lora"),
    [("SFTTrainer", TP_CP, {}, {"r": 4}), ("DPOTrainer", {"tp": 2}, ZERO_3, None)],
    ids=["SFT with LoRA", "DPO under ZeRO-3"],
)
def test_it_equals_the_stock_trainer(llama, tmp_path, kind, layout, arguments, lora):
    """Left to itself, TRL pads to 128 tokens on an H100, and not on a CPU."""
    script = Script(llama, kind, arguments | {"max_steps": 2, "pad_to_multiple_of": None}, lora=lora, by_name=True)
    # Before the first step, DPO's margins are 0 but for rounding, and their signs mean nothing.
    assert_exact(script, tmp_path, layout, ignoring=["rewards/accuracies"])


@pytest.mark.parametrize(
    ("kind", "layout", "arguments"),
    [
        ("GRPO", {"tp": 2}, ZERO_3 | GREEDY),
        ("Distillation", TP_CP, {"beta": 0.5}),
        ("KTO", TP_CP, {}),
        ("RLOO", TP_CP, {}),
    ],
    ids=["GRPO's rollouts under ZeRO-3", "distillation", "KTO", "RLOO"],
)
def test_trls_other_trainers_do_too(llama, tmp_path, kind, layout, arguments):
    options = {"GRPO": {"methods": Hinted}, "KTO": {"extras": other_reference, "by_name": False}}.get(kind, {})
    arguments = arguments | {"max_steps": 1, "pad_to_multiple_of": None}
    script = script_for(kind, llama, arguments, (llama / "reference",), **options)
    assert_exact(script, tmp_path, layout)


@pytest.mark.usefixtures("llama")  # it closes the ranks
@pytest.mark.parametrize("kind", ["qwen3_vl", *map(swept, NAMED[1:])])
def test_images_do_too(tmp_path, kind):
    script = image_script(save_image_model(tmp_path / kind, kind), kind, "SFT", {"max_steps": 1})
    assert_exact(script, tmp_path, {"cp": 2})
