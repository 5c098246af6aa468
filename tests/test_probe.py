"""The parity probe, and what the user is told of it."""

import importlib
import json
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from ds_tp import ParallelismConfig, UserError
from ds_tp.cli import main
from ds_tp.models import admission
from ds_tp.models.probe import probe
from ds_tp.models.spec import ModelSpec, Sharding, Tier

LAYOUT = ParallelismConfig(tp=2, cp=2, tp_mode="reduce_scatter")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}


class NewConfig(LlamaConfig):
    model_type = "new_family"
    quirk: str = ""


class NormedMLP(LlamaMLP):
    def forward(self, x):
        """Each rank would normalise its own features alone."""
        inner = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(inner / inner.norm(dim=-1, keepdim=True))


class GatedAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        return super().forward(hidden_states, **kwargs)[0] * hidden_states.sigmoid(), None


class ShiftedAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        """It mixes each token with the one before, which may be another rank's or another document's."""
        return super().forward(hidden_states + torch.nn.functional.pad(hidden_states, (0, 0, 1, -1)), **kwargs)


class NewModel(LlamaForCausalLM):
    config_class = NewConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            if config.quirk == "normed":
                layer.mlp = NormedMLP(config)
            if attention := {"gated": GatedAttention, "shifted": ShiftedAttention}.get(config.quirk):
                layer.self_attn = attention(config, index)

    def forward(self, input_ids, **kwargs):
        if self.config.quirk == "broken":
            raise RuntimeError("it needs an image")
        if self.config.quirk == "counts":
            kwargs["position_ids"] = 2 * torch.arange(input_ids.shape[1])[None]
            kwargs["inputs_embeds"], input_ids = self.model.embed_tokens(input_ids).cumsum(1), None
        if self.config.quirk == "skips":
            first = []
            hooks = [self.model.layers[0].register_forward_hook(lambda _, __, output: first.append(output))]
            hooks.append(self.model.norm.register_forward_pre_hook(lambda _, args: args[0] + first[0]))
            try:
                return super().forward(input_ids, **kwargs)
            finally:
                [hook.remove() for hook in hooks]
        output = super().forward(input_ids, **kwargs)
        if self.config.quirk == "bends logits":
            output.logits = output.logits.abs()
        return output


AutoConfig.register("new_family", NewConfig, exist_ok=True)
AutoModelForCausalLM.register(NewConfig, NewModel, exist_ok=True)


def new_model(quirk):
    with torch.device("meta"):
        return NewModel(NewConfig(**SIZES, quirk=quirk))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "default_cache_dir", lambda: tmp_path)


@pytest.mark.parametrize(
    ("quirk", "lowered"),
    [
        ("", {}),
        ("normed", {"NormedMLP": Tier.REPLICATED}),
        ("gated", {"GatedAttention": Tier.REPLICATED}),
        ("shifted", {"ShiftedAttention": Tier.PER_DOCUMENT}),
    ],
)
def test_only_the_block_that_fails_drops_a_tier(quirk, lowered):
    state = torch.get_rng_state()
    findings = probe(new_model(quirk), LAYOUT)
    assert {name: tier for name, tier in findings.tiers.items() if tier is not Tier.FUSED} == lowered
    assert (findings.sharding, findings.splits_vocabulary) == (Sharding.EVERYWHERE, True)
    assert torch.equal(state, torch.get_rng_state())


def test_a_block_with_a_part_that_the_user_put_in_stays_whole():
    class Adapted(torch.nn.Linear):
        pass

    model = new_model("")
    model.model.layers[1].mlp.up_proj.__class__ = model.lm_head.__class__ = Adapted
    spec = ModelSpec.of(model, probe(model, LAYOUT), 2)
    tiers = {block.name: spec.tier(block) for block in spec.blocks[1] if block.kind != "norm"}
    assert tiers == {"self_attn": Tier.FUSED, "mlp": Tier.REPLICATED} and not spec.findings.splits_vocabulary


def test_what_happens_outside_the_layers_is_noticed():
    assert probe(new_model("counts"), LAYOUT).sharding is Sharding.NONE
    assert not probe(new_model("bends logits"), LAYOUT).splits_vocabulary


