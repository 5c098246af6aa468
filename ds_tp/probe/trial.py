"""The parity probe: tiny parallel copies of a model are compared with an unmodified one, to find the exact tiers."""

import copy
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.comm.simulated import SimulatedTopology, simulate
from ds_tp.config import ParallelismConfig
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import RunError, UserError
from ds_tp.hf.classifier import score_layer
from ds_tp.hf.hub_kernels import without_hub_kernels
from ds_tp.hf.moe import NO_BALANCING, balancing_of
from ds_tp.hf.own_loss import own_loss_of
from ds_tp.models.blocks.mlp import split_mlp
from ds_tp.models.blocks.vocabulary import ReplicatedHead
from ds_tp.models.images.inputs import TOKEN_TYPES
from ds_tp.models.objective import LazyLogits
from ds_tp.models.patching import hidden_of
from ds_tp.models.recurrence import torch_form
from ds_tp.models.reference import logits_of, per_document_loss
from ds_tp.models.spec import ModelSpec, ProbeResult, Sharding, find_layers, pattern_of
from ds_tp.models.stage import Stage
from ds_tp.probe.shrink import LONG_DOCUMENT, ORDINARY_TOKENS, brief, probed_config
from ds_tp.sharding.placement import placement_of
from ds_tp.sharding.shape import Chunk
from ds_tp.tensor_parallel.mappings import splits_sequence

TOLERANCE = 1e-4
_ROUNDING_MARGIN, _WIDEST_TOLERANCE = 10, 3e-3  # with these weights, a fault shows as 1e-2 or more
_NOISE_FLOOR = 1e-3  # of the total norm: a gradient that is zero in theory is all rounding
_BY_TOKEN = {nn.Identity, nn.Dropout, nn.Linear, nn.LayerNorm, nn.RMSNorm}
_DOCUMENTS = ([11, LONG_DOCUMENT], [LONG_DOCUMENT - 5, 3, 13])


def probe(model: Any, layout: ParallelismConfig) -> ProbeResult:
    """The best tiers at which `model` is exact in this layout. Only its class and its config are looked at."""
    is_balanced = balancing_of(model) is not None
    with undisturbed(), torch_form(model):
        try:
            trial = Trial(model)
        except UserError:
            raise
        except Exception as error:  # the model's own code may raise anything
            raise UserError(f"A tiny copy of {type(model).__name__} fails even untouched: {brief(error)}") from error
        findings = _best_tiers(trial, layout)
        if layout.pp > 1 and (problem := _shared_weight(model) or trial.pipeline_problem(findings)):
            raise UserError(
                f"{type(model).__name__} cannot be cut into pipeline stages: {problem.rstrip('.')}. "
                "Its layers share more than the hidden states. Set pp to 1; tp, cp and dp work."
            )
        if is_balanced and (problem := _balancing_problem(model, findings, layout)):
            raise UserError(
                f"The balancing loss of {type(model).__name__} cannot be computed exactly: {problem}. {NO_BALANCING}"
            )
    return _without_untried_parts(findings, model, trial.subject, layout)


def _balancing_problem(model: Any, findings: ProbeResult, layout: ParallelismConfig) -> str | None:
    try:
        trial = Trial(model, is_balanced=True)
    except Exception as error:  # the model's own code may raise anything
        return brief(error)
    problem = trial.problem(findings, layout.tp, min(layout.cp, 2))
    return problem or (trial.pipeline_problem(findings) if layout.pp > 1 else None)


def _without_untried_parts(
    findings: ProbeResult, model: Any, tried: nn.Module, layout: ParallelismConfig
) -> ProbeResult:
    """Lower the tiers of modules that the user put in, such as adapters, since the tiny copy did not have them.

    A block, an embedding or a head with such a module is replicated. One elsewhere makes the model run by document.
    """
    known = {type(module) for module in tried.modules()}

    def is_tried(module: nn.Module | None) -> bool:
        return module is None or all(type(inner) in known for inner in module.modules())

    blocks = ModelSpec.of(model, findings, layout.tp).all_blocks
    untried = {block.class_name for block in blocks if not is_tried(block.module)}
    findings = replace(findings, tiers={name: tier for name, tier in findings.tiers.items() if name not in untried})
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    covered = {
        inner for module in (*(block.module for block in blocks), *filter(None, ends)) for inner in module.modules()
    }
    if strangers := {type(module) for module in model.modules() if module not in covered} - known - _BY_TOKEN:
        with undisturbed(), torch.device("meta"):  # the tiny copy may lack some of a tower's
            strangers -= set(map(type, type(model)._from_config(copy.deepcopy(model.config)).modules()))
    if strangers and layout.pp > 1:
        raise UserError(
            f"{type(model).__name__} does not build a {min(each.__name__ for each in strangers)} itself, so the probe "
            "cannot show that a pipeline runs it exactly. Set pp to 1, or build it in the constructor of a subclass."
        )
    if strangers:
        return replace(findings, splits_vocabulary=False, sharding=Sharding.NONE)
    if all(map(is_tried, ends)):
        return findings
    return replace(findings, splits_vocabulary=False, sharding=min(findings.sharding, Sharding.LAYERS))


