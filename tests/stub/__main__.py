"""Run Python over the stub driver: `python -m tests.stub -m ds_tp train run.yaml`. Its child processes are too."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.stub import library

_STARTUP = Path(library.__file__).with_name("startup")


def environment(mailbox=None):
    """The variables that put a new process on the stub. With a folder for NCCL's messages, tensors have values."""
    library.build()
    variables = {name: value for name, value in os.environ.items() if name not in _with_values("")}
    variables |= {"LD_PRELOAD": str(library.LIBRARY), "TRITON_LIBCUDA_PATH": str(library.LIBRARY.parent)}
    variables |= {"STUB_DRIVER": "1", "DS_ACCELERATOR": "cuda", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (_STARTUP, Path(__file__).parents[2])))
    return variables | (_with_values(mailbox) if mailbox else {})


def _with_values(mailbox):
    # Triton's kernels would be launched and not run, so the compiler's formulas run as they are written.
    return {"STUB_MAILBOX": mailbox, "TORCH_COMPILE_DISABLE": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, add_help=False)
    parser.add_argument("--no-values", action="store_true", help="only count, so that a model of any size fits")
    args, python_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="stub-nccl-") as mailbox:
        variables = environment(None if args.no_values else mailbox)
        return subprocess.run([sys.executable, *python_arguments], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
