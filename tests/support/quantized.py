"""Tiny quantised checkpoints, and the models that their makers' decoders give."""

import importlib
import json
import re
from functools import cache
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

import ds_tp
from ds_tp.hf.config import read_hf_config
from ds_tp.models.lora.sources import FreshAdapters
from ds_tp.verification.reference import untouched_model

GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
_PROJECTION = re.compile(r"layers\..*(proj\w*|\.w[123])\.weight$")


@cache
def import_bitsandbytes():
    """On some CPUs its import would download a kernel."""
    with mock.patch("kernels.get_kernel", side_effect=ImportError("no downloads in tests")):
        return importlib.import_module("bitsandbytes")


def _rewrite(folder, quantization, convert):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors = {new: part for key, tensor in tensors.items() for new, part in convert(key, tensor.clone()).items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def _random_mxfp4(*shape):
    return torch.randint(256, (*shape, 16), dtype=torch.uint8), torch.randint(120, 124, shape, dtype=torch.uint8)


def to_fp8(folder, block=(4, 4), as_deepseek_v4=False):
    """Quantise a saved model in place, and return the values that the quantised tensors stand for, by key.

    With no `block`, a matrix has one scale. DeepSeek-V4 has scales of one byte, under other keys, and experts in FP4.
    """
    values = {}

    def convert(key, tensor):
        if not _PROJECTION.search(key):
            return {key: tensor}
        scale_key = key.removesuffix("weight") + ("scale" if as_deepseek_v4 else "weight_scale_inv")
        (rows, columns), (height, width) = tensor.shape, block or tensor.shape
        if as_deepseek_v4 and ".experts." in key:
            codes, scales = _random_mxfp4(rows, columns // 32)
            return {key: codes.flatten(1).view(torch.int8), scale_key: scales.view(torch.float8_e8m0fnu)}
        grid = F.max_pool2d(tensor.abs()[None], (height, width), ceil_mode=True)[0] / 448
        grid = grid.log2().ceil().exp2().to(torch.float8_e8m0fnu) if as_deepseek_v4 else grid
        scales = torch.kron(grid.float(), torch.ones(height, width))[:rows, :columns]
        codes = (tensor / scales).to(torch.float8_e4m3fn)
        values[key] = codes.float() * scales
        return {key: codes, scale_key: grid if block else grid.reshape(())}

    torch.manual_seed(0)
    _rewrite(folder, {"quant_method": "fp8", "weight_block_size": block}, convert)
    return values


def to_mxfp4(folder):
    """Give a saved gpt-oss random experts in MXFP4."""

    def convert(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {key: tensor}
        blocks, scales = _random_mxfp4(len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    torch.manual_seed(0)
    _rewrite(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, convert)


def in_nf4(folder, **options):
    """The model as transformers and bitsandbytes quantise it."""
    import_bitsandbytes()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, experts_implementation="eager")


def to_nf4(folder, **options):
    in_nf4(folder, **options).save_pretrained(folder.with_name("in-nf4"))
    folder.rename(folder.with_name("unquantised"))
    folder.with_name("in-nf4").rename(folder)


def as_it_ships(folder):
    """The model as transformers loads it on a CPU: NF4 in bitsandbytes' layers, and the other schemes decoded."""
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    if method == "bitsandbytes":
        import_bitsandbytes()
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}
    implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **implementations, **options)


def verified(settings, context, layout, config, batches):
    """LoRA on packed weights against peft on the decoded ones. Returns the result and the sharded model."""
    model, weights = ds_tp.open_model(settings)
    weights = FreshAdapters(weights, 0, random_B=True)
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    reference = None
    if context.rank == 0:
        reference = untouched_model(settings, read_hf_config(settings), weights).to(context.device)
    return ds_tp.verify(model, reference, context, config, batches, weights=weights, tolerance=1e-4), model
