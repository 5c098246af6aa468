"""The cases of `make test-gpu`, at tiny sizes."""

import pytest

from tests.gpu import cases
from tests.gpu.__main__ import all_cases
from tests.ranks import SHARED

# The compiled kernels have no values here. test_budgets.py builds them, and `make test` checks them on a CPU.
CASES = [case for case in all_cases() if case[2] is not cases.elementwise]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_gpu_case(tmp_path, case):
    _, world_size, function, *arguments = case
    SHARED.run(world_size, function, tmp_path, cases.TINY, *arguments, timeout=100)
