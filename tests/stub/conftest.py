import os

import pytest

from tests.support.ranks import FORKS, Ranks

if "STUB_DRIVER" not in os.environ:
    pytest.exit("These tests run over the stub driver: make test-stub", returncode=4)
FORKS.set_forkserver_preload(["tests.support.stub.preload"])
# Ranks that were stopped between cases would wake to find NCCL's watchdog past its timeout.
Ranks.rest = lambda self: True
