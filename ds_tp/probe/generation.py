"""The parity probe for generation. It checks that a sharded model's cache, padding and attention are exact."""

import copy
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from ds_tp.comm.simulated import simulate
from ds_tp.config import ParallelismConfig
from ds_tp.hf.config_checks import ropes_of
from ds_tp.hf.fields import HfConfig
from ds_tp.models.generation.mode import generating
from ds_tp.models.recurrence import torch_form
from ds_tp.models.spec import GenerationForm, ModelSpec, ProbeResult
from ds_tp.models.stage import Stage
from ds_tp.probe.admission import cached, findings_for, tested_findings
from ds_tp.probe.shrink import LONG_DOCUMENT, ORDINARY_TOKENS, brief, tiny_config
from ds_tp.probe.trial import TOLERANCE, layers_of_every_kind, randomized, undisturbed
from ds_tp.sharding.shape import Chunk

_NEW_TOKENS = 4
_LENGTHS = (1, 9, LONG_DOCUMENT - _NEW_TOKENS)


def generation_form(
    model_class: Any, hf_config: HfConfig, findings: ProbeResult, layout: ParallelismConfig
) -> GenerationForm:
    """The fastest form in which such a model generates exactly, if it is sharded at the tiers of `findings`."""
    layout = ParallelismConfig(tp=layout.tp, tp_mode=layout.tp_mode)  # the other axes only divide the rows
    with undisturbed(), torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(hf_config), attn_implementation="eager")
    if findings == tested_findings(model, layout.tp):
        return GenerationForm(shards_prompt=findings.shards_sequence_in_layers(layout))
    return cached(_probe, GenerationForm, model, layout, findings)


def findings_for_generation(model: Any, layout: ParallelismConfig) -> tuple[ProbeResult, GenerationForm]:
    """For a model that will not train: the tiers of training if it generates at those, or else the last ones."""
    for findings in (findings_for(model, layout), ProbeResult()):
        if not (form := generation_form(type(model), model.config, findings, layout)).problem:
            break
    return findings, form


def _probe(model: Any, layout: ParallelismConfig, findings: ProbeResult) -> GenerationForm:
    # Dynamic rope follows the longest row of a batch, but only at lengths that the probe does not reach.
    may_pad = all(rope["rope_type"] != "dynamic" for rope in ropes_of(model.config.get_text_config()))
    may_shard = findings.shards_sequence_in_layers(layout)
    choices = (True, False), (may_pad, False), (False, True), (may_shard, False)
    with undisturbed(), torch_form(model), torch.autocast("cpu", enabled=False):
        trial = _Trial(model, findings, layout)
        for form in dict.fromkeys(GenerationForm(*each) for each in product(*choices)):
            if not (problem := trial.problem(form)):
                return form
    return GenerationForm(
        problem=f"A tiny copy of {type(model).__name__} does not generate on its shards, even with one prompt at a "
        f"time and no cache: {str(problem).rstrip('.')}."
    )


class _Trial:
    def __init__(self, model: Any, findings: ProbeResult, layout: ParallelismConfig) -> None:
        self._model_class, self._findings, self._layout = type(model), findings, layout
        self._hf_config = tiny_config(type(model), model.config, layers_of_every_kind(model))
        if getattr(text := self._hf_config.get_text_config(decoder=True), "output_router_logits", False):
            text.output_router_logits = False
        self._subject, self._expected = self._build(), cache(self._untouched_logits)
        tokens = min(ORDINARY_TOKENS, len(self._subject.get_input_embeddings().weight))
        self._prompts = [torch.randint(tokens, (length,)) for length in _LENGTHS]

    def problem(self, form: GenerationForm) -> str | None:
        """Say how this form differs from the unmodified model, or return None if it does not."""

        def one_rank(topology: Any) -> Tensor:
            spec = ModelSpec.of(copy.deepcopy(self._subject), self._findings, self._layout.tp, topology.tp_pg.rank())
            with generating(Stage(spec, topology, self._layout, [Chunk(range(len(spec.layers)))]), form):
                return self._logits(spec.model, form)

        try:
            expected, results = self._expected(form.use_cache), simulate(self._layout.tp, 1, one_rank)
            error = float((torch.stack(results) - expected).norm(dim=-1).div(expected.norm(dim=-1)).max())
        except Exception as failure:  # the model's own code may raise anything
            return brief(failure)
        return None if error <= TOLERANCE else f"its logits are off by {error:.1e}"

    def _build(self, **options: Any) -> Any:
        torch.default_generator.manual_seed(0)
        model = self._model_class._from_config(copy.deepcopy(self._hf_config), dtype=torch.float32, **options)
        model.generation_config = GenerationConfig()  # or it would fill in what a call leaves unset
        return randomized(model).eval()

    def _untouched_logits(self, use_cache: bool) -> Tensor:
        # Only the eager form is sure to apply everything, such as a soft cap.
        eager = self._build(attn_implementation="eager", experts_implementation="eager")
        return self._logits(eager, GenerationForm(use_cache, takes_padding=False))

    def _logits(self, model: Any, form: GenerationForm) -> Tensor:
        """Generate, and return the logits as `[prompts, new tokens, vocabulary]`."""
        settings = {"max_new_tokens": _NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
        config = GenerationConfig(use_cache=form.use_cache, pad_token_id=0, **settings)
        batches = [self._prompts] if form.takes_padding else [[prompt] for prompt in self._prompts]
        outputs = [model.generate(**left_padded(each), generation_config=config, synced_gpus=False) for each in batches]
        return torch.cat([torch.stack(output.logits, 1) for output in outputs])


def left_padded(prompts: list[Tensor]) -> dict[str, Tensor]:
    """The inputs of `generate` for these prompts. The padding is masked, so any ordinary token will do."""
    fields = {"input_ids": prompts, "attention_mask": list(map(torch.ones_like, prompts))}
    return {name: pad_sequence(rows, batch_first=True, padding_side="left") for name, rows in fields.items()}
