import numpy as np


def test_further_numbers_come_with_their_samples(load, jsonl):
    rows = [
        {"input_ids": [9, 1, 2], "attention_mask": [0, 1, 1], "gain": [7, 0.5, 1], "reward": 1, "group": 3, "id": "a"},
        {"input_ids": [3, 4, 5], "gain": [1, 2, 3], "reward": -0.25, "group": 4, "rank": 1},
    ]
    dataset = load(jsonl(*rows), pack=False)
    assert set(dataset.read([0])) == {"input_ids", "labels", "position_ids"}
    samples = dataset.read([1, 0], extras=True)
    assert {name: (samples[name].dtype, samples[name].tolist()) for name in list(samples)[3:]} == {
        "gain": (np.float32, [[1, 2, 3, 0], [0.5, 1, 0, 0]]),
        "reward": (np.float32, [-0.25, 1]),
        "group": (np.int64, [4, 3]),
    }
    (notice,) = dataset.extras_notices()
    assert "'rank' is not passed" in notice and notice.endswith("rows.jsonl, line 1.")


def test_a_rows_number_follows_its_tokens_when_a_sample_holds_several(load, jsonl):
    name = jsonl({"text": "abc", "reward": 2}, {"text": "def", "reward": 5})
    assert load(name, seq_len=3).read([0, 1], extras=True)["reward"].tolist() == [2, 5]
    assert load(name).read([0, 1], extras=True)["reward"].tolist() == [[2, 2, 2, 5], [5, 5, 0, 0]]
    assert "once per token" in load(name).extras_notices()[0]


def test_a_tables_numbers_are_read(load, tmp_path):
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table({"input_ids": [[1, 2]], "gain": [[0.5, 2.0]], "reward": [3], "page": [b"pdf"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    samples = load("a.parquet", seq_len=2).read([0], extras=True)
    assert (samples["gain"].tolist(), samples["reward"].tolist()) == ([[0.5, 2]], [3])
