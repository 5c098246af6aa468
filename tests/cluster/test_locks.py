"""On a filesystem without flock, a marker file in its place would outlive a killed job."""

import errno
import fcntl

import pytest

from ds_tp.config import Config
from ds_tp.data import BYTES, open_dataset
from ds_tp.errors import UserError
from ds_tp.run.folder import RunFolder


@pytest.fixture
def config(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "text.txt").write_text("some text")
    data = {"path": tmp_path / "text.txt", "seq_len": 4, "cache_dir": tmp_path / "cache"}
    return Config(model={"name_or_path": "m"}, data=data, train={"steps": 1, "output_dir": tmp_path / "run"})


def test_an_output_folder_without_locks_is_refused(config):
    with pytest.raises(UserError, match=r"train\.output_dir: .* has no file locks"):
        RunFolder(config).claim()


def test_a_token_cache_without_locks_is_refused(config):
    with pytest.raises(UserError, match=r"Set data\.cache_dir .* with file locks"):
        open_dataset(config.data, tokenizer=BYTES, vocab_size=256, progress=False)
