"""The parity probe, and what the user is told of it."""

import importlib
import json
import sys
from dataclasses import replace
from functools import wraps
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers import masking_utils as masks
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from ds_tp import ParallelismConfig, UserError
from ds_tp.cli import main
from ds_tp.context_parallel import selected
from ds_tp.models.blocks.attention import IMPLEMENTATION, use_attention
from ds_tp.models.blocks.base import BY_DOCUMENT, FUSED, REPLICATED
from ds_tp.models.blocks.mlp import is_known_mlp
from ds_tp.models.blocks.rotary import with_fused_rotary
from ds_tp.models.spec import ModelSpec, Sharding
from ds_tp.probe import admission
from ds_tp.probe.shrink import LONG_DOCUMENT
from ds_tp.probe.trial import Trial, probe
from tests.support.zoo import zoo_model

LAYOUT = ParallelismConfig(tp=2, cp=2, tp_mode="reduce_scatter")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}


class NewConfig(LlamaConfig):
    model_type = "new_family"
    quirk: str = ""
    reach: int = 4096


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


class DampedAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        """From a length that no name betrays, it goes by a token's place in what this rank holds."""
        is_late = torch.arange(hidden_states.shape[1]) >= self.config.reach
        return super().forward(hidden_states / (1 + is_late[:, None]), **kwargs)


ATTENTIONS = {"gated": GatedAttention, "shifted": ShiftedAttention, "damped": DampedAttention}


class NewModel(LlamaForCausalLM):
    config_class = NewConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            if config.quirk == "normed":
                layer.mlp = NormedMLP(config)
            if attention := ATTENTIONS.get(config.quirk):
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
        ("normed", {"NormedMLP": REPLICATED}),
        ("gated", {"GatedAttention": REPLICATED}),
        ("shifted", {"ShiftedAttention": BY_DOCUMENT}),
        ("damped", {"DampedAttention": BY_DOCUMENT}),
    ],
)
def test_only_the_block_that_fails_drops_a_tier(quirk, lowered):
    state = torch.get_rng_state()
    findings = probe(new_model(quirk), LAYOUT)
    assert {name: tier for name, tier in findings.tiers.items() if tier != FUSED} == lowered
    assert (findings.sharding, findings.splits_vocabulary) == (Sharding.EVERYWHERE, True)
    assert torch.equal(state, torch.get_rng_state())


def test_a_block_with_a_part_that_the_user_put_in_stays_whole():
    class Adapted(torch.nn.Linear):
        pass

    model = new_model("")
    model.model.layers[1].mlp.up_proj.__class__ = model.lm_head.__class__ = Adapted
    spec = ModelSpec.of(model, probe(model, LAYOUT), 2)
    tiers = [block.tier for block in spec.blocks[1] if block.has_matrices]
    assert tiers == [FUSED, REPLICATED] and not spec.findings.splits_vocabulary


def test_a_layer_that_the_user_put_in_runs_a_document_at_a_time():
    class Layer(modeling_llama.LlamaDecoderLayer):
        pass

    model = new_model("")
    model.model.layers[1].__class__ = Layer
    assert probe(model, ParallelismConfig()).sharding is Sharding.NONE
    with pytest.raises(UserError, match="does not build a Layer itself"):
        probe(model, ParallelismConfig(pp=2))


@pytest.mark.parametrize("model_type", ["minimax_m3_vl_text", "qwen4_text"])
def test_an_indexer_has_to_choose_in_the_probe(model_type, monkeypatch):
    """At their real sizes, these take every key of up to 2,048 tokens."""

    def every_key(indices):
        return (
            torch.arange(LONG_DOCUMENT)
            .expand(*indices.shape[:2], -1)
            .where(indices.amax(-1, True) >= torch.arange(LONG_DOCUMENT), -1)
        )

    trial, attend = Trial(zoo_model(model_type)), selected._attend
    tiers = {name: ladder[0] for name, ladder in ModelSpec.of(trial.subject, trial.findings, 1).ladders().items()}
    findings = replace(trial.findings, sharding=Sharding.CONTEXT, tiers=tiers)
    assert trial.problem(findings, 1, 1) is None
    monkeypatch.setattr(selected, "_attend", lambda q, k, v, indices, scale: attend(q, k, v, every_key(indices), scale))
    assert "off by" in (problem := trial.problem(findings, 1, 1)) or "the loss is" in problem


