"""The budgets of `make bench-counts`. Counting them also builds every compiled kernel for an H100."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stub.__main__ import environment


@pytest.mark.timeout(1200)
def test_the_budgets_hold():
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", Path(__file__).with_name("budgets.py")]
    subprocess.run(command, env=environment(), check=True, timeout=1100)
