"""Real ranks for tests. They fork from a server that has the imports loaded, so a fresh set starts in a moment."""

import contextlib
import io
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import psutil

MOST_THREADS, MOST_BYTES = 80, 2**30
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(pipe, environment):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # or a DataLoader's workers would start another server
    os.setpgid(0, 0)  # the kernel hangs up on a whole group that is orphaned while one of its members is stopped
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # less spinning in gloo's threads
    with contextlib.suppress(EOFError):
        while True:  # until it is killed: a rank that left early would break its peers' last collective
            task = pipe.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(task)
                outcome = True, function(*args, **kwargs)
            except BaseException:
                outcome = False, traceback.format_exc()
            pipe.send_bytes(pickle.dumps(outcome))  # plain pickle: tensors must outlive this process
    os._exit(0)


class Ranks:
    """`function(*args)` running on `world_size` ranks, for tests that signal or kill them. More can follow it."""

    start_method = FORKS

    def __init__(self, world_size, function, *args, **kwargs):
        shared = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes, self._pipes = [], []
        for rank in range(world_size):
            ours, theirs = self.start_method.Pipe()
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_SIZE": str(world_size)}
            self.processes.append(self.start_method.Process(target=_rank_main, args=(theirs, environment)))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        self.submit(function, *args, **kwargs)

    def submit(self, function, *args, **kwargs):
        task = pickle.dumps((function, args, kwargs))
        for pipe in self._pipes:
            pipe.send_bytes(task)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def rest(self):
        """Stop the ranks until `wake`, unless they are worn out. Gloo's threads never end, and engines leak."""
        for process in self.processes:
            os.kill(process.pid, signal.SIGSTOP)
        first = psutil.Process(self.processes[0].pid)
        return first.num_threads() < MOST_THREADS and first.memory_info().rss < MOST_BYTES

    def wake(self):
        for process in self.processes:
            os.kill(process.pid, signal.SIGCONT)

    def any_finished(self):
        return bool(wait(self._pipes, 0))

    def results(self, timeout=180):
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} did not finish in {timeout} s"
            for pipe in ready:
                succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert succeeded, f"rank {self._pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in self._pipes]


class Pool:
    """One set of ranks for each world size, kept from case to case. A set on which a case failed is replaced."""

    def __init__(self, kind=Ranks):
        self._kind, self._sets = kind, {}

    def run(self, world_size, function, *args, timeout=180, **kwargs):
        if ranks := self._sets.pop(world_size, None):
            ranks.wake()
            ranks.submit(function, *args, **kwargs)
        else:
            ranks = self._kind(world_size, function, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(ranks)
            results = ranks.results(timeout)
            if ranks.rest():
                self._sets[world_size] = ranks
                stack.pop_all()
        return results

    def close(self):
        while self._sets:
            self._sets.popitem()[1].close()


SHARED = Pool()
"""For cases that leave their process as they found it."""


def run_ranks(world_size, function, *args, timeout=180, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`, which must be a module-level function."""
    with Ranks(world_size, function, *args, **kwargs) as ranks:
        return ranks.results(timeout)


def run_as_main(target, arguments, folder="."):
    """Run a module or a script on this rank, as a launcher would, and return what it printed."""
    os.chdir(folder)
    sys.argv = [target, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        (runpy.run_path if target.endswith(".py") else runpy.run_module)(target, run_name="__main__")
    return output.getvalue()
