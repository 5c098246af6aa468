"""Quantised models under the mixin, against the stock trainers in one process."""

import json
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import ds_tp
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    PARALLEL,
    RANKS,
    SIGNS,
    TP_CP,
    TP_DP,
    Script,
    assert_alike,
    assert_exact,
    build,
    resumed,
    run,
    save_model,
    zero,
)
from tests.support.parity import swept
from tests.support.quantized import GPT_OSS, as_it_ships, in_nf4, to_fp8, to_mxfp4

LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


class _CountsPacked:
    def train(self, *args, **kwargs):
        result = super().train(*args, **kwargs)
        if isinstance(self, ds_tp.ParallelTrainerMixin):
            assert sum(parameter.dtype == torch.uint8 for parameter in self.model.parameters()) >= 4
        return result


PACKED = {"methods": _CountsPacked, "stays_unread": True}


def _quantized_by_trl(_):
    return {"quantization_config": BitsAndBytesConfig(**NF4)}


def _loaded_by_the_script(folder, _):
    unset_hf_deepspeed_config()
    model = peft.prepare_model_for_kbit_training(in_nf4(folder, bnb_4bit_use_double_quant=True), False)
    torch.manual_seed(0)
    return {"model": peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))}


@pytest.mark.parametrize(
    ("way", "kind", "layout", "stage"),
    [
        ("named", "SFTTrainer", TP_CP, 3),
        swept("named", "DPOTrainer", TP_DP, 1),
        swept("loaded", "Trainer", TP_CP, 0),
        swept("loaded", "SFTTrainer", TP_DP, 3),
    ],
)
def test_qlora_equals_the_stock_trainer_s_over_bitsandbytes(llama, tmp_path, way, kind, layout, stage):
    extras = _quantized_by_trl if way == "named" else partial(_loaded_by_the_script, llama)
    script = Script(llama, kind, lora=LORA, wraps_model=way == "loaded", by_name=True, extras=extras)
    assert_exact(replace(script, **PACKED).changed(**zero(stage)), tmp_path, layout, ignoring=SIGNS)


@pytest.mark.slow
def test_lora_on_mxfp4_experts_resumes_in_another_layout(tmp_path):
    to_mxfp4(folder := save_model(tmp_path / "model", **GPT_OSS))
    arguments = {"model_init_kwargs": {"attn_implementation": "eager"}, "router_aux_loss_coef": 0.0}
    script = Script(folder, "SFTTrainer", arguments, lora=LORA, by_name=True, **PACKED)
    first = assert_exact(script.changed(**EVERY_STEP), tmp_path, TP_CP | {"ep": 2}, stock=script)
    since_the_start = "train_loss", "num_tokens", "eval_num_tokens"
    assert_exact(resumed(script.changed(**zero(3)), first, 1), tmp_path, CP_DP, ignoring=since_the_start, stock=script)


@pytest.mark.slow
def test_full_training_from_fp8_saves_a_plain_model(tmp_path):
    """DPO's reference stays packed."""
    to_fp8(folder := save_model(tmp_path / "model"))
    as_it_ships(folder).save_pretrained(tmp_path / "decoded")
    script = Script(folder, "DPOTrainer", by_name=True)
    parallel, stock = (replace(run(script, tmp_path, layout), start=tmp_path / "decoded") for layout in (TP_DP, None))
    assert_alike(parallel, stock, 1e-4, SIGNS)
    assert "quantization_config" not in json.loads((parallel.folder / "config.json").read_text())


def _refuse_without_lora(folder, output):
    with pytest.raises(ds_tp.UserError, match="4 bits cannot train"):
        build(Script(folder, "SFTTrainer", by_name=True, extras=_quantized_by_trl), output, TP_CP).train()


def test_a_quantization_that_cannot_take_effect_is_refused(llama, tmp_path):
    for options, named in [
        ({"load_in_8bit": True}, "bitsandbytes int8"),
        ({"load_in_4bit": True}, "bitsandbytes fp4"),
        (NF4 | {"bnb_4bit_use_double_quant": True}, "bnb_4bit_use_double_quant"),
    ]:
        with pytest.raises(ds_tp.UserError, match=named):
            ds_tp.from_pretrained(llama, quantization_config=BitsAndBytesConfig(**options))
    with pytest.raises(ds_tp.UserError, match="only to nf4"):
        ds_tp.from_pretrained(llama, quantization_config={"quant_method": "fp8"})
    PARALLEL.run(RANKS, _refuse_without_lora, llama, tmp_path)
