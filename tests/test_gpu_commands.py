"""`make test-gpu` and `make bench-gpu` on a machine that has no GPU."""

import pytest
import torch

from benchmarks.gpu.__main__ import main as bench_gpu
from tests.gpu.__main__ import main as check_gpu


@pytest.mark.parametrize("command", [check_gpu, bench_gpu])
def test_without_a_gpu_they_say_so_and_fail(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"FAILED: torch .* sees no GPU"):
        command([])