def _shared_weight(model: Any) -> str | None:
    """Name a weight that several layers share. A tiny copy may have too few layers to show that."""
    layers = find_layers(model)
    users = Counter(parameter for layer in layers for parameter in layer.parameters())
    return next((f"several layers use {name}" for name, each in layers.named_parameters() if users[each] > 1), None)


def _best_tiers(trial: "Trial", layout: ParallelismConfig) -> ProbeResult:
    ladders = ModelSpec.of(trial.subject, trial.findings, layout.tp).ladders()
    most = Sharding.EVERYWHERE if splits_sequence(layout.tp_mode) and layout.tp > 1 else Sharding.CONTEXT
    best = replace(trial.findings, sharding=most, tiers={name: each[0] for name, each in ladders.items()})
    problems: dict[str, str | None] = {}

    def passes(findings: ProbeResult) -> bool:
        if (key := repr(findings)) not in problems:
            problems[key] = trial.problem(findings, layout.tp, min(layout.cp, 2))
        return problems[key] is None

    if passes(best := replace(best, splits_vocabulary=True)):
        return best
    # Find the plainest form that is exact, and then improve on it one block at a time.
    lowest = replace(trial.findings, tiers={name: each[-1] for name, each in ladders.items()})
    bases = (replace(lowest, sharding=Sharding.CONTEXT), lowest, replace(lowest, needs_eager=True))
    if not (found := next(filter(passes, bases), None)):
        raise UserError(
            f"{type(trial.subject).__name__} does not equal itself when it is run one document at a time, even with "
            f"every block replicated: {problems[repr(bases[-1])]}. No layout can train it."
        )
    found = next(filter(passes, [replace(found, splits_vocabulary=True)]), found)
    if not passes(improved := replace(found, tiers=best.tiers)):
        improved = found
        for name, ladder in ladders.items():
            better = [replace(improved, tiers={**improved.tiers, name: tier}) for tier in ladder[:-1]]
            improved = next(filter(passes, better), improved)
    further = [each for each in reversed(Sharding) if improved.sharding and improved.sharding < each <= most]
    further = [each for each in further if improved.splits_vocabulary or each is not Sharding.EVERYWHERE]
    return next(filter(passes, (replace(improved, sharding=each) for each in further)), improved)


