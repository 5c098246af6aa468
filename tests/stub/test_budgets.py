"""The budgets of `make bench-counts`. Counting them also builds every compiled kernel for an H100."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stub.__main__ import environment


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_budgets_hold(marks):
    budgets = Path(__file__).with_name("budgets.py")
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", "-m", marks, budgets]
    subprocess.run(command, env=environment(), check=True, timeout=1100)
