import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ds_tp.config import DataConfig
from ds_tp.data import Dataset, loading
from ds_tp.data.cache.store import read_corpus
from ds_tp.data.sources import token_files
from ds_tp.errors import RunError, UserError
from tests.support.data_samples import STORED, column

RANK = """
import sys
from ds_tp.config import DataConfig
from ds_tp.data import open_dataset
config = DataConfig(path="rows.jsonl", seq_len=4, cache_dir="cache")
dataset = open_dataset(config, tokenizer=sys.argv[1], vocab_size=1000)
assert not {"torch", "transformers"} & set(sys.modules)
print(dataset.fingerprint)
"""


def run_ranks(count, folder, tokenizer):
    command = [sys.executable, "-c", RANK, tokenizer]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(command, cwd=folder, text=True, **pipes) for _ in range(count)]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * count, outputs
    return [(out.strip(), err) for out, err in outputs]


def test_one_rank_builds_and_the_others_share(load, jsonl, tmp_path):
    name = jsonl(*[{"text": "some text"}] * 10_000)
    outputs = run_ranks(3, tmp_path, "bytes")
    assert sum("Tokenising rows.jsonl" in err for _, err in outputs) == 1
    assert {out for out, _ in outputs} == {load(name).fingerprint}


def test_a_warm_open_loads_no_tokenizer_whatever_seq_len_was(load, jsonl, tmp_path, make_tokenizer):
    tokenizer = make_tokenizer()
    dataset = load(jsonl({"text": "some text"}), seq_len=64, pack=False, tokenizer=tokenizer)
    assert run_ranks(1, tmp_path, tokenizer) == [(dataset.fingerprint, "")]


def test_a_changed_file_or_tokenizer_is_noticed(load, jsonl, tmp_path, make_tokenizer):
    name = jsonl({"text": "abcd"})
    before, status = load(name), (tmp_path / name).stat()
    jsonl({"text": "dcba"})
    os.utime(tmp_path / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (column(before), column(load(name))) == ([list(b"abcd")], [list(b"dcba")])
    assert len({load(name, tokenizer=make_tokenizer(style)).fingerprint for style in ("gpt2", "llama")}) == 2


def test_the_model_type_which_may_pick_the_tokenizers_class_is_noticed(load, jsonl, tmp_path, make_tokenizer):
    name, folder = jsonl({"text": "abcd"}), make_tokenizer()
    for model_type in ("gpt2", "llama", "gpt2"):
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        load(name, tokenizer=folder)
    assert len(list((tmp_path / "cache").glob("*/tokens.bin"))) == 2


def test_a_token_file_is_scanned_once_for_a_vocabulary(load, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(8))
    np.arange(8, dtype=np.uint16).tofile(tmp_path / "a.bin")
    fingerprint = load("a.bin").fingerprint
    assert load("a.npy").fingerprint == fingerprint
    with pytest.raises(UserError, match="token 7"):
        load("a.npy", vocab_size=7)
    monkeypatch.delattr(token_files, "_scan")
    assert load("a.npy", seq_len=2).fingerprint == fingerprint


def test_the_fingerprint_follows_the_content_alone(load, jsonl):
    row = {"input_ids": [1, 2, 3, 4]}
    fingerprint = load(jsonl(row)).fingerprint
    assert load(jsonl(row | {"labels": [1, 2, 3, 4]}, name="b.jsonl"), vocab_size=10**5).fingerprint == fingerprint
    others = [
        [{"input_ids": [1, 2, 3, 5]}],
        [{"input_ids": [1, 2]}, {"input_ids": [3, 4]}],
        [row | {"labels": [1, 2, 3, -100]}],
        [row | {"position_ids": [0, 1, 0, 1]}],
    ]
    assert (
        len({fingerprint, *(load(jsonl(*rows, name=f"{i}.jsonl")).fingerprint for i, rows in enumerate(others))}) == 5
    )


def test_a_full_disk_leaves_nothing_behind(load, jsonl, tmp_path, monkeypatch):
    def fill(folder, *_):
        (folder / "tokens.bin").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loading, "write_corpus", fill)
    with pytest.raises(RunError, match=r"No space left.*data\.cache_dir"):
        load(jsonl({"text": "abcd"}))
    assert not list((tmp_path / "cache").glob("*/"))


def test_a_cache_that_cannot_be_written_is_explained(load, jsonl, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        load(jsonl({"text": "abcd"}))


def test_a_damaged_entry_is_named(load, jsonl, tmp_path):
    name = jsonl({"text": "abcd"})
    load(name)
    (tokens,) = (tmp_path / "cache").glob("*/tokens.bin")
    tokens.write_bytes(b"ab")
    with pytest.raises(UserError, match=f"{tokens.parent.name} is damaged"):
        load(name)


def test_an_entry_of_format_1_still_opens(load, jsonl):
    corpus = read_corpus(STORED / "cache-format-1")
    dataset = Dataset([corpus], DataConfig(path="rows.jsonl", seq_len=6))
    assert column(dataset) == [[104, 105, 1, 2, 3, 4]]
    assert column(dataset, "labels") == [[104, 105, -100, 2, 3, 9]]
    assert column(dataset, "position_ids") == [[0, 1, 0, 1, 0, 1]]
    assert corpus.locate(1) == "rows.jsonl, line 2"
    row = {"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3, 9], "position_ids": [0, 1, 0, 1]}
    assert load(jsonl({"text": "hi"}, row)).fingerprint == dataset.fingerprint
