import os

import pytest

from tests.ranks import FORKS

if "STUB_DRIVER" not in os.environ:
    pytest.exit("These tests run over the stub driver: make test-stub", returncode=4)
FORKS.set_forkserver_preload(["tests.stub.preload"])