def _mask_of(create, **options):
    config = LlamaConfig(**SIZES, sliding_window=4096, attention_chunk_size=4096, attn_implementation=IMPLEMENTATION)
    return create(config, torch.zeros(1, 4, 32), torch.ones(1, 4), None, **options)


def _far(_row, _head, query, key):
    return query - key < 4096


@pytest.mark.parametrize(
    ("mask", "arguments", "named"),
    [
        (None, {"position_bias": torch.zeros(1)}, "position_bias"),
        (None, {"is_causal": False}, "is_causal=False"),
        (torch.ones(1, 1, 4, 4), {}, "a mask"),
        (_mask_of(masks.create_chunked_causal_mask, and_mask_function=_far), {}, "a mask"),
        (_mask_of(masks.create_bidirectional_mask), {}, "a mask"),
        (_mask_of(masks.create_causal_mask, and_mask_function=_far), {}, "a mask"),
        (_mask_of(masks.create_sliding_window_causal_mask, or_mask_function=_far), {}, "a mask"),
    ],
)
def test_attention_drops_no_argument(mask, arguments, named):
    with pytest.raises(UserError, match=f"Identity gives its attention {named}"):
        AttentionInterface()[IMPLEMENTATION](torch.nn.Identity(), *torch.zeros(3, 1, 2, 4, 8), mask, **arguments)


def test_blocks_that_see_each_other_are_taken_only_if_there_are_none():
    create = masks.create_sliding_window_causal_mask
    of_text = _mask_of(create, block_sequence_ids=torch.tensor([[-1] * 4]))
    assert of_text == _mask_of(create) == (4096, True, None, False)
    with pytest.raises(RuntimeError, match="blocks that are not images"):
        _mask_of(create, block_sequence_ids=torch.tensor([[-1, 0, 0, -1]]))


def test_an_attention_function_of_the_user_s_is_not_replaced(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", lambda *_, **__: None)
    model = new_model("")
    model.config._attn_implementation = "mine"
    with pytest.raises(UserError, match="'mine' is not transformers' own"):
        use_attention(model, IMPLEMENTATION)


def _llama():
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**SIZES))


def _wrapped(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (LlamaMLP, "forward", NormedMLP.forward),
        (LlamaMLP, "forward", modeling_llama.LlamaRMSNorm.forward),
        (LlamaAttention, "forward", _wrapped(LlamaAttention.forward)),
        (modeling_llama, "rotate_half", _wrapped(modeling_llama.rotate_half)),
        (torch.nn.Linear, "forward", _wrapped(torch.nn.Linear.forward)),
    ],
)
def test_a_patched_family_is_probed_and_not_from_the_cache(monkeypatch, owner, name, patch):
    model = _llama()
    assert admission.tested_findings(model, 2) and admission.cached(lambda *_: 1, int, model, LAYOUT) == 1
    monkeypatch.setattr(owner, name, patch)
    assert not admission.tested_findings(model, 2) and admission.cached(lambda *_: 2, int, model, LAYOUT) == 2


def test_patched_code_is_not_taken_for_what_our_kernels_compute(monkeypatch):
    layer = _llama().model.layers[0]
    assert is_known_mlp(layer.mlp) and with_fused_rotary(layer.self_attn) != layer.self_attn.forward
    monkeypatch.setattr(LlamaMLP, "forward", NormedMLP.forward)
    monkeypatch.setattr(LlamaAttention, "forward", _wrapped(LlamaAttention.forward))
    assert not is_known_mlp(layer.mlp) and with_fused_rotary(layer.self_attn) == layer.self_attn.forward


def test_where_a_foreign_module_sits_decides_too():
    first, second = _llama(), _llama()
    first.model.layers[0].mlp.act_fn = second.model.layers[0].input_layernorm = torch.nn.Softmax(-1)
    assert not admission.tested_findings(first, 2)
    assert [admission.cached(lambda model, _: model is first, bool, each, LAYOUT) for each in (first, second)] == [1, 0]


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
    monkeypatch.setattr(admission, "probe", probed := mock.Mock(wraps=probe))
    assert admission.findings_for(new_model(""), LAYOUT) == findings and not probed.called
    admission.findings_for(new_model("normed"), LAYOUT)
    admission.findings_for(new_model(""), ParallelismConfig(tp=4))
    assert probed.call_count == 2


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


def test_models_prints_the_stored_census_which_has_no_failure(capsys):
    """`test_a_sample_of_the_census` runs some of its rows again, and `make census` runs them all."""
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