class Trial:
    """A tiny copy of a model, with its reference loss and gradients on packed, partly masked rows.

    Attributes:
        findings: the facts that the unmodified model shows, with every block at its last tier.
    """

    def __init__(self, model: Any, *, is_balanced: bool = False, layers: int | None = None) -> None:
        generator = torch.Generator().manual_seed(0)
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _DOCUMENTS])
        tokens = min(ORDINARY_TOKENS, getattr(model.config.get_text_config(), "vocab_size", ORDINARY_TOKENS))
        input_ids = torch.randint(tokens, positions.shape, generator=generator)
        labels = input_ids.masked_fill(torch.rand(positions.shape, generator=generator) < 0.2, IGNORE_INDEX)
        self._samples = {"input_ids": input_ids, "labels": labels, "position_ids": positions}
        hf_config = probed_config(type(model), model.config, layers or layers_of_every_kind(model))
        if getattr(text := hf_config.get_text_config(decoder=True), "output_router_logits", False):
            text.output_router_logits, text.router_aux_loss_coef = is_balanced, 1.0
        if score_layer(model):  # With a label for each token, it can be tried as a language model.
            hf_config.num_labels = tokens
        self._prepare(type(model), hf_config)

    def problem(self, findings: ProbeResult, tp: int, cp: int) -> str | None:
        """Run a copy at these tiers on simulated ranks. Returns how it differs from the reference, or None."""
        mode = "reduce_scatter" if findings.sharding >= Sharding.LAYERS else "all_reduce"
        layout = ParallelismConfig(tp=tp, cp=cp, tp_mode=mode)  # type: ignore[arg-type]

        def one_rank(topology: Any) -> tuple[float, nn.Module]:
            spec = ModelSpec.of(copy.deepcopy(self.subject), findings, tp, topology.tp_pg.rank())
            return self._loss_of([Stage(spec, topology, layout, [Chunk(range(len(spec.layers)))])]), spec.model

        try:
            losses, models = zip(*simulate(tp, cp, one_rank), strict=True)
        except (MemoryError, TimeoutError) as error:  # no fault of the model's, so it must not be remembered as one
            raise RunError(f"The parity probe could not finish: {brief(error)}") from error
        except Exception as error:
            return brief(error)
        differences = (self._difference(sum(losses[rank::tp]), models[rank::tp], models) for rank in range(tp))
        return next(filter(None, differences), None)

    def pipeline_problem(self, findings: ProbeResult) -> str | None:
        """Like `problem`, but with a pipeline stage for each layer and one for the head."""
        if not (count := len(find_layers(self.subject))):
            return "it has no list of layers"
        layout, stages = ParallelismConfig(pp=count + 1), []
        try:
            for index in range(count + 1):
                spec = ModelSpec.of(copy.deepcopy(self.subject), findings, 1)
                chunk = Chunk(range(index, min(index + 1, count)), index == 0, index == count)
                stages.append(Stage(spec, SimulatedTopology(pp_rank=index), layout, [chunk]))  # type: ignore[arg-type]
            names = [
                name
                for stage in stages
                for name, each in stage.model.named_parameters()
                if each is not stage.tied_weight
            ]
            if shared := [name for name in names if names.count(name) > 1 or name not in self._grads]:
                return f"{shared[0]} is used by several layers"
            return self._difference(self._loss_of(stages), [stage.model for stage in stages])
        except Exception as error:
            return brief(error)

    def _prepare(self, model_class: Any, hf_config: Any) -> None:
        torch.default_generator.manual_seed(0)
        self.subject = randomized(model_class._from_config(copy.deepcopy(hf_config), dtype=torch.float32)).train()
        # Only the eager form is sure to apply everything, such as a soft cap.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        reference = model_class._from_config(hf_config, **eager, dtype=torch.float32)
        reference.load_state_dict(self.subject.state_dict())
        self.findings = self._observe(randomized(reference, weights=False).train())
        if self.findings.is_random:
            reference.eval(), self.subject.eval()
        self._reference, self._loss = reference, float(per_document_loss(reference, self._samples))
        self._grads = {name: parameter.grad for name, parameter in reference.named_parameters()}
        self._norm = math.hypot(*(float(grad.norm()) for grad in self._grads.values() if grad is not None))
        if not (math.isfinite(self._loss) and 0 < self._norm < math.inf):
            raise UserError(
                f"A tiny copy of {model_class.__name__} has the loss {self._loss} and the gradient norm {self._norm}."
            )
        used = {pattern_of(name) for name, grad in self._grads.items() if grad is not None}
        self.findings = replace(self.findings, unused=tuple(sorted(set(map(pattern_of, self._grads)) - used)))

    @cached_property
    def _rounding(self) -> dict[str, float]:
        """How far each gradient moves when the weights move by a rounding. A recurrence can magnify that."""
        nudged = copy.deepcopy(self._reference)
        for parameter in (each for each in nudged.parameters() if each.is_floating_point()):
            parameter.detach().mul_(1 + 2**-23 * torch.randn_like(parameter))
        nudged.zero_grad()
        per_document_loss(nudged, self._samples)
        grads = ((name, each.grad, self._grads[name]) for name, each in nudged.named_parameters())
        return {
            name: float((grad - true).norm()) for name, grad, true in grads if grad is not None and true is not None
        }

    def _observe(self, reference: Any) -> ProbeResult:
        layers, outputs, state = find_layers(reference), list[Any](), torch.get_rng_state()
        hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output)) for layer in layers]
        reshaping = set[str]()

        def note_shape(module: nn.Module, inputs: Any, output: Any) -> None:
            if not (isinstance(output, Tensor) and inputs and output.shape == getattr(inputs[0], "shape", None)):
                reshaping.add(type(module).__name__)

        hooks += [module.register_forward_hook(note_shape) for module in layers.modules() if split_mlp(module, 1, 0)]
        logits_of(reference, self._samples["input_ids"][:1], torch.arange(sum(_DOCUMENTS[0]))[None])
        for hook in hooks:
            hook.remove()
        findings = ProbeResult(is_random=not torch.equal(state, torch.get_rng_state()), own_loss=own_loss_of(reference))
        findings = replace(findings, ignores_token_types=_ignores_token_types(reference, self._samples["input_ids"]))
        findings = replace(findings, reshaping_mlps=tuple(sorted(reshaping)))
        if not outputs:
            return findings
        in_layers = set(layers.parameters())
        outside = {
            name: each for name, each in reference.named_parameters() if each not in in_layers and each.requires_grad
        }
        grads = torch.autograd.grad(hidden_of(outputs[-1]).sum(), list(outside.values()), allow_unused=True)
        prologue = {pattern_of(name) for name, grad in zip(outside, grads, strict=True) if grad is not None}
        count = None if isinstance(outputs[0], Tensor) else len(outputs[0])
        return replace(findings, layer_outputs=count, prologue=tuple(sorted(prologue)))

    def _loss_of(self, stages: list[Stage]) -> float:
        """Run forward and backward, and return this cp rank's term."""
        batch = stages[0].batch_of(self._samples)
        output: Any = None
        for stage in stages:
            output = stage.run(batch, output, stage.chunks[0])
        assert isinstance(output, LazyLogits)
        if stages[-1].is_classifier:
            output = output._replace(head=ReplicatedHead())
        loss = output.local_loss_sum(1 / batch.counted)
        (loss + output.weighted_balancing()).backward()
        return loss.item()

    def _difference(self, loss: float, models: Any, of_all_ranks: Any = ()) -> str | None:
        """Compare one tp rank's gradients, summed over `models`, with the reference.

        An expert's gradient is summed over the models of all ranks.
        """
        if not abs(loss - self._loss) <= TOLERANCE * abs(self._loss):
            return f"the loss is {loss:.5g}, not {self._loss:.5g}"
        held = [dict(model.named_parameters()) for model in models]
        for name, true in self._grads.items():
            if true is not None:
                parameters = [each[name] for each in held if name in each]
                placement = placement_of(parameters[0]) if parameters else None
                if placement and placement.ep:
                    parameters = [model.get_parameter(name) for model in of_all_ranks]
                true = placement.take(true) if placement else true
                error = (sum(each.grad for each in parameters if each.grad is not None) - true).norm()
                size = max(float(true.norm()), _NOISE_FLOOR * self._norm)
                is_close = error <= _WIDEST_TOLERANCE * size
                if not (error <= TOLERANCE * size or (is_close and error <= _ROUNDING_MARGIN * self._rounding[name])):
                    return f"the gradient of {name} is off by {float(error / true.norm()):.1e}"
        return None