def test_a_refusal_names_the_cause_and_the_axes_that_work():
    with pytest.raises(UserError, match=r"cannot be cut into pipeline stages: .*tp, cp and dp work"):
        probe(new_model("skips"), ParallelismConfig(pp=2))
    with pytest.raises(UserError, match="it needs an image"):
        probe(new_model("broken"), LAYOUT)
    with pytest.raises(UserError, match="stage to 2"):
        admission.admit(new_model("counts").config, ParallelismConfig(), zero_stage=3)


def test_findings_are_cached_by_config_and_layout(monkeypatch):
    findings = admission.findings_for(new_model(""), LAYOUT)
    monkeypatch.delattr("ds_tp.models.probe.Trial")
    assert admission.findings_for(new_model(""), LAYOUT) == findings
    for model, layout in ((new_model("normed"), LAYOUT), (new_model(""), ParallelismConfig(tp=4))):
        with pytest.raises(UserError, match="NameError"):
            admission.findings_for(model, layout)


PLUGIN = {
    "edited/__init__.py": "",
    "edited/model.py": "import transformers\nfrom .layers import Mlp\nclass Model(transformers.LlamaForCausalLM): ...",
    "edited/layers.py": "import torch, edited_base\nclass Mlp(edited_base.Base): ...\ndef later(): from . import lazy",
    "edited/lazy.py": "",
    "edited_base.py": "import torch\nfrom edited_constants import SHIFT\nclass Base(torch.nn.Module): ...",
    "edited_constants.py": "SHIFT = 0",
    "edited_apart.py": "",
}


def test_a_model_is_probed_again_when_any_of_its_files_changes(tmp_path, monkeypatch):
    (tmp_path / "edited").mkdir()
    for name, text in PLUGIN.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    probed = []

    def is_probed(**attributes):
        plugin, before = importlib.import_module("edited.model"), len(probed)
        with torch.device("meta"):
            model = plugin.Model(LlamaConfig(**SIZES))
        model.model.layers[0].mlp = (type("Typed", (plugin.Mlp,), attributes) if attributes else plugin.Mlp)()
        admission.cached(lambda *_: probed.append(model) or 1, int, model, LAYOUT)
        for name in [name for name in sys.modules if name.startswith("edited")]:
            del sys.modules[name]
        return len(probed) > before

    assert is_probed() and not is_probed()
    for name, text in PLUGIN.items():
        (tmp_path / name).write_text(text + "\n# edited")
        assert is_probed() == (name != "edited_apart.py"), name
    assert is_probed(__module__="a_notebook") and is_probed(__module__="a_notebook")


def test_models_says_what_a_replicated_block_costs(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new_family", "quirk": "normed", **SIZES}))
    assert main(["models", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"  LlamaAttention fused", "  NormedMLP replicated", "pp works.", "ZeRO-3 works."} < set(lines)
    assert any("all of it, 43% of the model's parameters, and 2 ranks do the same work" in line for line in lines)


def test_models_takes_any_type_but_a_folder_first(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text(json.dumps({"model_type": "t5"}))
    for name in ("t5", "gpt2"):
        assert main(["models", name]) == 2
        assert "'t5' is an encoder-decoder" in capsys.readouterr().err


def test_models_lists_the_census(capsys):
    assert main(["models"]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    assert rows["gpt2"][:2] == ["exact", "exact"]
    assert not [name for name, row in rows.items() if {"WRONG", "CRASH"} & set(row)]


def test_train_refuses_before_any_rank_starts(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("0123456789")
    config = {
        "model": {"overrides": {"model_type": "new_family", "quirk": "skips", **SIZES}, "tokenizer": "bytes"},
        "data": {"path": str(tmp_path / "text.txt"), "seq_len": 8, "cache_dir": str(tmp_path)},
        "train": {"steps": 1, "output_dir": str(tmp_path / "run")},
    }
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["train", str(tmp_path / "run.json"), "--pp", "2"]) == 2
    assert "Set pp to 1" in capsys.readouterr().err and not (tmp_path / "run").exists()
