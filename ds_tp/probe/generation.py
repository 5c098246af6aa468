"""The parity probe for generation. It checks that a split model's cache, padding and attention are exact."""

import copy
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ds_tp.comm.simulated import SimulatedGroup, simulate
from ds_tp.config import ParallelismConfig, TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.hf.config import build_model
from ds_tp.hf.config_checks import ropes_of
from ds_tp.models.inference import InferenceForm, InferenceModel
from ds_tp.models.recurrence import torch_form
from ds_tp.models.spec import ProbeResult
from ds_tp.probe.admission import cached, findings_for, tested_findings
from ds_tp.probe.shrink import LONG_DOCUMENT, ORDINARY_TOKENS, brief, tiny_config
from ds_tp.probe.trial import TOLERANCE, layers_of_every_kind, randomized, undisturbed

_NEW_TOKENS = 4
_LENGTHS = (1, 9, LONG_DOCUMENT - _NEW_TOKENS)


def inference_form(model: Any, tp: int) -> InferenceForm:
    """The fastest form in which `model` generates exactly. Raises `UserError` if there is none."""
    if findings := tested_findings(model, tp):
        return InferenceForm(findings)
    return cached(_probe, InferenceForm, model, ParallelismConfig(tp=tp, tp_mode=TensorParallelLinearMode.ALL_REDUCE))


def _probe(model: Any, layout: ParallelismConfig) -> InferenceForm:
    findings = findings_for(model, layout)
    # Dynamic rope follows the longest row of a batch, but only at lengths that the probe does not reach.
    may_pad = all(rope["rope_type"] != "dynamic" for rope in ropes_of(model.config.get_text_config()))
    with undisturbed(), torch_form(model):
        trial = _Trial(model)
        for choices in product(
            (findings, ProbeResult()), (True, False), dict.fromkeys((may_pad, False)), (False, True)
        ):
            if not (problem := trial.problem(form := InferenceForm(*choices), layout.tp)):
                return form
    raise UserError(
        f"A tiny copy of {type(model).__name__} does not generate, even with every block replicated, one prompt at a "
        f"time and no cache: {problem}."
    )


class _Trial:
    def __init__(self, model: Any) -> None:
        self._hf_config = tiny_config(type(model), model.config, layers_of_every_kind(model))
        self._subject, self._expected = self._build(), cache(self._untouched_logits)
        tokens = min(ORDINARY_TOKENS, len(self._subject.get_input_embeddings().weight))
        self._prompts = [torch.randint(tokens, (length,)).tolist() for length in _LENGTHS]

    def problem(self, form: InferenceForm, tp: int) -> str | None:
        """Say how this form differs from the unmodified model, or return None if it does not."""
        try:
            expected = self._expected(form.use_cache)
            results = simulate(tp, 1, lambda ranks: self._logits(copy.deepcopy(self._subject), form, ranks.tp_pg))
            error = float((torch.stack(results) - expected).norm(dim=-1).div(expected.norm(dim=-1)).max())
        except Exception as failure:  # the model's own code may raise anything
            return brief(failure)
        return None if error <= TOLERANCE else f"its logits are off by {error:.1e}"

    def _build(self, **options: Any) -> Any:
        torch.default_generator.manual_seed(0)
        return randomized(build_model(self._hf_config, **options))

    def _untouched_logits(self, use_cache: bool) -> Tensor:
        # Only the eager form is sure to apply everything, such as a soft cap.
        replicated = InferenceForm(ProbeResult(), use_cache, takes_padding=False)
        eager = self._build(attn_implementation="eager", experts_implementation="eager")
        return self._logits(eager, replicated, SimulatedGroup())

    def _logits(self, model: Any, form: InferenceForm, pg: Any) -> Tensor:
        """Generate, and return the logits as `[prompts, new tokens, vocabulary]`."""
        sharded = InferenceModel(model, form, pg)
        settings = {"max_new_tokens": _NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
        batches = [self._prompts] if form.takes_padding else [[prompt] for prompt in self._prompts]
        return torch.cat([torch.stack(sharded.generate(batch, settings).logits, 1) for batch in batches])
