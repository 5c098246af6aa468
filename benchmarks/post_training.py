"""GRPO and distillation under `ParallelTrainerMixin`, against TRL's own trainers."""

import argparse
import os
import tempfile
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", CI="1")  # with CI set, TRL sends no telemetry

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import ds_tp
from benchmarks import memory
from benchmarks.mixin import MIB, TP, KeptRanks, Stopwatch
from benchmarks.workloads import WORKLOADS
from ds_tp.engine.mpu import world_size
from ds_tp.engine.workarounds import without_shared_memory_op
from tests.support.ranks import Pool

GROUP = 4
ZERO_3 = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": {"stage": 3}}


class ParallelGRPOTrainer(ds_tp.ParallelTrainerMixin, trl.GRPOTrainer):
    pass


class ParallelDistillationTrainer(ds_tp.ParallelTrainerMixin, trl.DistillationTrainer):
    pass


def reward(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def common(workload, folder, prompt_length):
    """The trainers' arguments and their config's, for prompts of random tokens."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(workload.vocab)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    rows = np.load(folder / "tokens.npy").reshape(-1, workload.length)[:16, :prompt_length]
    prompts = Dataset.from_dict({"prompt": [" ".join(map(str, row)) for row in rows]})
    settings = {"output_dir": str(folder / "trainer"), "save_strategy": "no", "disable_tqdm": True, "max_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    return {"model": str(folder / "model"), "train_dataset": prompts, "processing_class": tokenizer}, settings


def grpo(workload, folder, layout):
    """Each step generates the second half of a group of rows. With no layout, ZeRO-3 divides them over two ranks."""
    half = workload.length // 2
    given, settings = common(workload, folder, half)
    settings |= {"num_generations": GROUP, "max_completion_length": half}
    settings["generation_kwargs"] = {"min_new_tokens": half, "use_cache": True}
    if not layout:
        args = trl.GRPOConfig(**settings, per_device_train_batch_size=GROUP // 2, deepspeed=ZERO_3)
        return trl.GRPOTrainer(reward_funcs=reward, args=args, **given)
    args = trl.GRPOConfig(**settings, per_device_train_batch_size=GROUP)
    return ParallelGRPOTrainer(reward_funcs=reward, args=args, parallelism=ds_tp.ParallelismConfig(**layout), **given)


def distillation(workload, folder, layout):
    """All but the first tokens are a fixed completion, so that the step is the loss and its backward pass."""
    for name in () if layout else ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    given, settings = common(workload, folder, 8)
    given["args"] = trl.DistillationConfig(**settings, per_device_train_batch_size=workload.rows, beta=0.5)
    given |= {"parallelism": ds_tp.ParallelismConfig(**layout)} if layout else {}
    kind = ParallelDistillationTrainer if layout else trl.DistillationTrainer
    trainer, completion = (
        kind(teacher_model=given["model"], **given),
        np.load(folder / "tokens.npy")[8 : workload.length],
    )
    trainer._generate_single_turn = lambda prompts, *_: [completion.tolist()] * len(prompts)
    return trainer


@cache
def _this_rank():
    return {}


def start(build, workload, folder, layout):
    transformers.logging.disable_progress_bar()
    with without_shared_memory_op():
        trainer, stopwatch = build(workload, folder, layout), Stopwatch()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(stopwatch)
    _this_rank().update(trainer=trainer, stopwatch=stopwatch)


def step_seconds(steps):
    """Train once, as the stock trainer builds a new engine each time. Returns the times of all steps but the first."""
    trainer = _this_rank()["trainer"]
    trainer.args.max_steps = steps + 1
    with without_shared_memory_op():
        trainer.train()
    assert trainer.args.world_size == world_size() and trainer.is_deepspeed_enabled == bool(trainer.args.deepspeed)
    return [end - begin for begin, end in pairwise(_this_rank()["stopwatch"].marks[1:])]


def step_bytes():
    """What one more micro-batch holds when backward begins, and the peak of its tensors. Neither counts the weights."""
    trainer = _this_rank()["trainer"]
    batch, model = next(iter(trainer.get_train_dataloader())), trainer.model_wrapped
    trainer.accelerator.gradient_state._set_sync_gradients(False)  # no update follows

    def step():
        trainer.training_step(model, batch, None)

    held = memory.held_for_backward(step)
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return held, np.cumsum([each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())]).max()


def compare(name, workload, build, entries, steps):
    """`entries` has each trainer's ranks and layout. Ratios are the first one's over the second one's."""
    rows = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = workload.save(Path(temporary))
        for entry, (ranks, layout) in entries.items():
            pool = Pool(KeptRanks)
            try:
                pool.run(ranks, start, build, workload, folder, layout, timeout=900)
                seconds = np.max(pool.run(ranks, step_seconds, steps, timeout=3600), axis=0)
                held, peak = np.max(pool.run(ranks, step_bytes, timeout=900), axis=0) / MIB
            finally:
                pool.close()
            rows[entry] = GROUP * workload.length / median(seconds) if steps else np.nan, held, peak
    print(f"\n{name}\n\n| trainer | tokens/s | held per rank, MiB | peak of a step per rank, MiB |\n|---|--:|--:|--:|")
    for entry, figures in rows.items():
        print("| {} | {:.0f} | {:.0f} | {:.0f} |".format(entry, *figures).replace("nan", ""))
    print("| ratio | {:.2f} | {:.2f} | {:.2f} |".format(*np.divide(*rows.values())).replace("nan", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", action="append", choices=["grpo", "distillation"])
    parser.add_argument("--steps", type=int, default=5, help="the steps of GRPO to time")
    parser.add_argument("--length", type=int, help="the tokens in a row, in place of the workload's")
    args = parser.parse_args()
    wide, long = (each._replace(length=args.length or each.length) for each in map(WORKLOADS.get, ("wide", "long")))
    if "grpo" in (args.trainer or ["grpo"]):
        entries = {"the mixin, tp 2": (2, TP), "TRL, ZeRO-3": (2, None)}
        compare("GRPO on wide", wide, grpo, entries, args.steps)
    if "distillation" in (args.trainer or ["distillation"]):
        entries = {"the mixin, tp 2 x cp 2": (4, TP | {"cp": 2}), "TRL, one process": (1, None)}
        compare("Distillation on long", long, distillation, entries, steps=0)


if __name__ == "__main__":
    main()
