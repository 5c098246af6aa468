"""Small models, data and runs that the tests share."""

import json
import pickle
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from transformers import AutoConfig, AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.reading import stored_tensors
from ds_tp.checkpoint.rotation import candidates
from ds_tp.comm import topology
from ds_tp.sharding.placement import Box
from tests.support.ranks import SHARED

SHAPE = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,
}


def tiny_model(seed=0, **fields):
    """An untouched transformers model, with norms and biases moved off their defaults."""
    stored, random_state = _pickled_model(seed, json.dumps(SHAPE | fields))
    torch.set_rng_state(random_state)
    return pickle.loads(stored)


@cache
def _pickled_model(seed, fields):
    fields = json.loads(fields)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(fields.pop("model_type"), **fields))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return pickle.dumps(model), torch.get_rng_state()


def random_samples(rows, length, seed=0, vocab=101, documents=None, masked=0.0):
    """`documents` is a list of lengths for every row, or the chance that a token starts a document."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(vocab, (rows, length), generator=generator)
    labels = input_ids.masked_fill(torch.rand(rows, length, generator=generator) < masked, -100)
    if isinstance(documents, list):
        position_ids = torch.cat([torch.arange(size) for size in documents]).repeat(rows, 1)
    else:
        at = torch.arange(length).repeat(rows, 1)
        starts = torch.rand(rows, length, generator=generator) < (documents or 0)
        position_ids = at - (at * starts).cummax(1).values
    return {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}


def context_for(layout):
    return ds_tp.ParallelContext(*(layout.get(axis, 1) for axis in ("tp", "pp", "dp", "cp")), timeout_seconds=120)


def shared_context(layout):
    """For ranks that run many cases."""
    reuse_groups()
    return context_for(layout)


class _OnSharedDevice(dist.ProcessGroupGloo):
    """A gloo group on the world's device. Each further device has a thread that wakes a hundred times a second."""

    def __init__(self, store, rank, size, timeout, **_):
        options = self._Options()
        options._devices = dist.group.WORLD._get_backend(torch.device("cpu")).options._devices
        options._timeout = timeout
        super().__init__(store, rank, size, options)


@cache
def reuse_groups():
    """Groups are never freed, so from now on this process makes each only once."""
    split_world, made = topology._split_world, {}

    def split_once(*arguments):
        if (key := repr(arguments)) not in made:
            with mock.patch.object(c10d, "ProcessGroupGloo", _OnSharedDevice):
                made[key] = split_world(*arguments)
        return made[key]

    topology._split_world = split_once


def world_of(layout):
    return ds_tp.ParallelismConfig(**layout).world_size


def deepspeed_config(zero=0, micro=2, accumulation=2, clip=0.5, **others):
    # With DeepSpeed's defaults, ZeRO-3 would leave a small model gathered.
    limits = ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
    stage3 = dict.fromkeys(limits if zero == 3 else (), 0)
    return {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": zero, **stage3},
        **others,
    }


def make_workspace(folder, rows=64, length=24, **fields):
    """Save a tiny model and a packed, partly masked corpus under `folder`."""
    tiny_model(**fields).save_pretrained(folder / "model")
    samples = random_samples(rows, length, vocab=(SHAPE | fields)["vocab_size"], documents=0.1, masked=0.2)
    lines = [json.dumps({name: field[row].tolist() for name, field in samples.items()}) for row in range(rows)]
    (folder / "data.jsonl").write_text("\n".join(lines))
    return folder


def run_config(workspace, output, layout=None, zero=0, steps=3, **changes):
    """A config for `make_workspace`'s files. `changes` has dotted keys."""
    micro = 2 if (layout or {}).get("dp", 1) > 1 else 4
    settings = deepspeed_config(zero, micro, train_batch_size=8, optimizer={"type": "AdamW", "params": {"lr": 1e-2}})
    del settings["gradient_accumulation_steps"]
    config = ds_tp.Config(
        model={"name_or_path": workspace / "model"},
        data={"path": workspace / "data.jsonl", "seq_len": 24, "cache_dir": workspace / "cache"},
        train={"steps": steps, "output_dir": output, "timeout_seconds": 120},
        parallelism=layout or {},
        deepspeed=settings,
        wandb={"mode": "disabled"},
    )
    return config.updated(changes)


def train(config):
    ds_tp.Trainer(config).train()


def read_metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def _train_on_shared_ranks(config):
    reuse_groups()
    train(config)


def train_on_ranks(config):
    """Train in the config's layout, and return the run's metrics."""
    SHARED.run(config.parallelism.world_size, _train_on_shared_ranks, config)
    return read_metrics(config.train.output_dir)


def stored(run_dir, kind="weights"):
    """The whole tensors of a run's newest checkpoint."""
    checkpoint = candidates(Path(run_dir))[-1]
    source = stored_tensors(checkpoint, read_manifest(checkpoint), kind)
    return {name: source.read(name, shape, Box.full(shape)).view(shape) for name, shape in source.shapes.items()}


def read_rows(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def train_untouched(workspace, steps, make_optimizer, clip=0.5, batch_size=8):
    """transformers and torch alone, on unshuffled samples: the losses, the gradient norms and the last weights."""
    model = AutoModelForCausalLM.from_pretrained(workspace / "model").train()
    optimizer, rows, losses, norms = make_optimizer(model.parameters()), read_rows(workspace / "data.jsonl"), [], []
    for step in range(steps):
        indices = torch.arange(step * batch_size, (step + 1) * batch_size) % len(rows["input_ids"])
        batch = {name: field[indices] for name, field in rows.items()}
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
        loss = model(**batch, use_cache=False).loss  # transformers finds the documents from the positions
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
    return losses, norms, {name: parameter.detach() for name, parameter in model.named_parameters()}


def column(rows, key):
    return [row[key] for row in rows]


def describe(value):
    """A test id for a layout."""
    return "-".join(f"{key}={item}" for key, item in value.items()) or "alone" if isinstance(value, dict) else None
