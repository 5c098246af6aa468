import os
import shlex

import pytest


@pytest.fixture
def stub(tmp_path_factory, monkeypatch):
    """`stub(name, body)` puts a command on PATH. It returns a function that gives the last call's arguments."""
    folder = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def add(name, body=""):
        record = folder / f"{name}.arguments"
        (folder / name).write_text(f"#!/bin/bash\nprintf '%s\\0' \"$@\" >{shlex.quote(str(record))}\n{body}\n")
        (folder / name).chmod(0o755)
        return lambda: record.read_text().split("\0")[:-1] if record.exists() else None

    return add