@torch.no_grad()
def _ignores_token_types(model: Any, input_ids: Tensor) -> bool:
    """Types of 0 mean text to Gemma 3, but GPT-2 embeds them."""

    def logits(**types: Tensor) -> Tensor:
        with torch.random.fork_rng([]):
            return model(input_ids=input_ids[:1, :8], use_cache=False, **types).logits

    taken = inspect.signature(model.forward).parameters.keys() & TOKEN_TYPES
    try:
        return not taken or torch.allclose(logits(), logits(**dict.fromkeys(taken, 0 * input_ids[:1, :8])), atol=1e-5)
    except Exception:  # the model's own code may raise anything
        return False


@torch.no_grad()
def randomized(model: nn.Module, *, weights: bool = True) -> nn.Module:
    """Turn dropout off, and draw weights that keep activations near 1. A weight of 0 or 1 could hide a fault.

    So could a recurrent state that decays within a few tokens, as it does by default.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for name, parameter in (each for each in model.named_parameters() if weights and each[1].is_floating_point()):
        if name.endswith("A_log"):
            parameter.uniform_(-4, -2)
        elif parameter.ndim > 1 and parameter.requires_grad:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def layers_of_every_kind(model: nn.Module) -> int:
    """The least number of first layers that includes every kind of layer, by its classes and its switches."""

    def kind(layer: nn.Module) -> list[object]:
        settings = (vars(module).items() for module in layer.modules())
        switches = [(key, value) for items in settings for key, value in items if isinstance(value, str | bool | None)]
        return [{type(module) for module in layer.modules()}, set(switches)]

    kinds = list(map(kind, find_layers(model)))
    return max([2, *(kinds.index(each) + 1 for each in kinds)])


@contextmanager
def undisturbed() -> Iterator[None]:
    """Isolate the probe from the caller's generator, device and grad mode, and keep its messages out of the log."""
    from transformers.utils import logging

    verbosity, threads = logging.get_verbosity(), torch.get_num_threads()
    torch.set_num_threads(1)  # more would only wait for each other
    logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng([]),
            torch.device("cpu"),
            torch.enable_grad(),
            without_hub_kernels(),
        ):
            yield
    finally:
        logging.set_verbosity(verbosity)
        torch.set_num_threads(threads)
