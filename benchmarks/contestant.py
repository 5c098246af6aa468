"""One rank of one contestant. It waits for commands, so that contestants can take turns on the same cores."""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from transformers import AutoModelForCausalLM

from benchmarks import memory
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS
from ds_tp import Trainer
from ds_tp.comm.host import tune_for_cpu


def ours(name, workload, folder, layout):
    return Trainer(workload.config(folder, name, layout)).train_step


def peer(name, workload, folder):
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    device = get_accelerator().current_device_name()
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # a long build that training never uses
        deepspeed.init_distributed()
    attention = "eager" if workload.model_type == "gemma2" else None  # SDPA would leave its soft cap out
    model = AutoModelForCausalLM.from_pretrained(folder / "model", attn_implementation=attention)
    train = PEERS[name](model.to(device).train(), workload.rows)
    batches = itertools.cycle(torch.from_numpy(np.load(folder / "tokens.npy")).view(-1, workload.rows, workload.length))
    positions = torch.arange(workload.length, device=device).repeat(workload.rows, 1)

    def step():
        tokens = next(batches).to(device)
        targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return {"loss": train(tokens, targets, positions).item()}

    return step


def main():
    name, workload, folder, layout, is_tuned = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.compile(abs)  # DeepSpeed's ZeRO loads the compiler; count that among everybody's imports
    after_imports = 0 if torch.cuda.is_available() else memory.peak_bytes()
    arguments = name, WORKLOADS[workload], Path(folder)
    step = ours(*arguments, layout) if layout else peer(*arguments)
    if is_tuned:
        tune_for_cpu()
    for command in sys.stdin:
        dist.barrier()
        start = time.perf_counter()
        if command.strip() == "step":
            reply = step()
            get_accelerator().synchronize()
            reply["seconds"] = time.perf_counter() - start
        else:
            reply = {"held": memory.held_for_backward(step), "peak": memory.peak_bytes() - after_imports}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
