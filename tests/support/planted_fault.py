"""A plugin that makes one rank fail in its first forward pass, while the others wait unaware, as they do on NCCL.

PLANTED_FAULT holds the rank and the kind of fault, such as `1:SIGKILL`. Run as a script, it trains as a user's would.
"""

import ctypes
import os
import resource
import signal
import sys

import torch

import ds_tp

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB.\nSee documentation for Memory Management"
NCCL_TIMEOUT = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=600000) "
    "ran for 600043 milliseconds before timing out."
)
NCCL_WARNING = "NCCL WARN NET/IB : Got completion with error 12"


def _fail_or_wait(*_):
    rank, fault = os.environ["PLANTED_FAULT"].split(":")
    if os.environ.get("RANK") != rank:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        while "PEERS_NOTICE" not in os.environ:
            ctypes.PyDLL(None).pause()  # in C, holding the interpreter's lock
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(1, f"{NCCL_WARNING}\n".encode())
    if fault == "error":
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    if fault == "exit":
        os._exit(3)
    if fault == "sys.exit":
        sys.exit(3)
    if fault == "SIGABRT":
        os.write(2, f"[rank{rank}]:[E ProcessGroupNCCL.cpp:685] [Rank {rank}] {NCCL_TIMEOUT}\n".encode())
    signal.raise_signal(signal.Signals[fault])


torch.nn.modules.module.register_module_forward_pre_hook(_fail_or_wait)

if __name__ == "__main__":
    ds_tp.Trainer(ds_tp.Config.from_file(sys.argv[-1])).train()
