"""One script, run by a stock trainer in one process and by the mixin on four ranks."""

import os
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ds_tp
from ds_tp.engine.workarounds import without_shared_memory_op
from tests.support.ranks import Pool
from tests.support.tiny import SHAPE, relative_error, reuse_groups, tiny_model

RANKS, ROWS = 4, 13


# Not the shared ranks: a trainer changes its process's seeds and Accelerate's state.
PARALLEL, STOCK = Pool(), Pool()
_STOCK_RUNS = {}
# A step of 8 rows, so an epoch ends with a shorter one, whose last micro-batch has one row.
# With a large epsilon, Adam does not magnify rounding.
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "lr_scheduler_type": "cosine",
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
TP_CP = {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}
TP_DP, CP_DP = {"tp": 2}, {"cp": 2}
# Before the first step, DPO's margins are 0 but for rounding, and their signs mean nothing.
SIGNS = ("rewards/accuracies",)
ANSWERS = dict.fromkeys(("SFTTrainer", "KTOTrainer"), ("completion",))
ANSWERS |= dict.fromkeys(("DPOTrainer", "RewardTrainer"), ("chosen", "rejected"))
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def save_model(folder, **fields):
    tiny_model(**fields).save_pretrained(folder)
    tiny_model(seed=1, **fields).save_pretrained(folder / "reference")
    names = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(3, SHAPE["vocab_size"]))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    return folder


def texts(seed, count=ROWS):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    rows = (torch.randint(3, SHAPE["vocab_size"], (length,), generator=generator).tolist() for length in lengths)
    return ["".join(f" w{token}" for token in row) for row in rows]


@dataclass(frozen=True)
class Script:
    """Batch sizes are those of the one process; the dp ranks share them out."""

    model: Path
    kind: str = "Trainer"
    arguments: dict = field(default_factory=dict)
    padding_side: str = "right"
    lora: dict | None = None
    wraps_model: bool = False  # in a PeftModel, where TRL would take a peft_config
    by_name: bool = False  # the trainer loads the model, or `ds_tp.from_pretrained` does for one that is wrapped
    stays_unread: bool = False  # saving the first adapter would read all of rank 0's weights
    resume: Path | None = None
    extras: object = None  # a function from the model to further arguments of the trainer
    methods: type | None = None  # a class of the script's own methods for the trainer
    rows: tuple = (ROWS, 5)  # to train on, and to evaluate

    def without_deepspeed(self):
        return replace(self, arguments={key: value for key, value in self.arguments.items() if key not in zero(0)})

    def changed(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)


def build(script, output, layout=None):
    """A stock trainer if there is no layout."""
    # With ZeRO-3, loading a model starts DeepSpeed. A rank that is killed as it builds this op leaves a lock behind.
    with without_shared_memory_op():
        return _build(script, output, layout)


def _build(script, output, layout):
    os.environ["CI"] = "1"  # TRL sends no telemetry
    import transformers
    from accelerate.state import GradientState

    GradientState._reset_state()  # an earlier case may have raised in the middle of a loader
    transformers.logging.disable_progress_bar()
    settings = ARGUMENTS | {"output_dir": str(output)} | script.arguments
    library, config = transformers, "TrainingArguments"
    if script.kind != "Trainer":
        import trl as library

        config = script.kind.replace("Trainer", "Config")
    trainer, options = getattr(library, script.kind), {}
    if layout is None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        settings["use_cpu"] = True
        os.environ["USE_HUB_KERNELS"] = "0"  # where there is a GPU, the stock trainer would download some
    else:
        reuse_groups()
        trainer = type("Parallel", (ds_tp.ParallelTrainerMixin, trainer), {})
        options["parallelism"], dp = ds_tp.ParallelismConfig(**layout), dp_of(layout)
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            assert settings[name] % dp == 0
            settings[name] //= dp
    trainer = type("Scripted", (script.methods, trainer), {}) if script.methods else trainer
    args = getattr(library, config)(**settings)
    tokenizer = AutoTokenizer.from_pretrained(script.model, padding_side=script.padding_side)
    if script.by_name and not script.wraps_model and (layout is not None or script.kind != "Trainer"):
        model = str(script.model)
    else:
        has_tower = hasattr(transformers.AutoConfig.from_pretrained(script.model), "vision_config")
        auto_class = transformers.AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        model = (ds_tp if script.by_name and layout is not None else auto_class).from_pretrained(script.model)
    if script.lora is not None:
        import peft

        options["peft_config"] = peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | script.lora)
        if script.wraps_model:
            torch.manual_seed(0)
            model = peft.get_peft_model(model, options.pop("peft_config"))
    options |= {"model": model} | _data(script, tokenizer) | (script.extras(model) if script.extras else {})
    return trainer(args=args, **{"processing_class": tokenizer} | options)


