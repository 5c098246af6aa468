import os

import numpy as np
import pytest

from ds_tp.data.sources import token_files
from ds_tp.errors import RunError, UserError
from tests.support.data_samples import column, write_megatron


@pytest.mark.parametrize(("dtype", "code"), [("<i4", 4), ("<i8", 5), ("<u2", 8), ("<u2", 6), ("<u4", 7), ("<u8", 8)])
def test_an_index_gives_the_type_and_the_documents(load, tmp_path, dtype, code):
    (tmp_path / "in").mkdir()
    write_megatron(tmp_path / "in" / "a", dtype, code)
    for path in ("in", "in/a", "in/a.bin", "in/a.idx", "in/a.*"):
        dataset = load(path, seq_len=8, vocab_size=65_536)
        assert column(dataset) == [list(range(100, 108))]
        assert column(dataset, "position_ids") == [[0, 1, 2, 0, 1, 2, 3, 4]]
        assert not dataset.notices
    assert load("in", seq_len=5, pack=False).locate(1) == [f"{tmp_path}/in/a.bin, document 2"]


def test_we_read_what_deepspeeds_builder_writes(load, tmp_path):
    import torch
    from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDatasetBuilder

    builder = MMapIndexedDatasetBuilder(tmp_path / "a.bin", np.int32)
    for document in ([1, 2, 3], [4, 5]):
        builder.add_item(torch.tensor(document))
        builder.end_document()
    builder.finalize(tmp_path / "a.idx")
    assert column(load("a.bin", seq_len=3, pack=False)) == [[1, 2, 3], [4, 5, 0]]


def test_other_documents_are_other_data(load, tmp_path):
    write_megatron(tmp_path / "a", "<i4", 4)
    write_megatron(tmp_path / "b", "<i4", 4, [[list(range(100, 108))]])
    assert load("a").fingerprint != load("b").fingerprint


@pytest.mark.parametrize(
    ("suffix", "length", "problem"),
    [(".bin", 28, "does not describe"), (".idx", 50, "Megatron's index"), (".idx", 5, "Megatron's index")],
)
def test_a_pair_that_is_cut_is_refused(load, tmp_path, suffix, length, problem):
    write_megatron(tmp_path / "a", "<i4", 4)
    with pytest.raises(UserError, match=r"token_dtype is uint16, but .* says int32"):
        load("a.bin", token_dtype="uint16")
    os.truncate(tmp_path / f"a{suffix}", length)
    with pytest.raises(UserError, match=problem):
        load("a.bin")


@pytest.mark.parametrize(("dtype", "vocab_size"), [("int64", 1000), ("int32", 65_536), ("int64", 100_000)])
def test_raw_tokens_that_are_wider_than_guessed_are_refused(load, tmp_path, dtype, vocab_size):
    np.arange(100, 164, dtype=dtype).tofile(tmp_path / "t.bin")
    with pytest.raises(UserError, match=rf"gives 100, 0, .* data\.token_dtype .* {dtype}"):
        load("t.bin", vocab_size=vocab_size)
    assert column(load("t.bin", vocab_size=vocab_size, token_dtype=dtype))[0] == [100, 101, 102, 103]


def test_the_width_of_raw_tokens_is_judged_by_the_whole_file(load, tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_TOKENS_AT_ONCE", 8)
    np.array([0] * 8 + [5, 6, 7, 8], dtype="<u4").tofile(tmp_path / "wide.bin")
    np.array([5, 0] * 8 + [5, 6, 7, 8], dtype="<u2").tofile(tmp_path / "narrow.bin")
    with pytest.raises(UserError, match="seems to hold 32-bit integers"):
        load("wide.bin")
    assert column(load("narrow.bin"))[-1] == [5, 6, 7, 8]


def test_a_header_is_not_read_as_tokens(load, tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        np.save(file, np.arange(1, 9, dtype=np.uint16))
    with pytest.raises(UserError, match=r"Rename it to end in \.npy"):
        load("a.bin", vocab_size=65_536)


@pytest.mark.parametrize("new", [np.arange(10_000) % 7, np.arange(3), np.arange(20_000) % 9])
def test_a_file_that_is_rewritten_gives_no_new_tokens(load, tmp_path, new):
    np.save(tmp_path / "a.npy", np.arange(10_000) % 9)
    dataset, status = load("a.npy"), (tmp_path / "a.npy").stat()
    os.utime(tmp_path / "a.npy", (1, 1))
    assert dataset.read([2000])["input_ids"].tolist() == [[8, 0, 1, 2]]
    np.save(tmp_path / "a.npy", new)
    os.utime(tmp_path / "a.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(RunError, match=r"a\.npy was changed"):
        dataset.read([2000])
