"""A new kind of block takes one class and one entry, as docs/architecture.md shows."""

import copy
import re
from pathlib import Path
from unittest import mock

import ds_tp
from ds_tp.models import spec
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, random_samples, shared_context, tiny_model

MODERNBERT = {"model_type": "modernbert-decoder"} | dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
)


def _with_the_manual_s_kind():
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], example := {})
    context, reference = shared_context({"tp": 2}), tiny_model(**MODERNBERT)
    with (
        mock.patch.object(spec, "BLOCK_KINDS", [*spec.BLOCK_KINDS, example["ModernBertMLP"]]),
        mock.patch("ds_tp.probe.admission.code_hash", return_value=None),  # no file has changed, so cache nothing
    ):
        model = ds_tp.parallelize(copy.deepcopy(reference), context, tp_mode="reduce_scatter")
    share = model.model.layers[0].mlp.Wi.weight.numel() / reference.model.layers[0].mlp.Wi.weight.numel()
    return share, ds_tp.verify(model, reference, context, deepspeed_config(), [random_samples(4, 16)])


def test_the_manual_s_kind_of_block_is_split_and_exact():
    shares, (result, _) = zip(*SHARED.run(2, _with_the_manual_s_kind), strict=True)
    assert sum(shares) == 1 and result.passed, str(result)


def _printed():
    return str(ds_tp.parallelize(tiny_model(), shared_context({"tp": 2})))


def test_printing_a_model_shows_what_each_module_runs():
    printed, _ = SHARED.run(2, _printed)
    assert re.search(r"LlamaAttention\(\s+runs=with_fused_columns > fused_rotary\n", printed)
    assert re.search(r"LlamaMLP\(\s+runs=fused_mlp\n", printed)
