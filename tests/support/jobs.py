"""Whole jobs for tests: a real launcher and its ranks, all forked from the ranks' server, so that none starts cold."""

import base64
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile

import psutil

from tests.support.ranks import FORKS, free_port
from tests.support.waiting import wait_until

DEADLINE_SECONDS = 120
_REAL_POPEN = subprocess.Popen


def _run_python(arguments):
    """Do what `python ARGUMENTS` does, to the end of the process."""
    is_module, status = arguments[0] == "-m", 0
    sys.argv = list(arguments[is_module:])
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    finally:
        os._exit(status)  # a job's streams are line-buffered


class _ForkedPopen(_REAL_POPEN):
    """Forks where a launcher would start `python -u ...`."""

    def __init__(self, args, **options):
        self._options = options
        super().__init__(args, **options)

    def _execute_child(self, args, *rest):
        if list(args[:2]) != [sys.executable, "-u"]:
            return super()._execute_child(args, *rest)
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return None
        subprocess.Popen = _REAL_POPEN
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        if self._options.get("start_new_session"):
            os.setsid()
        if stderr := self._options.get("stderr"):
            os.dup2(stderr.fileno(), 2)
        self._options.get("preexec_fn", lambda: None)()
        os.environ.update(self._options["env"])
        _run_python(args[2:])


def _job_main(arguments, output, variables, absent):
    os.setsid()
    os.chdir(output.parent)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for number, stream in enumerate((sys.stdout, sys.stderr), 1):
        os.dup2(descriptor, number)
        stream.reconfigure(line_buffering=True)
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.modules.update(dict.fromkeys(absent))
    subprocess.Popen = _ForkedPopen
    _run_python(arguments)


class Job:
    """`python ARGUMENTS`, in the folder of `output`, which takes both streams. `absent` modules cannot be imported."""

    def __init__(self, output, *arguments, absent=(), **variables):
        self.output, self._older = output, set(psutil.process_iter())
        output.write_text("")
        variables = variables | {"TMPDIR": str(output.parent)}
        self.launcher = FORKS.Process(target=_job_main, args=([*map(str, arguments)], output, variables, absent))
        self.launcher.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            process.kill()

    def processes(self):
        """Those that hold the job's output open: the launcher, its ranks and their monitors."""
        newer = (process for process in psutil.process_iter() if process not in self._older)
        return [process for process in newer if _holds(process.pid, self.output)]

    def finish(self):
        """The exit status and the lines of output, once no process of the job is left."""
        self.launcher.join(DEADLINE_SECONDS)
        wait_until(lambda: not self.processes(), f"the end of the job that writes {self.output}", DEADLINE_SECONDS, 0.1)
        return self.launcher.exitcode, self.output.read_text().splitlines()


def _holds(pid, path):
    try:
        return any(file.path == str(path) for file in psutil.Process(pid).open_files())
    except psutil.Error:
        return False


def deepspeed_launchers(nodes, ranks_per_node):
    """The arguments for each node's launcher, as the `deepspeed` command would make them."""
    world = {f"node{node}": list(range(ranks_per_node)) for node in range(nodes)}
    shared = [f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}"]
    shared.append(f"--master_port={free_port()}")
    return [["-m", "deepspeed.launcher.launch", *shared, f"--node_rank={node}"] for node in range(nodes)]