def _data(script, tokenizer):
    if script.kind == "Trainer":
        from transformers import DataCollatorForLanguageModeling

        train, held_out = ([dict(tokenizer(text)) for text in rows] for rows in map(texts, (0, 1), script.rows))
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return {"train_dataset": train, "eval_dataset": held_out, "data_collator": collator}
    from datasets import Dataset

    def dataset(first_seed, rows):
        columns = enumerate(("prompt", *ANSWERS.get(script.kind, ())), first_seed)
        labels = {"label": [row % 3 > 0 for row in range(rows)]} if script.kind == "KTOTrainer" else {}
        teachers = {"teacher_id": ["ab"[row % 3 > 0] for row in range(rows)]} if "Distil" in script.kind else {}
        return Dataset.from_dict({name: texts(seed, rows) for seed, name in columns} | labels | teachers)

    return {"train_dataset": dataset(0, script.rows[0]), "eval_dataset": dataset(10, script.rows[1])}


def _run(script, output, layout):
    trainer = build(script, output, layout)
    if script.lora is not None and trainer.is_world_process_zero():
        model = deepcopy(trainer.model) if script.stays_unread else trainer.model
        model.save_pretrained(output / "first", selected_adapters=["default"])
    trainer.train(resume_from_checkpoint=script.resume and str(script.resume))
    trainer.evaluate()
    trainer.save_model()
    return trainer.state.log_history


@dataclass(frozen=True)
class Run:
    folder: Path
    log: list
    start: Path

    def column(self, name):
        return [row[name] for row in self.log if name in row]

    def updates(self):
        before, after = (weights_in(folder) for folder in (self.start, self.folder))
        assert before.keys() == after.keys()
        return {name: after[name].float() - before[name] for name in before}


def weights_in(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def run(script, folder, layout=None):
    if layout is not None:
        return _new_run(script, folder, layout)
    if (key := repr(script)) not in _STOCK_RUNS:
        _STOCK_RUNS[key] = _new_run(script, folder, None)
    return _STOCK_RUNS[key]


def _new_run(script, folder, layout):
    output = Path(tempfile.mkdtemp(dir=folder))
    pool, ranks = (STOCK, 1) if layout is None else (PARALLEL, RANKS)
    log = pool.run(ranks, _run, script, output, layout)[0]
    return Run(output, log, script.model if script.lora is None else output / "first")


def assert_alike(actual, expected, tolerance=1e-4, ignoring=()):
    """In all that the stock trainer logs but its timings, and in the update of every saved weight."""
    timings = ("runtime", "per_second", "preparation_time", "step_time", *ignoring)
    names = {name for row in expected.log for name in row if not name.endswith(timings)}
    assert {"loss", "grad_norm", "learning_rate", "eval_loss"} <= names | set(ignoring)
    for name in sorted(names):
        values, wanted = actual.column(name), expected.column(name)
        assert values == pytest.approx(wanted, rel=tolerance, abs=tolerance / 100), (name, values, wanted)
    updates, wanted = actual.updates(), expected.updates()
    assert updates.keys() == wanted.keys()
    frozen = {name for name, update in wanted.items() if not update.any()}
    assert not any(updates[name].any() for name in frozen)
    errors = {name: relative_error(updates[name], wanted[name]) for name in wanted.keys() - frozen}
    assert max(errors.values()) < tolerance, errors


def assert_exact(script, folder, layout, tolerance=1e-4, ignoring=(), stock=None):
    parallel = run(script, folder, layout)
    assert_alike(parallel, run((stock or script).without_deepspeed(), folder), tolerance, ignoring)
    return parallel


def dp_of(layout):
    return max(RANKS // (layout.get("tp", 1) * layout.get("cp", 1)), 1)


def zero(stage, **others):
    # With DeepSpeed's defaults, ZeRO-3 would leave a small model gathered.
    limits = ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
    partitioning = {"stage": stage, **dict.fromkeys(limits if stage == 3 else (), 0)}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": partitioning, **others}
    return {"deepspeed": config, "use_cpu": True}


def resumed(script, earlier, step):
    return replace(script, resume=earlier.folder / f"checkpoint-{step}")
