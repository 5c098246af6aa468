"""SmolLM2-135M on real text, through the real commands."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import ds_tp
from ds_tp.cli import main
from ds_tp.data import demo_text
from ds_tp.models.reference import per_document_loss
from ds_tp.training.inputs import load_inputs
from ds_tp.training.samples import step_order
from tests.support.generating import job_for, printed
from tests.support.quantized import import_bitsandbytes
from tests.support.ranks import free_port, run_ranks
from tests.support.tiny import read_metrics, train
from tests.support.wandb_file import read_run

pytestmark = [pytest.mark.slow, pytest.mark.separate]
MODEL = "HuggingFaceTB/SmolLM2-135M"
CONFIG = Path(__file__).parents[2] / "configs/smollm2-135m.yaml"


def command(name, *arguments):
    subprocess.run([Path(sys.executable).with_name(name), *map(str, arguments)], check=True, timeout=1800)


def test_it_fine_tunes_at_tp_3_and_cp_2(tmp_path):
    text, run, out = tmp_path / "text.txt", tmp_path / "run", tmp_path / "out"
    text.write_text(demo_text(), encoding="utf-8")
    changes = (
        f"data.path={text}",
        "data.shuffle=false",
        f"train.output_dir={run}",
        "train.steps=4",
        "wandb.mode=offline",
    )
    launcher = "--num_gpus", 6, "--master_port", free_port(), "--module", "ds_tp.train"
    command("deepspeed", *launcher, "--config-file", CONFIG, *changes)
    command("ds-tp", "export", run, out)

    ids = torch.tensor(AutoTokenizer.from_pretrained(out)(demo_text()[:9000]).input_ids[:512]).view(2, 256)
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss.item()
        for name in (MODEL, out)
    )
    print(f"\nFirst loss {read_metrics(run)[0]['loss']:.7f}, transformers' {before:.7f}, the export's {after:.4f}")
    assert read_metrics(run)[0]["loss"] == pytest.approx(before, rel=1e-5)
    assert after < before
    assert all(row[f"comm/{axis}/bytes"] > 0 for row in read_run(run)[1] for axis in ("tp", "cp", "dp"))


def test_tuned_on_chats_and_exported_it_ends_its_answer_by_itself(tmp_path):
    answers = {"Is ice cold?": "Yes.", "Is fire cold?": "No.", "Is snow white?": "Yes.", "Can pigs fly?": "No."}
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    config = ds_tp.Config(
        model={"name_or_path": MODEL, "tokenizer": f"{MODEL}-Instruct"},
        data={"path": tmp_path / "chats.jsonl", "seq_len": 48, "pack": False, "cache_dir": tmp_path / "cache"},
        train={"steps": 12, "output_dir": tmp_path / "run"},
        deepspeed={"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}}},
        wandb={"mode": "disabled"},
    )
    run_ranks(1, train, config, timeout=1800)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**prompt, max_new_tokens=20)
    answer = output[0, prompt["input_ids"].numel() :].tolist()
    assert tokenizer.decode(answer) in ("Yes.<|im_end|>", "No.<|im_end|>")
    job = job_for(tmp_path / "run", "--chat", "--prompt=Is ice cold?", "--max-new-tokens=20", "--json")
    assert json.loads(run_ranks(1, printed, job, timeout=600)[0])["token_ids"] == answer


def paragraphs_file(tmp_path):
    file = tmp_path / "paragraphs.jsonl"
    paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    file.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs[:500]))
    return file


def test_it_passes_verify_at_tp_2_and_cp_2_with_packed_documents(tmp_path):
    command("ds-tp", "verify", CONFIG, "--tp", 2, "--cp", 2, f"data.path={paragraphs_file(tmp_path)}")


def test_it_fine_tunes_through_the_nccl_branches_and_the_fast_kernels_as_one_process_does(tmp_path):
    changes = [f"data.path={paragraphs_file(tmp_path)}", f"train.output_dir={tmp_path / 'run'}", "wandb.mode=disabled"]
    changes += ["parallelism.tp=2", "parallelism.cp=2", "train.compile=true", "train.steps=3"]
    changes += ["deepspeed.train_micro_batch_size_per_gpu=2"]
    launcher = "--num_gpus", 4, "--master_port", free_port(), "--module", "tests.support.nccl.train"
    command("deepspeed", *launcher, "--config-file", CONFIG, "--no-save", *changes)

    config = ds_tp.Config.from_file(CONFIG, changes).resolved()
    dataset, model = load_inputs(config).dataset, AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), **config.deepspeed["optimizer"]["params"])
    rows = read_metrics(tmp_path / "run")
    assert len(rows) == 3
    for row in rows:
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = row["lr"]
        loss = per_document_loss(model.train(), dataset.read(step_order(config, dataset, row["step"]))).item()
        norm = torch.stack([parameter.grad.double().norm() for parameter in model.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), config.deepspeed["gradient_clipping"], norm.float())
        optimizer.step()
        print(f"step {row['step']}: loss {row['loss']:.7f} and {loss:.7f}, norm {row['grad_norm']:.6f} and {norm:.6f}")
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss, norm.item()), rel=1e-4)


def gpt2_config(folder):
    (folder / "text.txt").write_text(demo_text()[:20_000], encoding="utf-8")
    config = {
        "model": {"name_or_path": "openai-community/gpt2"},
        "data": {"path": str(folder / "text.txt"), "seq_len": 48, "shuffle": False, "cache_dir": str(folder / "cache")},
        "train": {"steps": 3, "output_dir": str(folder / "run")},
        "deepspeed": {"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}},
        "wandb": {"mode": "disabled"},
    }
    (folder / "gpt2.json").write_text(json.dumps(config))
    return folder / "gpt2.json"


def test_gpt2_fine_tunes_as_it_downloads(tmp_path):
    command("ds-tp", "train", gpt2_config(tmp_path), "--tp", 2, "--tp-mode", "reduce_scatter")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out")(demo_text()[:2000]).input_ids[:48]])
    before, after = (
        AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
        for name in ("openai-community/gpt2", tmp_path / "out")
    )
    print(f"\nThe loss of the first sample was {before:.4f}, and is {after:.4f} in the export.")
    assert after < before


@pytest.mark.parametrize("layout", ["--tp 2 --cp 2 --tp-mode reduce_scatter", "--pp 2"])
def test_gpt2_without_dropout_equals_one_process(tmp_path, layout):
    command("ds-tp", "verify", gpt2_config(tmp_path), *layout.split(), "--steps", 1, "--tolerance", 1e-4)


def on_the_stub(*arguments):
    """`ds-tp` on the CUDA path, with the hub offline. Returns what it printed."""
    root = Path(__file__).parents[2]
    words = [root / ".venv-stub/bin/python", "-m", "tests.stub", "-m", "ds_tp", *map(str, arguments)]
    output = subprocess.run(words, cwd=root, check=True, timeout=3000, stdout=subprocess.PIPE, text=True).stdout
    print("\n$ ds-tp", *arguments, f"\n{output}")
    return output


def test_it_fine_tunes_on_the_cuda_path_as_on_a_cpu(tmp_path):
    shared = [CONFIG, "--tp", 1, "--cp", 1, f"data.path={paragraphs_file(tmp_path)}", "data.seq_len=64"]
    recipe = [*shared, "deepspeed.bf16.enabled=true", "wandb.mode=disabled", "train.resume=auto"]
    command("ds-tp", "train", *recipe, f"train.output_dir={tmp_path / 'cpu'}", "train.steps=4")
    on_the_stub("train", *recipe, f"train.output_dir={tmp_path / 'cuda'}", "train.steps=2")
    resumed = on_the_stub("train", *recipe, f"train.output_dir={tmp_path / 'cuda'}", "train.steps=4")
    assert "Resuming after step 2" in resumed and "FlashAttention-2" in resumed
    cpu, cuda = ([row["loss"] for row in read_metrics(tmp_path / name)] for name in ("cpu", "cuda"))
    print("Losses on the CPU:", cpu, "and on the CUDA path:", cuda)
    assert cuda == pytest.approx(cpu, rel=torch.finfo(torch.bfloat16).eps)

    assert "PASSED" in on_the_stub("verify", *shared, "--steps", 1)
    prompt = [tmp_path / "cuda", "--prompt=The for statement", "--max-new-tokens=12", "--dtype=float32", "--json"]
    assert on_the_stub("generate", *prompt) == run_ranks(1, printed, job_for(*prompt), timeout=600)[0]


def test_qlora_under_auto_resumes_in_a_named_layout_and_loads_in_peft(tmp_path):
    base, run, out = f"{MODEL}-Instruct", tmp_path / "run", tmp_path / "out"
    (tmp_path / "text.txt").write_text(demo_text(), encoding="utf-8")
    job = {
        "model": {"name_or_path": base, "quantize": "nf4", "lora": {"r": 8}},
        "data": {"path": str(tmp_path / "text.txt"), "seq_len": 64, "shuffle": False},
        "train": {"output_dir": str(run)},
        "deepspeed": {"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}},
        "wandb": {"mode": "disabled"},
    }

    def train_until(steps, layout, *flags):
        (tmp_path / "job.json").write_text(json.dumps(job | {"parallelism": layout}))
        command("ds-tp", "train", tmp_path / "job.json", f"train.steps={steps}", *flags)

    train_until(2, "auto", "--gpus", 4)
    command("ds-tp", "export", run, out)
    train_until(3, {"tp": 2, "tp_mode": "reduce_scatter"})

    import_bitsandbytes()
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, quantization_config=nf4)
    adapted = peft.PeftModel.from_pretrained(quantised, out, is_trainable=True).train()
    config = ds_tp.Config(**job | {"train": {"steps": 3}})
    dataset = load_inputs(config).dataset
    expected = per_document_loss(adapted, dataset.read(step_order(config, dataset, 3))).item()
    print(f"\nThe third loss is {read_metrics(run)[2]['loss']:.7f}, and peft's over bitsandbytes {expected:.7f}")
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 3]
    assert read_metrics(run)[2]["loss"] == pytest.approx(expected, rel=1e-4)
