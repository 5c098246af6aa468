"""flash-linear-attention's kernels, run by Triton's interpreter, against our torch form of the scan."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_fla_scans_packed_documents_from_their_initial_states_as_the_torch_form_does():
    """In a process of its own: Triton reads its switch when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    for name in ("STUB_MAILBOX", "LD_PRELOAD"):  # over the stub, fla is hidden, or would take the GPU for real
        environment.pop(name, None)
    command = [sys.executable, "-m", "tests.support.stub.interpreted_fla"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
