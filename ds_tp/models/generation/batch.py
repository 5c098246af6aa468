"""Generating for a batch on all ranks: dividing its rows, seeding the draws, keeping in step, joining the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention import sdpa_kernel

from ds_tp.comm import collectives
from ds_tp.comm.meter import ROLLOUT, phase
from ds_tp.comm.topology import Topology
from ds_tp.errors import UserError
from ds_tp.kernels.choice import DECODING_BACKENDS, compiles
from ds_tp.models.blocks.score import NO_NEXT_TOKEN
from ds_tp.models.generation.mode import generating
from ds_tp.models.generation.partitions import gathered_weights
from ds_tp.models.generation.request import Request
from ds_tp.models.spec import GenerationForm
from ds_tp.models.stage import Stage
from ds_tp.sharding.random import derive_seed, draw_seed
from ds_tp.sharding.splits import even_split


@torch.inference_mode(False)  # training may take the result
@torch.no_grad()
@phase(ROLLOUT)
def generate(stage: Stage, pg: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    """Run transformers' `generate` on the stage's model, with its arguments. All ranks must call it.

    `pg` is the topology's `cp_pg` or `dp_cp_pg`. Its ranks must be given the same prompts. They divide the rows among
    them, and all get the full result.
    """
    topology = stage.topology
    _check_model(stage)
    request, axes = Request(stage, args, kwargs), _sharing_axes(topology, pg)
    if not topology.all_equal([request.inputs, request.images and request.images.summary], *axes):
        raise UserError(
            f"Ranks that differ only in {' or '.join(axes)} gave generate different prompts. Give them the same ones, "
            "and seed any random choice of prompts alike on those ranks."
        )
    form = stage.generation_form()
    if request.images:  # the model's own code adds deepstack features to full rows
        form = replace(form, shards_prompt=False)
    _check_form(stage, form, request)
    is_divided, given = not request.needs_all_rows, request.inputs["input_ids"]
    # Ranks draw alike where they run the same rows.
    row_group = 0 if "dp" in axes else topology.dp_rank, pg.rank() if is_divided else 0
    # The ranks of a split head gather the same logits anyway. Other ranks with the same rows might round differently.
    replicas = [topology.tp_pg] if stage.head.is_replicated else []
    replicas += [] if is_divided else [pg]
    with (
        _seeded(topology, pg, row_group) if request.settings.do_sample else nullcontext(),
        _without_new_kernels(topology.device),
        sdpa_kernel(DECODING_BACKENDS),
        generating(stage, form),
        gathered_weights(stage) as gathers_each_pass,
    ):
        experts_span_rows = stage.ep and topology.tensor_parallel_size % stage.ep
        with _in_step(stage.model, topology) if gathers_each_pass or experts_span_rows else nullcontext():
            _agree_on_logits(stage.model, [group for group in replicas if group.size() > 1])
            rows = even_split(len(given), pg.size())[pg.rank()] if is_divided else range(len(given))
            outputs = _run_rows(request, rows, form, topology.device)
        output = _joined(outputs, rows, request, pg, topology.device) if is_divided else outputs[0]
    if not topology.all_equal(output if isinstance(output, Tensor) else output.sequences, *axes):
        raise UserError(
            "Ranks with the same prompts generated different tokens. Give them the same settings, and let no logits "
            "processor or stopping criterion depend on the rank."
        )
    return output.to(given.device) if isinstance(output, Tensor) else replace(output, cache=None)  # it has local heads


def _check_model(stage: Stage) -> None:
    if stage.is_classifier:
        raise UserError(NO_NEXT_TOKEN)
    if stage.layout.pp > 1:
        raise UserError("generate does not work with pp. Set pp to 1, or run ds-tp generate on a checkpoint.")
    if any(parameter.is_meta for parameter in stage.model.parameters()):
        raise UserError("The model has no weights yet. Call ds_tp.initialize with its weights before generate.")
    if not stage.is_zero_3 and stage.model.device != stage.topology.device:  # as `initialize` would
        stage.model.to(stage.topology.device)


def _check_form(stage: Stage, form: GenerationForm, request: Request) -> None:
    if form.problem:
        raise UserError(f"{form.problem} Run ds-tp generate on a checkpoint, or generate from an export.")
    if not form.takes_padding and request.needs_all_rows and request.left_padding() != [0]:
        raise UserError(
            f"A batch would change the answers of {type(stage.model).__name__}, so its prompts run one at a time. "
            f"With {request.needs_all_rows}, give generate one prompt with no padding."
        )


def _sharing_axes(topology: Topology, pg: ProcessGroup) -> list[str]:
    """The axes along which ranks have the same prompts."""
    return ["tp", *["cp"] * (pg.size() > 1), *["dp"] * (pg.size() > topology.context_parallel_size)]


def _run_rows(request: Request, rows: range, form: GenerationForm, device: torch.device) -> list[Any]:
    if form.takes_padding:
        return [request.run(slice(rows.start, rows.stop), device, use_cache=form.use_cache)] if rows else []
    padding = request.left_padding()
    return [request.run(slice(row, row + 1), device, use_cache=form.use_cache, skipped=padding[row]) for row in rows]


def _joined(outputs: Sequence[Tensor], rows: range, request: Request, pg: ProcessGroup, device: torch.device) -> Tensor:
    """Gather all ranks' sequences, and pad them to the longest."""
    copies, pad_id = request.settings.num_return_sequences or 1, request.pad_id
    longest = torch.tensor([max((each.shape[1] for each in outputs), default=0)], device=device)
    shape = len(request.inputs["input_ids"]) * copies, max(collectives.all_gather(longest, pg)().tolist())
    term, start = torch.zeros(shape, dtype=torch.long, device=device), rows.start * copies
    for sequences in outputs:
        local = term[start : (start := start + len(sequences))]
        local.fill_(pad_id)[:, : sequences.shape[1]] = sequences
    return collectives.all_reduce(term, pg)()


