"""A job's files: its script, which is a header followed by job.sh, and the config that it will read."""

import hashlib
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.launch.slurm.allocation import Allocation
from ds_tp.launch.slurm.options import directive

_BODY = Path(__file__).with_name("job.sh")


class JobScript:
    """`options` are sbatch's, and win over ours."""

    def __init__(self, config: Config, placement: Allocation, options: Sequence[str] = ()) -> None:
        run_dir = Path(config.train.output_dir).absolute()
        if "\\" in str(run_dir):
            raise UserError(f"train.output_dir: SLURM cannot write its log under {run_dir}, which has a backslash.")
        settings = json.dumps(config.to_dict(), indent=2) + "\n"
        # Named by content, so that a later submission cannot change what a waiting job will read.
        digest = hashlib.sha256(repr((settings, placement, options)).encode()).hexdigest()
        self.path = run_dir / "slurm" / f"job-{digest[:8]}.sh"
        self.options = [
            *placement.job_options,
            f"--output={str(self.path.parent).replace('%', '%%')}/%j.out",
            "--open-mode=append",
            "--requeue",
            *options,
        ]
        variables = {
            "work_dir": Path.cwd(),
            "python": sys.executable,
            "config": self.path.with_suffix(".json"),
            "run_dir": run_dir,
            "resume": config.train.resume,
            "steps": config.train.steps,
        }
        header = ["#!/bin/bash", *map(directive, self.options), ""]
        header += [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
        header += [f"tasks=({shlex.join(placement.task_options)})", ""]
        self.text = "\n".join([*header, _BODY.read_text(encoding="utf-8")])
        self.files = {self.path.with_suffix(".json"): settings, self.path: self.text}
