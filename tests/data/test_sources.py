import gzip
import json
import sys

import pytest

from ds_tp.data.sources import textfile
from ds_tp.data.sources.textfile import MAX_LINE
from ds_tp.errors import UserError
from tests.support.data_samples import column, stream

TEXTS = ["héllo", "wörld ✓"]
TOKENS = list("".join(TEXTS).encode())


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_read_the_same_however_they_were_saved(load, tmp_path, encoding, newline, suffix):
    for name, text in {"a.jsonl": '{"text": "héllo"}\n \n{"text": "wörld ✓"}', "a.txt": "héllo\n\nwörld ✓\n"}.items():
        data = text.replace("\n", newline).encode(encoding)
        (tmp_path / f"{name}{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    rows = load(f"a.jsonl{suffix}")
    assert stream(rows) == TOKENS
    assert load(f"a.txt{suffix}", seq_len=16, pack=False).fingerprint == rows.fingerprint
    assert bytes(stream(load(f"a.txt{suffix}", seq_len=32))).decode() == "héllo\n\nwörld ✓\n"


def test_a_folder_is_read_in_order_and_says_what_it_left_out(load, jsonl, tmp_path):
    jsonl({"text": "aa"}, {"text": " "}, {"input_ids": list(b"bb")}, {"text": "cc"}, name="in[1]/1.jsonl")
    for name in ("2.TXT", ".hidden.txt", "info.json"):
        (tmp_path / "in[1]" / name).write_text("dd")
    for _ in range(2):  # the second time with the cache in the folder
        dataset = load("in[1]", cache_dir=str(tmp_path / "in[1]" / "cache"))
        assert column(dataset) == [list(b"aabb"), list(b"ccdd")]
        assert dataset.notices == (
            f"Files of an unknown kind, left out: 1, such as {tmp_path}/in[1]/info.json.",
            "Empty rows, left out: 1.",
        )


def test_nulls_and_whole_floats_as_data_frames_write_them(load, jsonl):
    dataset = load(jsonl({"text": None}, {"text": "ab", "input_ids": None}, {"input_ids": [1.0, 2.0]}))
    assert (column(dataset), dataset.notices) == ([[97, 98, 1, 2]], ("Empty rows, left out: 1.",))


def test_a_named_text_field_wins(load, jsonl):
    name = jsonl({"body": "abcd", "text": "efgh", "input_ids": [1, 2, 3, 4]})
    assert column(load(name)) == [[1, 2, 3, 4]]
    assert column(load(name, text_field="body")) == [list(b"abcd")]


def test_parquet(load, tmp_path, monkeypatch):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS, "id": [1, 2]}), tmp_path / "a.parquet")
    assert stream(load("a.parquet", text_field="body")) == TOKENS
    with pytest.raises(UserError, match=r"no column 'text'.*\['body', 'id'\]"):
        load("a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"pip install '\.\[datasets\]'"):
        load("a.parquet")


def test_a_deeply_nested_array_is_refused_at_the_row(load, tmp_path):
    (tmp_path / "rows.json").write_text('[{"text": "a"},\n{"text": "b", "x": ' + "[" * 20_000 + "]" * 20_000 + "}]")
    with pytest.raises(UserError, match=r"line 2, in row 2: .*maximum recursion depth"):
        load("rows.json")


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_an_array_gives_the_same_rows_and_errors_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(textfile, "BLOCK", block)
    items = [{"text": '😀 ], "', "hash": 2**70}, 12345.5e-7, [], [[1], 2], None]
    (path := tmp_path / "a.json").write_text(text := f" {json.dumps(items, indent=1)} \n")
    assert [row.fields for row in textfile.json_values(path, lambda _: None)] == items
    for bad, place in ((text.replace("null", "null,"), "line 15, in row 6"), (text + "\n\n]", "line 18: .*trailing")):
        path.write_text(bad)
        with pytest.raises(UserError, match=place):
            list(textfile.json_values(path, lambda _: None))


def test_a_saved_data_set_gives_the_rows_that_its_split_names(load, tmp_path):
    import datasets

    rows = [[index, index] for index in range(10)]
    table = datasets.Dataset.from_dict({"input_ids": rows})
    table.save_to_disk(tmp_path / "lone")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "splits")
    slices = {"train[:80%]": rows[:8], "train[80%:]": rows[8:], "train[:1]+train[-2:]": [rows[0], *rows[8:]]}
    for name in ("lone", "splits"):
        for split, expected in slices.items():
            assert column(load(f"hf:{tmp_path}/{name}@{split}", seq_len=2, pack=False)) == expected
        with pytest.raises(UserError, match="no split 'test'"):
            load(f"hf:{tmp_path}/{name}@test")