@contextmanager
def _seeded(topology: Topology, pg: ProcessGroup, row_group: object) -> Iterator[None]:
    """Give the ranks that share the prompts their first rank's generators, and then seed this block by `row_group`.

    Afterwards, the CPU's generator has made one draw and the device's none, however many tokens each rank has drawn.
    """
    device = topology.device
    on_device = [device] * (device.type == "cuda")
    generators = [torch.default_generator, *(torch.cuda.default_generators[each.index] for each in on_device)]
    for generator in generators:
        state = generator.get_state().to(device)
        for group in (topology.tp_pg, pg):
            collectives.broadcast(state, 0, group)
        generator.set_state(state.cpu())
    seed = derive_seed(draw_seed(), row_group)
    with torch.random.fork_rng(on_device):
        for generator in generators:
            generator.manual_seed(seed)
        yield


def _without_new_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Use the kernels that are compiled already. New ones would use up the few shapes that torch allows training."""
    return torch.compiler.set_stance("eager_on_recompile") if compiles(device) else nullcontext()


def _agree_on_logits(model: Any, groups: Sequence[ProcessGroup]) -> None:
    """Give all ranks of these groups the first one's logits. Ranks that chose different tokens could hang."""
    inner: Callable[..., Any] = model.forward

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        for group in groups:
            output.logits = collectives.broadcast(output.logits[:, -1:].contiguous(), 0, group)
        return output

    if groups:
        model.forward = forward


@contextmanager
def _in_step(model: Any, topology: Topology) -> Iterator[None]:
    """Make all ranks run equally many passes: one that has finished runs a single token until the others have too.

    Before each pass, the ranks count those that are still at work. Only a rank that has finished waits for the count.
    """
    inner: Callable[..., Any] = model.forward

    def count_busy(is_busy: int) -> Tensor:
        return collectives.all_reduce(torch.full((1,), is_busy, device=topology.device), topology.dp_cp_pg)()

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        count_busy(1)
        return inner(*args, **kwargs)

    model.forward = forward
    yield
    while count_busy(0).item():
        inner(input_ids=torch.zeros(1, 1, dtype=torch.long, device=topology.device), use_cache=False)
