"""A pipeline rank's part of a language model, and how it runs a micro-batch through the model's original `forward`."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch, ContextParallelCollator, Samples
from ds_tp.errors import UserError
from ds_tp.hf.own_loss import OwnLoss, check_own_loss
from ds_tp.hf.towers import has_vision_tower
from ds_tp.models.activations import Checkpoints
from ds_tp.models.blocks.score import NO_NEXT_TOKEN, ScoreHead
from ds_tp.models.images.decoder import mutual_spans
from ds_tp.models.images.inputs import PIXELS, Images, has_images, refuse_other_media
from ds_tp.models.images.tower import Tower
from ds_tp.models.install import install
from ds_tp.models.lora.record import Lora
from ds_tp.models.measure import shape_of
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.patching import override_attrs
from ds_tp.models.pipeline_cut import PipelineCut
from ds_tp.models.routing import Routing
from ds_tp.models.spec import GenerationForm, ModelSpec
from ds_tp.models.state import ForwardState, current_state, running
from ds_tp.sharding.random import derive_seed, draw_seed
from ds_tp.sharding.shape import Chunk


class Stage:
    """Shards the spec's model in place, and keeps this rank's chunks of its layers. With pp 1, that is all of them.

    Attributes:
        layers: the indices of this rank's layers.
        ep: the number of ranks over which the experts are sharded, or 0 if they are data-parallel like other weights.
        tied_weight: the weight that the embedding and the head share, on the stages that hold it.
        routing: the routers' balancing loss and the experts' loads.
        tower: runs the images, or is None if the model is to take only text.
        original_forwards: what each module held as its `forward` before it was sharded, or None for its class's.
        generation_form: returns how the model generates. All ranks must call it, since it may run the probe.
    """

    def __init__(
        self,
        spec: ModelSpec,
        topology: Topology,
        layout: ParallelismConfig,
        chunks: list[Chunk],
        lora: Lora | None = None,
    ) -> None:
        self.spec, self.model, self.head, self.lora = spec, spec.model, spec.head, lora
        self.topology, self.layout, self.chunks = topology, layout, chunks
        self.collate = ContextParallelCollator(topology, layout.tp_mode, layout.cp_mode, layout.ulysses_size)
        self.routing = Routing(spec, topology)
        self.ep = layout.ep if spec.dispatched_blocks() and layout.ep * layout.tp > 1 else 0
        self._cut = PipelineCut(spec, chunks)
        self.layers, self.tied_weight = self._cut.layers, self._cut.tied_weight
        self._is_random, self._original_forward = spec.draws_random_numbers(), spec.model.forward
        self._mask_dimensions = _mask_dimensions(spec)
        self._checkpoints = None
        if layout.recomputes_layers and not spec.has_plan:
            hidden_size = shape_of(spec.model.config).hidden
            self._checkpoints = Checkpoints(layout, topology, sorted(self.layers), hidden_size)
        self.original_forwards = {module: vars(module).get("forward") for module in spec.model.modules()}
        self.generation_form: Callable[[], GenerationForm] = GenerationForm
        self._partial_grads = install(
            spec, topology, layout, self._cut, self.routing, has_pending_collectives=bool(self.ep or lora)
        )
        self.tower = Tower(spec, form, topology, layout) if (form := spec.findings.images) else None

    def take_over(self, script_forward: Callable[..., Any]) -> None:
        """Become the model's `forward`. The engine calls it with a `MicroBatch`; other calls go to `script_forward`."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], MicroBatch):
                return self.forward(*args, **kwargs)
            if self.layout.pp > 1:
                raise UserError("This rank holds one pipeline stage. Use ds_tp.train_step or ds_tp.token_logprobs.")
            return script_forward(*args, **kwargs)

        self.model.forward, self.model.ds_tp_stage = update_wrapper(forward, script_forward), self

    def batch_of(self, samples: Samples) -> Batch:
        """This cp rank's tokens of the samples, with their images."""
        return replace(self.collate(samples), images=self.images_in(samples))

    def images_in(self, samples: Samples) -> Images | None:
        """The images that come with the samples, if any. Refuses what the model does not take."""
        refuse_other_media(samples)
        if not has_images(samples):
            return None
        self.check_takes_images()
        return Images.of(samples, self.model.config.image_token_id)

    def check_takes_images(self) -> None:
        if not (self.tower or has_vision_tower(self.model)):
            raise UserError(f"The batch has {PIXELS}, but {type(self.model).__name__} has no vision tower.")
        if not self.tower:
            raise UserError(
                f"The batch has {PIXELS}, but the model was sharded for text alone. Pass images=True to parallelize, "
                "or to a trainer with ParallelTrainerMixin."
            )

    def forward(self, micro_batch: MicroBatch, hidden_states: Tensor | None = None) -> Any:
        """Run one chunk. The last one returns the micro-batch's objective, and any other its hidden states."""
        output = self.run(micro_batch.batch, hidden_states, self.chunks[micro_batch.chunk])
        return micro_batch.objective(output) if isinstance(output, LazyLogits) else output

    def run(self, batch: Batch, received: Tensor | None, chunk: Chunk) -> Tensor | LazyLogits:
        """Run a chunk on the batch's tokens, or on the hidden states `received` from the chunk before it."""
        if batch.images:  # a teacher runs its student's batch
            self.check_takes_images()
        routing, grads = self.routing, self._partial_grads
        weights = grads.bucket_for(chunk.layers)
        state = ForwardState(
            batch,
            batch.split,
            self.topology.tp_pg.rank(),
            weights,
            self._draw_seed(),
            membership=routing.membership(batch),
            checkpoints=self._checkpoints,
            tiles=self._begin_checkpoints(batch),
            mutual_spans=mutual_spans(batch),
        )
        received = routing.begin(batch, received)
        is_sharded = self.spec.shards_sequence_at_ends(self.layout)
        with override_attrs(grads.outside_layers(weights)), running(state, sequence_parallel=is_sharded):
            if self.spec.findings.sharding:
                output = self._cut.run(partial(self._forward_packed, batch), received, chunk)
            else:
                output = self._run_by_document(batch, received, chunk)
        if not chunk.is_last:
            return routing.hand_on(output)
        return LazyLogits(output, self.head, batch, routing.loss(), routing.coefficient)

    def end_step(self) -> None:
        """All ranks must call it after each step that updates the weights."""
        if self._checkpoints:
            self._checkpoints.end_step()

    @property
    def planned_host_bytes(self) -> int:
        """The host memory that the next step will take beyond what the last one did."""
        return self._checkpoints.planned_host_bytes if self._checkpoints else 0

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.head, ScoreHead)

    @property
    def is_zero_3(self) -> bool:
        return hasattr(next(self.model.parameters()), "ds_id")

    def check_same_samples(self, samples: Samples) -> None:
        compared = {name: values for name, values in samples.items() if name != PIXELS}  # only one rank reads an image
        if not self.topology.all_equal(compared, "pp", "cp", "tp"):
            raise UserError(
                "Ranks that differ only in tp, cp or pp were given different samples. Seed your shuffles, and key your "
                "sampler on context.dp_rank. For transformers.Trainer, use ds_tp.ParallelTrainerMixin."
            )

    def check_loss(self, accepted: OwnLoss = OwnLoss.UNSHIFTED) -> None:
        """Refuse to compute cross-entropy for a model whose original `forward` computes another loss."""
        if self.is_classifier:
            raise UserError(NO_NEXT_TOKEN)
        check_own_loss(self.model, self.spec.findings.own_loss, accepted)

    def weight_readers(self) -> dict[nn.Module, list[nn.Parameter]]:
        """For ZeRO-3: the modules that read other modules' weights, each with the weights to gather for it."""
        grads, head = self._partial_grads, self.head
        readers = {self.model: [*grads.bucketed_parameters(), *(head.module.parameters() if head.module else ())]}
        readers[self.model] += self.tower.parameters.values() if self.tower else ()
        for index, blocks in self.spec.blocks_of(self.layers):
            in_blocks = (each for block in blocks if not block.is_replicated for each in block.module.parameters())
            readers[self.spec.layers[index]] = list(dict.fromkeys([*grads.parameters_in(index), *in_blocks]))
        return readers

    def irregular_blocks(self) -> list[nn.Module]:
        """For ZeRO-3: the modules whose parts some ranks may call more often than others."""
        if not (self.spec.findings.sharding or self.spec.has_plan):
            raise refusal_of_zero_3(self.model)
        blocks = (block for _, blocks in self.spec.blocks_of(self.layers) for block in blocks)
        return [module for block in blocks for module in block.irregular_modules()]

    def _begin_checkpoints(self, batch: Batch) -> int:
        """Returns the number of tiles for the pass. Without recomputation, tiles would cost a second forward."""
        if not self._checkpoints:
            return 1
        dp_in_step = self.layout.ep_spans_dp or self.is_zero_3
        tiles = self._checkpoints.begin_pass(batch.input_ids.numel(), dp_in_step=dp_in_step)
        return tiles if self.spec.findings.sharding else 1

    def _forward_packed(self, batch: Batch) -> Tensor:
        """Run all rows in one call, and return the head's input. They lie end to end, so a shard is contiguous."""
        ids = batch.input_ids.view(1, -1)
        options: dict[str, Any] = {"position_ids": batch.position_ids.view(1, -1)}
        if self._mask_dimensions:
            options["attention_mask"] = ids.new_ones(*[1] * (self._mask_dimensions - 1), ids.shape[1], dtype=torch.bool)
        if self.routing.balancing:  # transformers' loss would pool whichever tokens this rank happens to see
            options["output_router_logits"] = False
        with ExitStack() as stack:
            if self.tower:
                options |= stack.enter_context(self.tower.showing_images(batch))
            output = self._original_forward(input_ids=ids, use_cache=False, **options)
        return self.head.input_from(output.logits)

    def _forward_document(self, number: int, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        with running(current_state().part(number), sequence_parallel=False):
            return self.head.input_from(self.spec.document_logits(self._original_forward, input_ids, position_ids))

    def _run_by_document(self, batch: Batch, received: Tensor | None, chunk: Chunk) -> Tensor:
        """Run the documents one at a time. Every cp rank runs all of them, and then scores only its local tokens."""
        if batch.split.is_packed and self.is_zero_3:
            raise refusal_of_zero_3(self.model)
        results, done = [], 0
        for number, (row, tokens) in enumerate(batch.split.documents()):
            document = row, slice(tokens.start, min(tokens.stop, batch.length))
            ids = to_device(batch.full_input_ids[document], self.topology.device)
            length = math.ceil(ids.shape[1] / self.spec.document_shards)
            forward = partial(self._forward_document, number, ids, batch.full_position_ids[document])
            results.append(
                self._cut.run(forward, None if received is None else received[:, done : done + length], chunk)
            )
            done += length
        if not chunk.is_last:  # Padded, since stages expect one shape of hidden states for one shape of batch.
            joined = torch.cat(results, 1).movedim(1, -1)
            return F.pad(joined, (0, batch.full_input_ids.numel() - done)).movedim(-1, 1).contiguous()
        rows = torch.cat(results).unflatten(0, (-1, batch.length))
        return batch.split.take(F.pad(rows, (0, 0, 0, batch.split.length - batch.length))).flatten(0, 1)

    def _draw_seed(self) -> int | None:
        """The seed of this micro-batch's dropout. It comes from torch's CPU generator, which checkpoints store."""
        if not (self._is_random and self.model.training):
            return None
        topology = self.topology
        seed = derive_seed(draw_seed(), topology.pp_rank, topology.dp_rank, topology.cp_pg.rank())
        if not topology.all_equal(seed, "tp"):
            raise UserError(
                "tp ranks would drop different elements. Call torch.manual_seed alike on all ranks, and let no rank "
                "draw from torch's CPU generator alone."
            )
        return seed


def _mask_dimensions(spec: ModelSpec) -> int | None:
    """The dimensions of the mask of ones with which the model does not wait for the device, or None for no mask.

    With no mask for attention, transformers would wait to find the documents. For a recurrence it would wait to look
    for padding, but only in a mask of two dimensions.
    """
    blocks = spec.all_blocks
    if any(block.makes_its_mask for block in blocks):
        return None if any(block.is_recurrent for block in blocks) else 2
    if not any(block.is_recurrent or block.runs_by_document for block in blocks):
        return 2
    return 3 if hasattr(spec.model.config.get_text_config(), "num_attention_heads") else None


def stage_of(model: nn.Module) -> Stage | None:
    """The stage that has taken over this model's `forward`, if there is one."""
    return vars(model).get("ds_tp_stage")


def refusal_of_zero_3(model: nn.Module) -> UserError:
    return UserError(
        f"{type(model).__name__} runs one document at a time, so ranks call its layers unequally often, and ZeRO-3 "
        "would hang. Set deepspeed.zero_optimization.stage to 2."
    )
