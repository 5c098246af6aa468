"""KTO, GRPO, RLOO and distillation against TRL's own trainers in one process."""

from dataclasses import replace
from unittest import mock

import pytest

from ds_tp import parallelization
from ds_tp.models.spec import Sharding
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    TP_CP,
    TP_DP,
    assert_alike,
    assert_exact,
    resumed,
    run,
    save_model,
    zero,
)
from tests.support.mixin_scripts import other_reference
from tests.support.parity import swept
from tests.support.trl_scripts import FixedCompletions, script_for, stateless_rewards

KINDS = ("KTO", "GRPO", "RLOO", "Distillation")
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
MODELS = {
    "capped": {"model_type": "gemma2", "hidden_size": 48, "final_logit_softcapping": 2.0},
    "biased": {"model_type": "phi", **NO_DROPOUT},
    "scaled": {"model_type": "granite", "logits_scaling": 3.0},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, llama, mixtral):
    folders = {name: save_model(tmp_path_factory.mktemp(name), **fields) for name, fields in MODELS.items()}
    return folders | {"llama": llama, "mixtral": mixtral}


def _script(saved, kind, arguments=None, model="llama", teachers=("capped",), **options):
    return script_for(kind, saved[model], arguments, tuple(saved[name] for name in teachers), **options)


@pytest.mark.parametrize("kind", ["KTO", "GRPO", swept("RLOO"), swept("Distillation")])
@pytest.mark.parametrize("layout", [TP_DP, swept(CP_DP), swept(TP_CP)], ids=["tp x dp", "cp x dp", "tp x cp"])
def test_it_equals_the_stock_trainer(saved, tmp_path, kind, layout):
    assert_exact(_script(saved, kind), tmp_path, layout)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("layout", "arguments", "options"),
    [
        (TP_CP, zero(2), {}),
        (TP_DP, zero(3), {}),
        (TP_DP, zero(3), {"lora": LORA}),
        (TP_CP, zero(0), {"lora": LORA, "wraps_model": True}),
        ({"tp": 2, "ep": 2}, {}, {"model": "mixtral"}),
        ({}, {}, {"model": "capped", "teachers": ["biased"]}),  # one row a rank
    ],
    ids=["ZeRO-2", "ZeRO-3", "ZeRO-3 and LoRA", "a given adapter", "ep", "dp and a soft cap"],
)
def test_it_does_so_under_zero_lora_and_ep(saved, tmp_path, kind, layout, arguments, options):
    if kind == "RLOO":  # over whole groups, its loss is 0 but for rounding
        arguments = arguments | {"steps_per_generation": 4}
    if kind == "KTO" and "ep" in layout:  # its KL from the same model would be a tiny difference of large sums
        options = options | {"extras": other_reference, "by_name": False}
    assert_exact(_script(saved, kind, arguments, **options), tmp_path, layout)


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "layout"),
    [
        swept("GRPO", {"generation_batch_size": 4, "entropy_coef": 0.5, "mask_truncated_completions": True}, {}, TP_CP),
        swept("GRPO", {"steps_per_generation": 4, "num_iterations": 2, "loss_type": "grpo"}, {}, TP_DP),
        swept("GRPO", {"entropy_coef": 0.5, "top_entropy_quantile": 0.5}, {"model": "capped"}, TP_DP),
        swept("GRPO", {"entropy_coef": 0.5, "loss_type": "dr_grpo", **zero(3)}, {"model": "biased"}, TP_CP),
        swept("GRPO", {"sync_ref_model": True, "ref_model_sync_steps": 1, "log_completions": True}, {}, TP_DP),
        swept("RLOO", {"generation_batch_size": 12, "mask_truncated_completions": True}, {"model": "scaled"}, TP_DP),
        swept("KTO", {"precompute_ref_log_probs": True}, {}, TP_DP),
        swept("KTO", {"loss_type": "apo_zero_unpaired"}, {"lora": LORA}, CP_DP),
        ("Distillation", {"beta": 0.3}, {"model": "capped", "teachers": ["biased", "scaled"]}, TP_CP),
        swept("Distillation", {"beta": 0.0, **zero(3)}, {"model": "biased", "teachers": ["llama", "capped"]}, TP_DP),
        swept("Distillation", {"beta": 0.5}, {"teachers": ["mixtral"]}, TP_DP),
    ],
)
def test_its_settings_take_effect(saved, tmp_path, kind, arguments, options, layout):
    assert_exact(_script(saved, kind, arguments, **options), tmp_path, layout)


class _ReplicatedHead(FixedCompletions):
    """The trained model's head is replicated, as if the probe had found so. A teacher's is split."""

    def _shard(self):
        tested = parallelization.tested_findings

        def findings(*args):
            return replace(tested(*args), splits_vocabulary=False, sharding=Sharding.LAYERS)

        with mock.patch.object(parallelization, "tested_findings", findings):
            backend = super()._shard()
        assert self._stage.head.is_replicated
        return backend


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "arguments"), [("Distillation", {"beta": 0.5}), ("GRPO", {"entropy_coef": 0.5})])
def test_a_replicated_head_gives_the_same(saved, tmp_path, kind, arguments):
    assert_exact(_script(saved, kind, arguments, methods=_ReplicatedHead), tmp_path, TP_CP)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_in_another_layout_as_the_stock_trainer_does(saved, tmp_path, kind):
    adaptive = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}
    options = {"extras": stateless_rewards} if kind in ("GRPO", "RLOO") else {}
    script = _script(saved, kind, EVERY_STEP | (adaptive if kind == "GRPO" else {}), **options)
    parallel, stock = run(script, tmp_path, TP_DP), run(script, tmp_path)
    assert_alike(run(resumed(script, parallel, 1), tmp_path, TP_CP), run(resumed(script, stock, 1), tmp_path))
