"""Python imports this as it starts, so that every process over the stub is prepared, also the ranks of a command."""

import os

if "STUB_MAILBOX" in os.environ:
    from tests.support.stub import values

    values.install()
