"""Runs and caches of each stored format. The samples were written by the code that had that format."""

import json
import shutil

import pytest

from ds_tp.config import DataConfig
from ds_tp.data import Dataset, loading, open_dataset
from ds_tp.data.cache.entries import FORMAT
from ds_tp.data.cache.store import read_corpus
from ds_tp.training.resume import open_as_evaluated, open_as_trained
from tests.support.data_samples import STORED, column
from tests.support.misread import CASES, write_case

FINGERPRINTS = json.loads((STORED / "cache-format-1-fingerprints.json").read_text())


def opener(data, tokenizer):
    config = DataConfig(**data)
    return lambda number: open_dataset(config, tokenizer=tokenizer, vocab_size=300, progress=False, cache_format=number)


@pytest.mark.parametrize("case", CASES)
def test_a_run_on_misread_data_keeps_its_tokens_and_is_told(tmp_path, case):
    notices = []
    dataset, cache_format = open_as_trained(opener(*write_case(tmp_path, case)), 1, FINGERPRINTS[case], notices)
    assert (dataset.fingerprint, cache_format) == (FINGERPRINTS[case], 1)
    assert len(notices) == 1 and "misread" in notices[0]


def test_a_run_on_data_that_was_read_rightly_is_told_nothing(tmp_path, jsonl):
    row = {"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3, 9], "position_ids": [0, 1, 0, 1]}
    data = {"path": tmp_path / jsonl({"text": "hi"}, row), "seq_len": 6, "cache_dir": tmp_path / "cache"}
    old, notices = Dataset([read_corpus(STORED / "cache-format-1")], DataConfig(**data)), []
    assert open_as_trained(opener(data, "bytes"), 1, old.fingerprint, notices)[1] == FORMAT
    assert not notices


def test_an_entry_of_format_1_is_found_under_its_old_name(tmp_path, jsonl, monkeypatch):
    import hashlib

    path = tmp_path / jsonl({"input_ids": [1, 2]})
    status = path.stat()
    key = [[[str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]], "text", False, 300]
    name = f"v1-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
    shutil.copytree(STORED / "cache-format-1", tmp_path / "cache" / name)
    monkeypatch.delattr(loading, "write_corpus")
    dataset = opener({"path": path, "seq_len": 6, "cache_dir": tmp_path / "cache"}, None)(1)
    assert column(dataset) == [[104, 105, 1, 2, 3, 4]]


def test_an_entry_of_format_2_opens():
    dataset = Dataset([read_corpus(STORED / "cache-format-2")], DataConfig(path="rows.jsonl", seq_len=4, pack=False))
    samples = {name: values.tolist() for name, values in dataset.read([0, 1], extras=True).items()}
    assert samples == {
        "input_ids": [[71, 72, 257, 0], [1, 2, 3, 4]],
        "labels": [[71, 72, 257, -100], [-100, -100, 3, 4]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 3]],
        "reward": [0.5, 2],
    }
    assert dataset.stop_tokens == (257,)


def test_an_entry_of_format_3_opens():
    dataset = Dataset([read_corpus(STORED / "cache-format-3")], DataConfig(path="rows.jsonl", seq_len=4, pack=False))
    samples = {name: values.tolist() for name, values in dataset.read([0, 1], extras=True).items()}
    assert samples == {
        "input_ids": [[71, 72, 0, 0], [1, 2, 3, 4]],
        "labels": [[71, 72, -100, -100], [-100, -100, 3, 4]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 2, 3]],
        "reward": [0.5, 2],
    }
    assert dataset.corpora[0].has_context[:].tolist() == [False, True]


@pytest.mark.parametrize("answer", ["d", "d" * 9], ids=["packed anew", "too long now"])
@pytest.mark.parametrize("number", [1, 2])
def test_a_run_keeps_the_rows_that_were_cut_at_a_samples_end(tmp_path, jsonl, number, answer):
    rows = [{"input_ids": list(text.encode()), "labels": [-100, *text[1:].encode()]} for text in ("abc", f"cc{answer}")]
    data = {"path": tmp_path / jsonl(*rows), "seq_len": 4, "cache_dir": tmp_path / "cache"}
    open_in, notices = opener(data, None), []
    trained = open_as_trained(open_in, number, open_in(number).fingerprint, notices)
    for dataset, cache_format in (trained, open_as_evaluated(open_in, number, notices)):
        assert (column(dataset)[0], cache_format) == (list(b"abcc"), number)
    assert len(notices) == 2


def test_a_run_of_format_2_keeps_the_held_out_rows_that_it_trained_on(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "abcd"}] * 3)).save_to_disk(tmp_path / "saved")
    data = {"path": tmp_path / "saved", "eval_path": f"hf:{tmp_path}/saved@train[:1]"}
    open_in = opener(data | {"seq_len": 4, "cache_dir": tmp_path / "cache"}, "bytes")
    assert (len(open_in(FORMAT)), len(open_as_trained(open_in, 2, open_in(2).fingerprint, [])[0])) == (2, 3)


def test_a_run_of_format_2_keeps_the_rows_that_are_now_left_out_or_refused(tmp_path):
    import datasets

    pair = {"prompt": "a", "completion": "b", "rejected_response": "c"}
    datasets.Dataset.from_list([pair] * 10).save_to_disk(tmp_path / "saved")
    data = {"path": f"hf:{tmp_path}/saved@train[:80%]", "seq_len": 8, "pack": False, "cache_dir": tmp_path / "cache"}
    open_in, notices = opener(data, "bytes"), []
    dataset, cache_format = open_as_trained(open_in, 2, open_in(2).fingerprint, notices)
    assert (len(dataset), cache_format) == (10, 2)
    assert "is now refused" in notices[0]
