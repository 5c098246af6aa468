import numpy as np
import pytest

from ds_tp.errors import UserError
from tests.support.data_samples import column


def ids(*tokens, **fields):
    return {"input_ids": list(tokens), **fields}


def test_packing_restarts_a_cut_document_and_pads_the_last_sample(load, jsonl):
    dataset = load(jsonl(ids(1, 2), ids(3, 4, 5, 6, 7), ids(8, 9, 10)))
    assert column(dataset) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert column(dataset, "labels") == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, -100, -100]]
    assert column(dataset, "position_ids") == [[0, 1, 0, 1], [0, 1, 2, 0], [0, 1, 0, 1]]
    assert dataset.tokens == 10
    assert dataset.notices[0].startswith("2 of 3 rows of plain text were split")
    assert {array.dtype for array in dataset.read([2, 0]).values()} == {np.dtype(np.int64)}
    with pytest.raises(IndexError):
        dataset.read([3])


@pytest.mark.parametrize("pack", [True, False])
def test_rows_of_one_sample_stand_as_they_are(load, jsonl, pack):
    own = ids(5, 6, 7, 8, labels=[-100, 9, 0, 999], position_ids=[0, 3, 0, 1])
    dataset = load(jsonl(ids(1, 2, 3, 4), own, ids(4, 3, 2, 1), ids(1, 1, 1, 1, labels=[-100] * 4)), pack=pack)
    assert column(dataset, "labels") == [[1, 2, 3, 4], own["labels"], [4, 3, 2, 1], [-100] * 4]
    assert column(dataset, "position_ids") == [[0, 1, 2, 3], own["position_ids"], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert dataset.notices == ("Rows with no token to train on: 1.",)


def test_a_row_always_starts_a_document(load, jsonl):
    dataset = load(jsonl(ids(1, 2), ids(3, 4, 5, 6, position_ids=[7, 8, 0, 1])), seq_len=6)
    assert column(dataset, "position_ids") == [[0, 1, 0, 1, 0, 1]]
    assert "from position 0: 1" in dataset.notices[0]


def test_padding_marked_by_an_attention_mask_is_left_out(load, jsonl):
    dataset = load(jsonl(ids(9, 1, 2, attention_mask=[0, 1, 1]), ids(3, 4, 9, attention_mask=[1, 1, 0])))
    assert (column(dataset), column(dataset, "position_ids")) == ([[1, 2, 3, 4]], [[0, 1, 0, 1]])


def test_a_last_part_with_no_target_is_no_sample(load, jsonl):
    assert len(load(jsonl(ids(1, 2, 3, 4, 5)))) == 1
    assert len(load(jsonl(ids(1, 2, 3, 4), ids(5, 6, labels=[5, -100])))) == 1


def test_long_rows_are_never_cut_silently(load, jsonl):
    jsonl(ids(1, 2), name="in/a.jsonl")
    jsonl(ids(), ids(*range(1, 11)), ids(7, 8), name="in/b.jsonl")
    with pytest.raises(UserError, match=r"b\.jsonl, line 2: the row has 10 tokens, but data\.seq_len is 4"):
        load("in", pack=False)
    truncated = load("in", pack=False, overlong="truncate")
    assert column(truncated) == [[1, 2, 0, 0], [1, 2, 3, 4], [7, 8, 0, 0]]
    assert truncated.notices[-1] == "1 of 3 rows were truncated to 4 tokens, which leaves out 6 tokens."
    split = load("in", pack=False, overlong="split")
    assert column(split) == [[1, 2, 0, 0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0], [7, 8, 0, 0]]
    assert column(split, "position_ids")[2] == [0, 1, 2, 3]
    assert "1 of 3 rows are longer" in split.notices[-1]


def test_data_with_nothing_to_learn_is_refused(load, jsonl):
    with pytest.raises(UserError, match="is empty"):
        load(jsonl())
    with pytest.raises(UserError, match="no token to train on"):
        load(jsonl(*[ids(1)] * 9))
    with pytest.raises(UserError, match="no token to train on"):
        load(jsonl(ids(1, 2, 3, 4, 5, labels=[-100] * 4 + [5])), pack=False, overlong="truncate")


@pytest.mark.parametrize("pack", [True, False])
def test_token_files_are_cut_every_seq_len_tokens(load, tmp_path, pack):
    np.arange(1, 7, dtype=np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.arange(11, 16))
    dataset = load("[ab].*", tokenizer=None, pack=pack)
    assert column(dataset) == [[1, 2, 3, 4], [5, 6, 0, 0], [11, 12, 13, 14]]
    assert column(dataset, "position_ids") == [[0, 1, 2, 3], [0, 1, 0, 1], [0, 1, 2, 3]]
    assert dataset.notices == ()
    assert {path.name for path in (tmp_path / "cache").glob("*/*")} == {"fingerprint"}


def test_a_two_dimensional_token_file_holds_rows(load, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 7).reshape(2, 3))
    assert column(load("a.npy", pack=False)) == [[1, 2, 3, 0], [4, 5, 6, 0]]
    assert column(load("a.npy"), "position_ids") == [[0, 1, 2, 0], [0, 1, 0, 1]]


def test_the_type_of_a_bin_file_follows_the_vocabulary_unless_given(load, tmp_path):
    np.array([1, 2, 3, 70_000], dtype=np.uint32).tofile(tmp_path / "a.bin")
    np.array([1, 2, 3, 4], dtype=np.int64).tofile(tmp_path / "b.bin")
    assert column(load("a.bin", vocab_size=70_001)) == [[1, 2, 3, 70_000]]
    assert column(load("b.bin", token_dtype="int64")) == [[1, 2, 3, 4]]
    with pytest.raises(UserError, match=r"a\.bin, index \[6\]: token 4464 .* data\.token_dtype"):
        load("a.bin")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [-1, 3]]), r"index \[1, 0\]: token -1"),
        (np.array([1, 1000]), r"index \[1\]: token 1000"),
        (np.zeros(4), "holds float64"),
        (np.zeros(0, dtype=int), r"shape \(0,\)"),
        (np.zeros((2, 3), dtype=int).T, "column by column"),
        (np.array([[1], [1, 2]], dtype=object), "Cannot read"),
    ],
)
def test_bad_token_files_are_refused(load, tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=message):
        load("a.npy")
