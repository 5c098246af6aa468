"""`make test-gpu` and `make bench-gpu` on a machine that has no GPU."""

import pytest
import torch

from tests.support.ranks import run_as_main


@pytest.mark.parametrize("command", ["tests.gpu", "benchmarks.gpu"])
def test_without_a_gpu_they_say_so_and_fail(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", [])  # to have it put back
    with pytest.raises(SystemExit, match=r"FAILED: torch .* sees no GPU"):
        run_as_main(command, [])
