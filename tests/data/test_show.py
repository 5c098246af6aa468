import json

import numpy as np
import pytest

from ds_tp.cli import main
from tests.support.chat_templates import CHATML, assistant, user


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    def show(path, tokenizer, count, **data):
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 300}
        config = {
            "model": {"overrides": {"model_type": "llama", **sizes}, "tokenizer": tokenizer},
            "data": {"path": path, "cache_dir": "cache", "shuffle": False, **data},
            "train": {"steps": 1},
        }
        (tmp_path / "run.json").write_text(json.dumps(config))
        assert main(["tokenize", "run.json", "--show", str(count)]) == 0
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    return show


def test_a_sample_is_shown_as_the_model_sees_it(show, jsonl, chat_tokenizer):
    name = jsonl({"messages": [user("[b]Hi\x1b[2J"), assistant("Yes\n✓")]}, {"text": "é!"})
    assert show(name, chat_tokenizer(CHATML), 5, seq_len=50) == [
        "Sample 0",
        "document | rows.jsonl, line 1; 37 tokens",
        r"context  | <|start|>user\n",
        r"context  | [b]Hi\x1b[2J<|end|>\n",
        r"context  | <|start|>assistant\n",
        r"trained  | Yes\n",
        "trained  | ✓<|end|>",
        r"context  | \n",
        "document | rows.jsonl, line 2; 4 tokens",
        "trained  | é!</s>",
        "padding  | 9 tokens",
        "",
        "rows.jsonl: 41 tokens, 1 sample of 50",
        "  22.0% trained on, 60.0% context, 18.0% padding",
    ]


def test_tokens_without_a_tokenizer_are_shown_as_numbers(show, jsonl, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10, 18))
    assert show("a.npy", None, 1, seq_len=4)[1:4] == [
        "document | a.npy, row 1; 4 tokens",
        "context  | 10",
        "trained  |  11 12 13",
    ]
    assert "labels   | 7 8" in show(jsonl({"input_ids": [1, 2, 3], "labels": [1, 7, 8]}), None, 1, seq_len=3)
