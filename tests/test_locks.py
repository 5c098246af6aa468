"""Locks on a filesystem without flock: they exclude a live job, and do not outlive a killed one."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
from unittest import mock

import pytest

from ds_tp import locks
from ds_tp.config import Config
from ds_tp.data import BYTES, open_dataset
from ds_tp.errors import UserError
from ds_tp.training.folder import RunFolder


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def config(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(request.param, "no locks")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.9)
    monkeypatch.setattr("ds_tp.training.folder._LOCK_WAIT_SECONDS", 0.3)
    (tmp_path / "text.txt").write_text("some text")
    data = {"path": tmp_path / "text.txt", "seq_len": 4, "cache_dir": tmp_path / "cache"}
    return Config(model={"name_or_path": "m"}, data=data, train={"steps": 1, "output_dir": tmp_path / "run"})


def be_killed_on_another_node(action, folder):
    """`action` gets SIGKILL as soon as it holds a lock. No process here can tell that the holder is dead."""
    acquire = locks.SoftFileLease.acquire

    def acquire_and_die(*arguments):
        acquire(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(locks.SoftFileLease, "acquire", acquire_and_die):
        holder = multiprocessing.get_context("fork").Process(target=action)
        holder.start()
        holder.join()
    (lease,) = folder.rglob("*.lease")
    assert socket.gethostname() in lease.read_text()
    lease.write_text(lease.read_text().replace(socket.gethostname(), "another-node"))


def test_a_live_run_keeps_its_folder_for_longer_than_a_lease(config):
    first, second = RunFolder(config), RunFolder(config)
    first.claim()
    with pytest.raises(UserError, match="another run is using"):
        second.claim()
    first.release()
    second.claim()
    second.release()


def test_a_requeued_job_gets_the_folder_of_the_killed_one(config):
    folder = RunFolder(config)
    be_killed_on_another_node(folder.claim, folder.path)
    folder.claim()
    folder.release()
    assert not list(folder.path.glob("*.lease"))


def test_the_token_cache_does_not_wait_for_a_killed_builder(config, tmp_path):
    def tokenize():
        return open_dataset(config.data, tokenizer=BYTES, vocab_size=256, progress=False)

    be_killed_on_another_node(tokenize, tmp_path / "cache")
    assert tokenize().read([0])["input_ids"].tolist() == [list(b"some")]
