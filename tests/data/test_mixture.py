import json
import resource
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from ds_tp.config import DataConfig
from ds_tp.data import open_dataset, sample_indices
from ds_tp.data.encode import tokenizer
from ds_tp.data.sampling.order import Interleaving
from ds_tp.errors import RunError
from tests.support.data_samples import write_megatron


@pytest.fixture
def mix(tmp_path):
    """Every token of source `n`'s row `i` is `100 * n + i`."""
    for number, (name, rows) in enumerate({"a": 10, "b": 4, "c": 7}.items()):
        extras = {"score": number} | ({"only_a": 1} if name == "a" else {})
        lines = (json.dumps({"input_ids": [100 * number + row] * 4, **extras}) for row in range(rows))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))

    def open_mixture(**weights):
        sources = [{"path": tmp_path / f"{name}.jsonl", "weight": weight} for name, weight in weights.items()]
        config = DataConfig(sources=sources, seq_len=4, cache_dir=tmp_path / "cache")
        return open_dataset(config, tokenizer=None, vocab_size=300, progress=False)

    return open_mixture


def rows(dataset, first, count, shuffle=True, seed=0):
    return dataset.read(dataset.order(first, count, shuffle=shuffle, seed=seed))["input_ids"][:, 0]


def test_the_order_never_changes(mix):
    """Stored runs resume on it."""
    assert rows(mix(a=3, b=1), 0, 8, shuffle=False).tolist() == [0, 1, 100, 2, 3, 4, 101, 5]


def test_the_turns_of_many_sources_never_change():
    """Against the rule as it is stated: each source in turn takes a place if its rounded share of the places grows."""
    weights = [Fraction(1 + number * 37 % 11, 10) for number in range(40)]
    places, expected = range(10**12, 10**12 + 200), []
    for place in places:
        for source, weight in enumerate(weights):
            had, has = (int(weight / sum(weights[source:]) * n + Fraction(1, 2)) for n in (place, place + 1))
            if has > had:
                expected.append((source, had))
                break
            place -= had
    assert list(zip(*Interleaving(weights).at(places), strict=True)) == expected


@pytest.mark.parametrize("shuffle", [True, False])
def test_without_weights_each_epoch_reads_each_sample_once(mix, shuffle):
    dataset, every = mix(a=None, b=None, c=None), [*range(10), *range(100, 104), *range(200, 207)]
    for first in (0, 21):
        served = rows(dataset, first, 21, shuffle).tolist()
        assert sorted(served) == every and (served != every) == shuffle
    assert dataset.notices == () and dataset.fingerprint != mix(a=1, b=1, c=1).fingerprint


def test_beside_a_weight_a_missing_one_is_1(mix):
    assert rows(mix(a=3, b=None), 0, 20).tolist() == rows(mix(a=3, b=1), 0, 20).tolist()


def test_many_sources_need_few_open_files_and_one_tokenizer(tmp_path, jsonl, monkeypatch):
    names = []
    for number in range(10):
        np.save(tmp_path / f"{number}.npy", np.full(4, number))
        write_megatron(tmp_path / str(number), "<i4", 4, [[[10 + number] * 4]])
        chat = {"prompt": chr(20 + number), "completion": "ab"}
        names += [f"{number}.npy", f"{number}.bin", jsonl(chat, chat, name=f"{number}.jsonl")]
    loads = []
    monkeypatch.setattr(tokenizer, "load_tokenizer", loads.append)  # None, which stands for bytes
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    sources = [{"path": tmp_path / name, "weight": 1} for name in names]
    config, before = (
        DataConfig(sources=sources, seq_len=4, cache_dir=tmp_path / "cache"),
        len(list(Path("/dev/fd").iterdir())),
    )
    dataset = open_dataset(config, tokenizer=str(tmp_path), vocab_size=300, progress=False)
    assert sorted(rows(dataset, 0, 30)) == list(range(30))
    assert len(list(Path("/dev/fd").iterdir())) <= before + 4 and len(loads) == 1 and len(dataset.notices) == 3
    np.save(tmp_path / "9.npy", np.zeros(4, dtype=int))
    with pytest.raises(RunError, match=r"9\.npy was changed"):
        rows(dataset, 0, 30)
    (tmp_path / "9.npy").unlink()
    with pytest.raises(RunError, match=r"9\.npy can no longer be read"):
        rows(dataset, 0, 30)


def test_each_source_goes_through_its_own_epochs(mix):
    served = rows(mix(a=1, b=2, c=1), 0, 80, seed=5)
    for number, (length, count) in enumerate([(10, 20), (4, 40), (7, 20)]):
        own = served[served // 100 == number] % 100
        assert own.tolist() == sample_indices(1, count, length, shuffle=True, seed=5 + number).tolist()


def test_the_order_does_not_depend_on_how_it_is_cut(mix):
    dataset = mix(a=0.7, b=0.2, c=0.1)
    pieces = [rows(dataset, first, 3) for first in range(0, 60, 3)]
    assert np.concatenate(pieces).tolist() == rows(dataset, 0, 60).tolist()


@pytest.mark.parametrize("first", [0, 10**15])
def test_the_shares_hold_over_any_stretch(first):
    weights = [Fraction(text) for text in ("0.123456789", "3", "0.001", "1.5", "0.7")]
    shares = [weight / sum(weights) for weight in weights]
    sources, before = Interleaving(shares).at(range(first, first + 20_000))
    for source, share in enumerate(shares):
        assert np.abs(np.cumsum(sources == source) - float(share) * np.arange(1, 20_001)).max() < 3
        assert (np.diff(before[sources == source]) == 1).all()


def test_the_fingerprint_follows_the_shares(mix):
    assert mix(a=3, b=1).fingerprint == mix(a=0.75, b=0.25).fingerprint != mix(a=2, b=1).fingerprint


def test_one_source_is_as_its_path(mix, tmp_path):
    config = DataConfig(path=tmp_path / "a.jsonl", seq_len=4, cache_dir=tmp_path / "cache")
    plain = open_dataset(config, tokenizer=None, vocab_size=300, progress=False)
    assert plain.fingerprint == mix(a=2).fingerprint
    assert rows(plain, 0, 25).tolist() == rows(mix(a=2), 0, 25).tolist()


def test_samples_keep_their_place_and_the_fields_that_all_sources_have(mix):
    dataset = mix(a=1, b=1)
    samples = dataset.read([0, 11], extras=True)
    assert samples["score"].tolist() == [0, 1] and "only_a" not in samples
    assert ["'only_a' is not passed" in notice for notice in dataset.extras_notices()] == [True]
    assert "b.jsonl" in dataset.locate(11)[0]
    assert dataset.notices[1].endswith("b.jsonl: 50.0% of the samples, which is 1.75 passes over its 4 per epoch.")
