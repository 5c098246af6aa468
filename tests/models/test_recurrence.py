"""Which form of a recurrence runs. A stand-in with a wrong gradient takes the place of fla, which needs a GPU."""

import io
import re
import sys
from contextlib import contextmanager, nullcontext, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

import ds_tp
from ds_tp.kernels import scan
from ds_tp.models import recurrence
from ds_tp.probe.trial import probe
from tests.support.families import DELTA_NET
from tests.support.ranks import SHARED
from tests.support.tiny import (
    deepspeed_config,
    make_workspace,
    random_samples,
    reuse_groups,
    run_config,
    shared_context,
    tiny_model,
)
from tests.support.zoo import zoo_model

RULE, CUDA = "torch_chunk_gated_delta_rule", torch.device("cuda")


@contextmanager
def faulty_fla():
    """As if it had been installed when transformers imported the model's file. Yields a record of its calls."""
    (torch_rule,) = (
        each.torch_function for each in recurrence._dispatchers(tiny_model(**DELTA_NET)) if each.name == RULE
    )
    calls = []

    def rule(query, key, value, g, beta, use_qk_l2norm_in_kernel):
        calls.append(query.shape)
        return torch_rule(query, key, 2 * value - value.detach(), g, beta, use_qk_l2norm_in_kernel=True)

    fla = SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=SimpleNamespace(chunk_gated_delta_rule=rule)))
    with (
        mock.patch.object(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, create=True),
        mock.patch.dict(sys.modules, fla=fla),
    ):
        dispatcher = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(torch_rule)
    recurrence._dispatchers_in.cache_clear()
    try:
        with mock.patch.object(modeling_qwen3_5, RULE, dispatcher):
            yield calls
    finally:
        recurrence._dispatchers_in.cache_clear()


@contextmanager
def gpu_with(triton, capability):
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        before, sys.modules["triton"] = sys.modules.get("triton"), SimpleNamespace(__version__=triton)
        try:
            yield
        finally:
            sys.modules.pop("triton") if before is None else sys.modules.update(triton=before)


def _verify_with_faulty_fla(is_usable):
    def rule(*inputs, beta, scale, initial_state, use_qk_l2norm_in_kernel, cu_seqlens, **_):
        q, k, v, log_decay, beta = (each[0] for each in (*inputs, beta))
        chunks = scan.Segments(tuple(cu_seqlens.diff().tolist()), v.device).chunks(64)
        given = q, k, 2 * v - v.detach(), log_decay, beta, initial_state
        output, final = scan._torch_scan(chunks, scale, use_qk_l2norm_in_kernel, *given)
        return output[None], final

    context, fla = shared_context({}), SimpleNamespace(chunk_gated_delta_rule=rule)
    model = ds_tp.parallelize(tiny_model(**DELTA_NET), context, recompute_layer=True)
    with mock.patch.multiple(scan, runs_fla=lambda *_: is_usable, import_module=lambda _: fla), faulty_fla() as calls:
        result = ds_tp.verify(model, tiny_model(**DELTA_NET), context, deepspeed_config(), [random_samples(4, 16)])
    return result.passed, len(calls)


@pytest.mark.parametrize("is_usable", [True, False], ids=["verify finds its fault", "an unusable one never runs"])
def test_a_package_s_kernels_are_checked_against_the_torch_form(is_usable):
    assert SHARED.run(1, _verify_with_faulty_fla, is_usable) == [(not is_usable, 0)]


def test_the_probe_runs_the_torch_form_and_leaves_other_models_their_kernels():
    with faulty_fla() as calls:
        probe(model := tiny_model(**DELTA_NET), ds_tp.ParallelismConfig())
        assert not calls
        model(torch.arange(5)[None], use_cache=False)
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("triton", "capability", "is_faulty"),
    [
        ("3.3.1", (9, 0), False),
        ("3.4.0", (9, 0), True),
        ("3.7.0+git1a2b", (9, 0), True),
        ("3.7.1", (9, 0), False),
        ("3.10.0", (9, 0), False),
        ("3.6.0", (8, 0), False),
    ],
)
def test_fla_runs_unless_this_triton_is_known_to_miscompile_it_on_this_gpu(triton, capability, is_faulty):
    with faulty_fla() as calls:
        model = tiny_model(**DELTA_NET)
        with gpu_with(triton, capability):
            line = recurrence.describe_recurrence(model, CUDA, torch.bfloat16)
            with pytest.warns(match=re.escape(line)) if is_faulty else nullcontext():
                recurrence.avoid_unusable_kernels(model, CUDA)
        model(torch.arange(5)[None], use_cache=False)
    assert bool(calls) != is_faulty
    assert f"Triton {triton} gives fla's kernels wrong gradients" in line if is_faulty else line == "fla's kernels"


def test_the_advice_names_the_package_that_is_missing():
    models = tiny_model(**DELTA_NET), zoo_model("mamba2"), tiny_model()
    with gpu_with("3.8.0", (9, 0)):
        hybrid, mamba, llama = (recurrence.describe_recurrence(model, CUDA, torch.bfloat16) for model in models)
    assert hybrid.endswith("pip install fla-core") and mamba.endswith("pip install mamba-ssm") and not llama


def _printed_by_training(config):
    reuse_groups()
    with redirect_stdout(io.StringIO()) as printed:
        ds_tp.Trainer(config).train()
    return printed.getvalue()


def test_the_banner_says_which_form_runs(tmp_path):
    config = run_config(make_workspace(tmp_path, 8, **DELTA_NET), tmp_path / "run", steps=1)
    (printed,) = SHARED.run(1, _printed_by_training, config)
    assert "\nrecurrence  ds_tp's torch form: fla's kernels need a GPU\n" in printed


class _DeviceReads(TorchDispatchMode):
    """Counts the values that the host asks of tensors. On a GPU, each is a wait."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def _reads_before_the_first_layer():
    model = ds_tp.parallelize(tiny_model(**DELTA_NET), shared_context({}))
    stage, seen = model.ds_tp_stage, []
    batch = stage.collate(random_samples(2, 16, documents=[7, 9]))
    model.model.layers[0].register_forward_pre_hook(lambda *_: seen.append(reads.count))
    with _DeviceReads() as reads:
        stage.run(batch, None, stage.chunks[0])
    return seen


def test_a_hybrid_makes_its_masks_without_waiting_for_the_device():
    assert SHARED.run(1, _reads_before_the_first_layer) == [[0]]


@pytest.mark.parametrize("model_type", ["mamba", "jamba"])
def test_that_mask_does_not_reach_a_mixer(model_type):
    """It would fail there, and the probe would then run the model's whole `forward` a document at a time."""
    assert probe(zoo_model(model_type), ds_tp.ParallelismConfig()).sharding
