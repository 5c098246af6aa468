"""Packing rows that have context tokens."""

from itertools import pairwise

import numpy as np
import pytest

from ds_tp.data.preview import sample_lines
from ds_tp.data.sampling import packing
from ds_tp.errors import UserError
from tests.support.chat_templates import CHATML, assistant, user
from tests.support.data_samples import column


def chat(token, length, **fields):
    return {"input_ids": [token] * length, "labels": [-100] + [token] * (length - 1), **fields}


def text(token, length, **fields):
    return {"input_ids": [token] * length, **fields}


def documents(dataset):
    """The tokens and the labels of each document of each sample."""
    for span in map(dataset.span, range(len(dataset))):
        for start, stop in pairwise([*np.flatnonzero(span.position_ids == 0), len(span.input_ids)]):
            yield span.input_ids[start:stop].tolist(), span.labels[start:stop].tolist()


def test_the_samples_never_change(load, jsonl):
    """Stored runs resume on them."""
    lengths = [3, 6, 5, 2, 4, 3, 8, 3]
    dataset = load(jsonl(*(chat(token, length) for token, length in enumerate(lengths, 1))), seq_len=8)
    assert column(dataset) == [
        [1, 1, 1, 3, 3, 3, 3, 3],
        [2, 2, 2, 2, 2, 2, 4, 4],
        [5, 5, 5, 5, 6, 6, 6, 0],
        [7, 7, 7, 7, 7, 7, 7, 7],
        [8, 8, 8, 0, 0, 0, 0, 0],
    ]
    assert column(dataset, "labels")[2] == [-100, 5, 5, 5, -100, 6, 6, -100]
    assert column(dataset, "position_ids")[2] == [0, 1, 2, 3, 0, 1, 2, 0]
    assert dataset.notices == ()


@pytest.mark.parametrize(
    "make_row",
    [
        lambda words: {"messages": [user(words), assistant(words)]},
        lambda words: {"instruction": words, "output": words},
        lambda words: {"prompt": words, "completion": words},
        lambda words: {"input_ids": list(words.encode()) * 2, "completion_mask": [0] * len(words) + [1] * len(words)},
        lambda words: {"input_ids": [*words.encode(), 1], "labels": [*words.encode(), -100]},
    ],
    ids=["chat", "instruction", "completion", "mask", "labels"],
)
def test_each_row_with_context_is_one_document_as_it_is_unpacked(load, jsonl, chat_tokenizer, make_row):
    name, folder = jsonl(*(make_row("ab" * n) for n in range(1, 16))), chat_tokenizer(CHATML)
    packed, unpacked = (load(name, 100, folder, pack=pack) for pack in (True, False))
    assert sorted(documents(packed)) == sorted(documents(unpacked)) and len(packed) < len(unpacked)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("text_share", [0, 0.3])
def test_over_many_windows_no_token_is_lost_and_little_is_padding(load, jsonl, monkeypatch, shuffle, text_share):
    monkeypatch.setattr(packing, "_BLOCK", 10)
    monkeypatch.setattr(packing, "_WINDOW", 20)
    rng = np.random.default_rng(0)
    lengths, is_text = rng.lognormal(3.5, 0.7, 900).clip(2, 128).astype(int).tolist(), rng.random(900) < text_share
    rows = [text(n, 3 * length) if is_text[n] else chat(n, length) for n, length in enumerate(lengths)]
    dataset = load(jsonl(*rows), seq_len=128, shuffle=shuffle)
    pieces = [[] for _ in rows]
    for tokens, _ in documents(dataset):
        pieces[tokens[0]].append(tokens)
    assert [sum(own, []) for own in pieces] == [row["input_ids"] for row in rows]  # noqa: RUF017
    cut = np.flatnonzero([len(own) > 1 for own in pieces])
    assert is_text[cut].all() and dataset.tokens / (128 * len(dataset)) > 0.98
    assert [notice.split()[0] for notice in dataset.notices] == [str(len(cut))] * bool(text_share)


def test_a_file_sorted_by_length_packs_well_if_it_is_shuffled_and_else_keeps_its_order(load, jsonl, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK", 2)
    monkeypatch.setattr(packing, "_WINDOW", 10)
    name = jsonl(*[chat(1, 7)] * 40, *[chat(2, 3)] * 40)
    assert len(load(name, seq_len=10)) == 40
    assert [sample[0] for sample in column(load(name, seq_len=10, shuffle=False))] == [1] * 40 + [2] * 13


def test_two_shorter_rows_take_the_place_of_one_that_leaves_a_gap(load, jsonl):
    assert len(load(jsonl(*[chat(1, 4)] * 6, *[chat(2, 3)] * 12), seq_len=10)) == 6


def test_text_fills_the_gaps_and_each_token_keeps_its_row_and_fields(load, jsonl):
    rows = [chat(1, 4, reward=1), text(2, 9, reward=2), chat(3, 6, reward=3), chat(4, 4, reward=4)]
    dataset = load(jsonl(*(row | {"gain": list(range(len(row["input_ids"])))} for row in rows)), seq_len=6)
    samples = dataset.read(range(len(dataset)), extras=True)
    expected = [[1, 1, 1, 1, 2, 2], [2, 2, 2, 2, 2, 0], [3] * 6, [4, 4, 4, 4, 2, 2]]
    assert samples["input_ids"].tolist() == samples["reward"].tolist() == expected
    assert samples["gain"][3].tolist() == [0, 1, 2, 3, 2, 3]
    assert samples["position_ids"][3].tolist() == [0, 1, 2, 3, 0, 1]
    shown = [line.text.partition("line ")[2] for line in sample_lines(dataset, 3, 6, str) if line.kind == "document"]
    assert shown == ["4; 4 tokens", "2; 2 tokens"] and [place[-1] for place in dataset.locate(3)] == ["4", "2"]


def test_overlong_applies_to_a_row_with_context_and_not_to_text(load, jsonl):
    name = jsonl(text(1, 12), chat(2, 6), chat(3, 2), chat(4, 8))
    with pytest.raises(UserError, match=r"line 2: the row has 6 tokens, but data\.seq_len is 4.* Raise it to 8,"):
        load(name)
    truncated, split = (load(name, overlong=overlong) for overlong in ("truncate", "split"))
    assert np.bincount(np.ravel(column(truncated)))[1:].tolist() == [12, 4, 2, 4]
    assert truncated.notices[-1] == "2 of 4 rows were truncated to 4 tokens, which leaves out 6 tokens."
    assert column(split) == [[1] * 4] * 3 + [[2] * 4, [2, 2, 3, 3]] + [[4] * 4] * 2
    assert "2 of 4 rows are longer" in split.notices[-1]


def test_rows_are_packed_once_for_each_length(load, jsonl, monkeypatch):
    name = jsonl(chat(1, 3), chat(2, 3), chat(3, 2))
    first = [column(load(name, seq_len)) for seq_len in (4, 5)]
    monkeypatch.delattr(packing, "best_fit")
    assert [column(load(name, seq_len)) for seq_len in (4, 5)] == first and list(map(len, first)) == [3, 2]
