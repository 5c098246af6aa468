"""Nothing asks the hub for a kernel. On a CPU transformers finds none to fetch, but it still looks them up."""

import json
import os
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

import ds_tp
from ds_tp.hf.config import build_model, read_hf_config
from ds_tp.verification.rank import _verify
from tests.support.ranks import SHARED
from tests.support.stand_in_hub import recording_kernelized
from tests.support.tiny import deepspeed_config, make_workspace, random_samples, run_config, shared_context
from tests.support.zoo import zoo_config


def _verify_command(workspace, folder):
    with recording_kernelized() as models:
        _verify(run_config(workspace, folder).resolved(1), 1, None, folder / "report.txt")
    return models, os.environ.get("USE_HUB_KERNELS")


def test_the_reference_of_the_command_gets_none_even_if_its_config_names_one(tmp_path):
    file = make_workspace(tmp_path, 16) / "model" / "config.json"
    named = {"attn_implementation": "kernels-community/absent", "experts_implementation": "sonicmoe"}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    hf_config = read_hf_config(ds_tp.ModelConfig(name_or_path=str(file.parent)))
    assert (hf_config._attn_implementation, hf_config._experts_implementation) == (None, None)
    assert SHARED.run(1, _verify_command, tmp_path, tmp_path) == [([], None)]


def _verify_a_loaded_reference(workspace):
    context = shared_context({})
    model, reference = (AutoModelForCausalLM.from_pretrained(workspace / "model", use_kernels=True) for _ in range(2))
    with recording_kernelized() as models:
        ds_tp.parallelize(model, context)
        result = ds_tp.verify(model, reference, context, deepspeed_config(), [random_samples(4, 16)])
    return result.passed, models, model.use_kernels, reference.use_kernels


def test_models_that_the_user_loaded_lose_theirs(workspace):
    pytest.importorskip("kernels", reason="old versions of transformers do not install it")
    assert SHARED.run(1, _verify_a_loaded_reference, workspace) == [(True, [], False, False)]


def test_rwkv_does_not_fetch_its_own(monkeypatch):
    hf_config, fetch = zoo_config("rwkv"), mock.Mock(side_effect=OSError)
    for name in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", fetch)
    build_model(hf_config)
    fetch.assert_not_called()
    AutoModelForCausalLM.from_config(hf_config)
    fetch.assert_called()
