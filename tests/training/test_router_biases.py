"""`train.router_bias_rate`, against DeepSeek-V3's rule applied to an untouched model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.export.model import export
from ds_tp.models.reference import documents_of
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import make_workspace, reuse_groups, run_config

RATE = 0.01
GLM = {"model_type": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GLM |= {"first_k_dense_replace": 0, "num_hidden_layers": 2}
LAGUNA = {"model_type": "laguna", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LAGUNA |= {"shared_expert_intermediate_size": 8, "mlp_layer_types": ["sparse"] * 2}  # its biases are parameters
# With no update of the weights, the routing changes only by its biases.
SETTINGS = {"train.router_bias_rate": RATE, "deepspeed.optimizer.params.lr": 1e-30}


def _train(config):
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    take, taken = trainer._samples.take, []
    trainer._samples.take = lambda step: taken.append(take(step)) or taken[-1]
    trainer.train()
    return taken


@torch.no_grad()
def biases_after(steps, folder):
    model, choices = AutoModelForCausalLM.from_pretrained(folder), {}
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda gate, _, output: choices.setdefault(gate, []).append(output[2]))
    for samples in steps:
        for row, tokens in documents_of(torch.as_tensor(samples["position_ids"])):
            model(torch.as_tensor(samples["input_ids"])[row, tokens][None])
        while choices:
            gate, chosen = choices.popitem()
            loads = torch.cat(chosen).flatten().bincount(minlength=4).float()
            gate.e_score_correction_bias += RATE * (loads.mean() - loads).sign()
    return {name: bias for name, bias in model.state_dict().items() if name.endswith("correction_bias")}


@pytest.mark.parametrize(
    ("fields", "zero"), [(GLM, 0), swept(GLM, 3), swept(LAGUNA, 2)], ids=["buffers", "ZeRO-3", "parameters"]
)
def test_the_biases_follow_the_loads_across_layouts_and_a_resume_and_are_exported(fields, zero, tmp_path):
    experts, pipeline = make_workspace(tmp_path, **fields), {"tp": 2, "pp": 2, "recompute_layer": True}
    first = run_config(experts, tmp_path / "run", {"tp": 2, "cp": 2, "ep": 4}, zero, steps=2, **SETTINGS)
    second = run_config(experts, tmp_path / "run", pipeline, min(zero, 1), 5, **SETTINGS, **{"train.resume": "auto"})
    steps = [*SHARED.run(4, _train, first)[0], *SHARED.run(4, _train, second)[0]]
    export(tmp_path / "run", tmp_path / "out", None, plugins=[], say=lambda _: None)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    expected = biases_after(steps, experts / "model")
    assert len(expected) == 2
    assert len(steps) == 5 and all(bias.abs().max() >= RATE for bias in expected.values())
    torch.testing.assert_close({name: exported[name] for name in expected}, expected)


def _refusal(config):
    reuse_groups()
    with pytest.raises(ds_tp.UserError) as error:
        ds_tp.Trainer(config)
    return str(error.value)


def test_a_rate_that_would_have_no_lasting_effect_is_refused(workspace, tmp_path):
    experts = make_workspace(tmp_path, **LAGUNA)
    partitioned = run_config(experts, tmp_path / "zero", zero=3, **SETTINGS)
    dense = run_config(workspace, tmp_path / "dense", **SETTINGS)
    adapted = run_config(experts, tmp_path / "lora", **SETTINGS, **{"model.lora": {"target_modules": ["q_proj"]}})
    assert "has no routing biases" in SHARED.run(1, _refusal, dense)[0]
    assert "a LoRA run does not save" in SHARED.run(1, _refusal, adapted)[0]
    assert "which ZeRO-3 partitions" in SHARED.run(1, _refusal, partitioned)[0]
