"""Sequence classifiers under the mixin: trained by the Trainer and by RewardTrainer, and as GRPO's reward models."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    TP_CP,
    TP_DP,
    Script,
    assert_exact,
    resumed,
    run,
    texts,
    zero,
)
from tests.support.parity import swept
from tests.support.tiny import SHAPE, describe
from tests.support.trl_scripts import by_tokens, script_for

LORA = {"r": 4, "target_modules": ["q_proj", "down_proj"], "task_type": "SEQ_CLS"}


def _saved(folder, config, tokenizer_folder):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def scorers(tmp_path_factory, llama, mixtral):
    sizes = {name: SHAPE[name] for name in ("vocab_size", "hidden_size", "num_attention_heads")}
    configs = {name: AutoConfig.from_pretrained(each) for name, each in (("llama", llama), ("mixtral", mixtral))}
    configs["bert"] = AutoConfig.for_model("bert", **sizes, num_hidden_layers=1, initializer_range=0.5)
    for config in configs.values():
        config.num_labels, config.pad_token_id = 1, 0
    return {name: _saved(tmp_path_factory.mktemp(name), config, llama) for name, config in configs.items()}


@pytest.mark.parametrize(
    ("model", "arguments", "options", "layout"),
    [
        ("llama", {"center_rewards_coefficient": 0.1}, {}, TP_DP),
        swept("llama", zero(2), {}, CP_DP),
        swept("llama", zero(3), {}, TP_CP),
        swept("llama", zero(3), {"lora": LORA}, TP_DP),
        swept("mixtral", {}, {}, {"tp": 2, "ep": 2}),
    ],
    ids=describe,
)
def test_reward_training_equals_the_stock_trainer(scorers, tmp_path, model, arguments, options, layout):
    assert_exact(Script(scorers[model], "RewardTrainer", arguments, by_name=True, **options), tmp_path, layout)


@pytest.mark.slow
def test_a_reward_model_grows_from_a_language_model_and_resumes_in_another_layout(llama, tmp_path):
    script = Script(llama, "RewardTrainer", EVERY_STEP, by_name=True)
    parallel, stock = run(script, tmp_path, TP_DP), run(script, tmp_path)
    assert parallel.column("loss") == pytest.approx(stock.column("loss"), rel=1e-4)
    again = run(resumed(script, parallel, 1), tmp_path, TP_CP)
    assert again.column("eval_loss") == pytest.approx(stock.column("eval_loss"), rel=1e-4)


@dataclass(frozen=True)
class _Regression:
    folder: Path

    def __call__(self, _model):
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        rows = [dict(tokenizer(text), labels=len(text) / 40) for text in texts(0)]
        model = AutoModelForSequenceClassification.from_pretrained(self.folder)
        data = {"train_dataset": rows, "eval_dataset": rows[:5], "data_collator": DataCollatorWithPadding(tokenizer)}
        return data | {"model": model, "compute_metrics": lambda each: {"score": each.predictions.mean()}}


@pytest.mark.slow
def test_the_trainer_takes_a_classifier_with_its_own_loss(scorers, tmp_path):
    assert_exact(Script(scorers["llama"], extras=_Regression(scorers["llama"])), tmp_path, TP_DP)


@dataclass(frozen=True)
class _RewardModels:
    folders: tuple

    def __call__(self, _model):
        return {"reward_funcs": [by_tokens, *map(str, self.folders)]}


@pytest.mark.parametrize(("kind", "layout"), [("GRPO", TP_DP), swept("RLOO", TP_CP)], ids=describe)
def test_a_decoder_and_an_encoder_give_the_rewards_of_one_process(llama, scorers, tmp_path, kind, layout):
    rewards = _RewardModels((scorers["llama"], scorers["bert"]))
    assert_exact(script_for(kind, llama, {"max_steps": 2, "steps_per_generation": 4}, extras=rewards), tmp_path, layout)
