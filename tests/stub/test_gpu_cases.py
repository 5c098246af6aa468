"""The cases of `make test-gpu`, at tiny sizes."""

import re

import pytest

from tests.gpu import cases
from tests.gpu.__main__ import all_cases
from tests.support.ranks import SHARED

# Each of these repeats what other cases reach, and `make sweep` runs it.
SWEPT = re.compile(
    r"ZeRO-[012]$|one gather|skips hops|ep over tp x dp|(flash|efficient), cp 1|recurrence, tp x cp|command train"
    r"|tiles, ep|indexed attention|Llama 4|Mamba-2|KDA|delta net, cp 1|packed (fp8|mxfp4)|images (mistral3|qwen3_5)"
)
CASES = [
    pytest.param(*case[1:3], case[3:], id=case[0], marks=[pytest.mark.slow] if SWEPT.search(case[0]) else [])
    for case in all_cases()
    if case[2] is not cases.elementwise  # compiled kernels have no values here; `make test` checks them on a CPU
]


@pytest.mark.parametrize(("world_size", "function", "arguments"), CASES)
def test_a_gpu_case(tmp_path, world_size, function, arguments):
    SHARED.run(world_size, function, tmp_path, cases.TINY, *arguments, timeout=300)
