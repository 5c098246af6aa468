"""Installing as a user would: into a clean environment, away from the checkout. It installs the last commit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ds_tp

pytestmark = [pytest.mark.slow, pytest.mark.separate]
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, timeout=1800, **options
    ).stdout


@pytest.mark.parametrize(("source", "activated"), [("wheel", False), ("git", True)])
def test_the_demo_runs_from_an_install(tmp_path, source, activated):
    bin_dir, target = tmp_path / "env/bin", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", bin_dir.parent)
    if source == "wheel":
        run(bin_dir / "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, target)
        (target,) = tmp_path.glob("*.whl")
    run(bin_dir / "pip", "install", "-q", "-c", ROOT / "constraints.txt", target)
    assert list(bin_dir.parent.glob("lib/*/site-packages/ds_tp/py.typed"))
    env = {"PATH": f"{bin_dir}:{os.defpath}" if activated else os.defpath, "HOME": str(tmp_path)}
    command = "ds-tp" if activated else bin_dir / "ds-tp"
    assert run(command, "--version", env=env) == f"ds-tp {ds_tp.__version__}\n"
    assert "at step 30" in run(command, "demo", env=env, cwd=tmp_path)