@pytest.mark.parametrize(
    ("split", "held_out", "expected"),
    [
        ("train", "train[:2]", [2, 3, 4]),
        ("train[:80%]", "train[60%:]", [0, 1, 2]),
        ("train+test", "train[1:2]+train[-2:]+test", [0, 2]),
        ("train", "test", [0, 1, 2, 3, 4]),
    ],
)
@pytest.mark.parametrize("name", ["saved", "repo"])
def test_held_out_rows_are_left_out_of_a_split(load, jsonl, tmp_path, monkeypatch, name, split, held_out, expected):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    rows = {"train": [{"input_ids": [index] * 2} for index in range(5)], "test": [{"input_ids": [9, 9]}]}
    datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in rows.items()}).save_to_disk(tmp_path / "saved")
    for part in rows:
        jsonl(*rows[part], name=f"repo/{part}.jsonl")
    dataset = load(f"hf:{tmp_path}/{name}@{split}", seq_len=2, eval_path=f"hf:{tmp_path}/{name}/../{name}@{held_out}")
    assert [sample[0] for sample in column(dataset)] == expected
    assert len(dataset.notices) == (held_out != "test")


def test_datasets(load, jsonl, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    splits = {"train": {"text": TEXTS}, "test": {"input_ids": [[1, 2], [3, 1000]]}}
    datasets.DatasetDict({k: datasets.Dataset.from_dict(v) for k, v in splits.items()}).save_to_disk(tmp_path / "saved")
    assert stream(load("saved")) == stream(load("saved/train")) == stream(load(f"hf:{tmp_path}/saved")) == TOKENS
    with pytest.raises(UserError, match=r"@test, row 2: input_ids\[1\] is 1000"):
        load(f"hf:{tmp_path}/saved@test")
    with pytest.raises(UserError, match="one of train, test"):
        load(f"hf:{tmp_path}/saved@dev")
    jsonl({"text": "abcd"}, name="repo/validation.jsonl")
    assert column(load(f"hf:{tmp_path}/repo:default@validation")) == [list(b"abcd")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[1, 2]", r"\[1, 2\] is not an object"),
        (b'{"body": "a"}', r"'body'.*data\.text_field"),
        (b'{"text": 5}', "text is 5"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "half a character"),
        (b'{"text": "z"}', "gives token 122"),
        (b'{"input_ids": "1 2"}', "input_ids is '1 2'"),
        (b'{"input_ids": [1, 100]}', r"input_ids\[1\] is 100, outside the model's vocabulary \(0 to 99\)"),
        (b'{"input_ids": [-100]}', r"input_ids\[0\] is -100"),
        (b'{"input_ids": [1, true]}', r"input_ids\[1\] is True"),
        (b'{"input_ids": [1.5]}', r"input_ids\[0\] is 1\.5"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', r"labels\[1\] is -1"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "labels has 1 values, but input_ids has 2"),
        (b'{"input_ids": [1, 2], "position_ids": [0, -1]}', r"position_ids\[1\] is -1"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_file_line_and_value(load, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "aa"}\n\n' + line + b"\n")
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        load("a.jsonl", vocab_size=100)
    assert not list((tmp_path / "cache").glob("*/"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"line\n" * 20_000 + b"\xff", "line 20001: byte 0xff"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt", "text".encode("utf-16")[:-1], "Cannot read"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.txt.gz", gzip.compress(b"text" * 100)[:-9], "Cannot read"),
        ("a.txt.gz", b"text", "Not a gzipped file"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.bin", b"odd", "as uint16 tokens"),
        ("a.npy", b"", "Cannot read"),
        ("a.csv", b"text", "an unknown kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(load, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        load(name)


def test_a_path_must_name_files_of_one_family(load, tmp_path):
    with pytest.raises(UserError, match="No file matches"):
        load("a.*")
    (tmp_path / "a.txt").touch()
    (tmp_path / "a.bin").touch()
    with pytest.raises(UserError, match="mixes token files"):
        load("a.*")


def test_a_line_beyond_the_limit_is_refused(load, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"\n" + b"x" * (MAX_LINE + 1))
    with pytest.raises(UserError, match="line 2: the line is longer than the limit of 33,554,432"):
        load("a.jsonl")
