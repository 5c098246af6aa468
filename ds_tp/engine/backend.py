"""DeepSpeed's engine behind one typed interface, and the training step, which is the same in every layout.

The steps take this dp rank's samples, as full sequences. Ranks that differ only in tp, cp or pp pass the same ones.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, repeat
from typing import Any, NamedTuple, TypeAlias

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from torch.optim import Optimizer

from ds_tp.comm import collectives
from ds_tp.comm.meter import phase
from ds_tp.comm.topology import Topology
from ds_tp.context_parallel.collator import Samples
from ds_tp.engine.experts import data_group_of
from ds_tp.engine.optimizers import Fragment, adapter_of
from ds_tp.engine.pipeline import PLACEHOLDER, StageRunner
from ds_tp.engine.precision import LossScaler
from ds_tp.errors import UserError
from ds_tp.models.images.inputs import part_of
from ds_tp.models.objective import LazyLogits, LossFunction, MicroBatch, Objective
from ds_tp.models.stage import Stage, stage_of
from ds_tp.sharding.source import TensorSource

Engine: TypeAlias = DeepSpeedEngine
"""What `initialize` returns, and the public functions take."""


class StepResult(NamedTuple):
    """The values of the entire step, the same on every rank. They stay on the device until they are read."""

    loss: Tensor
    grad_norm: Tensor  # before clipping; not finite if the loss or a gradient was not, and then the model is unchanged


class Progress(NamedTuple):
    """What a step advances besides the weights and the optimizer's state. A skipped fp16 step holds the schedule."""

    step: int
    scheduler: dict[str, Any] | None
    scaler: dict[str, float] | None


class StateBytes(NamedTuple):
    weights: int
    gradients: int
    optimizer: int  # its state, and the fp32 copies of the weights that it updates


def train_step(engine: Engine, samples: Samples, loss_fn: LossFunction | None = None) -> StepResult:
    """Take one optimizer step on micro x accumulation samples.

    The loss is the mean over all the target tokens of the step. With `loss_fn`, it is the mean of that function over
    all the step's micro-batches.
    """
    return _checked(engine, samples).train_step(samples, loss_fn)


def token_logprobs(engine: Engine, samples: Samples) -> Tensor:
    """Each label's log-probability as `[samples, length]`, on every rank, with 0 where a token is not a target.

    All dp ranks must call it, with the same number of samples.
    """
    return _checked(engine, samples).token_logprobs(samples)


def _checked(engine: Engine, samples: Samples) -> "Backend":
    backend = Backend(engine)
    backend.stage().check_same_samples({name: torch.as_tensor(values) for name, values in samples.items()})
    return backend


class Backend:
    """A typed view of an engine from `initialize`. All state stays in the engine, which the user may also drive."""

    def __init__(self, engine: Engine) -> None:
        if not hasattr(engine, "parallel_context"):
            raise UserError("This needs the engine that ds_tp.initialize returns.")
        self.engine = engine
        self.context: Topology = engine.parallel_context
        self._adapter = adapter_of(engine, self.context)
        self._runners = [child for child in engine.module.children() if isinstance(child, StageRunner)]
        self.model: nn.Module = self._runners[0].model if self._runners else engine.module  # as given to `initialize`
        self.optimizer = self._adapter.optimizer  # torch's, inside any wrapper
        self.samples_per_step: int = engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps()
        self.clip_norm: float = engine.gradient_clipping()
        self.scaler = LossScaler(engine.optimizer) if engine.fp16_enabled() else None

    def train_step(self, samples: Samples, loss_fn: LossFunction | None = None) -> StepResult:
        stage, pieces = self.stage(), self._by_micro_batch(samples)
        if (given := len(samples["input_ids"])) != self.samples_per_step:
            raise UserError(f"A step takes {self.samples_per_step} samples on each dp rank, not {given}.")
        if loss_fn is None:
            stage.check_loss()
        batches = list(map(stage.batch_of, pieces))
        objective = Objective(batches, self.context, loss_fn, self.loss_scale)
        micro_batches = list(map(MicroBatch, batches, (partial(objective.term, piece) for piece in pieces)))

        stage.routing.reset()
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        if self._runners:
            loss = self.engine.train_batch(self._feed(micro_batches))
            self._end_step()
        else:
            loss = self._accumulate(micro_batches)
        grad_norm = self.grad_norm
        for name, before in buffers.items():  # a skipped step must leave them too as they were
            buffer = self.model.get_buffer(name)
            buffer.copy_(torch.where(grad_norm.isfinite(), buffer, before))
        return StepResult(loss, grad_norm)

    def _accumulate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        engine, group, losses = self.engine, self.context.dp_cp_pg, []
        engine.train()
        for number, micro_batch in enumerate(micro_batches, 1):
            loss = engine(micro_batch)
            self.backward(loss / len(micro_batches), is_last=number == len(micro_batches))
            losses.append(loss.detach())
        self.optimizer_step()
        with phase("optimizer"):
            return collectives.all_reduce(torch.stack(losses).mean(), group)() / group.size()

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """Add one micro-batch's gradients. A step's are the sum over its micro-batches, and the mean over dp x cp."""
        self.engine.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed hooks the model's outputs to divide by the accumulation steps, unless its hook on the loss has fired
        # first. If the loss is one of those outputs it has not, so the loss gets a node of its own.
        self.engine.backward(loss.clone(), scale_wrt_gas=False)
        if not is_last:
            self.engine.step()  # only counts the micro-batch

    def optimizer_step(self) -> None:
        """Clip the gradients and update the weights, after the step's last `backward`."""
        self.engine.step()
        self.engine.set_gradient_accumulation_boundary(None)  # for a user who drives the engine next
        self._end_step()

    def _end_step(self) -> None:
        # Until a step is applied, the optimizer has no state, so the stage would find too much memory free.
        if (stage := stage_of(self.model)) and not self.has_overflowed:
            stage.end_step()

    @property
    def has_overflowed(self) -> bool:
        """Whether the last step was skipped to lower fp16's loss scale."""
        return self.engine.fp16_enabled() and not self.engine.was_step_applied()

    @torch.no_grad()
    def token_logprobs(self, samples: Samples) -> Tensor:
        engine, context, stage = self.engine, self.context, self.stage()
        batches = list(map(stage.batch_of, self._by_micro_batch(samples)))
        scored: list[Tensor] = []

        def keep(logits: LazyLogits) -> Tensor:
            scored.append(logits.token_logprobs())
            return scored[-1].sum()

        was_training = engine.module.training
        engine.eval()
        for _, alike in groupby(batches, lambda batch: batch.input_ids.shape):
            micro_batches = [MicroBatch(batch, keep) for batch in alike]
            if self._runners:
                # The V needs at least two micro-batches per rank, so the last is run again, and not kept.
                spare = (2 * context.pipeline_parallel_size - len(micro_batches)) * (len(self._runners) == 2)
                micro_batches += [micro_batches[-1]._replace(objective=LazyLogits.local_loss_sum)] * spare
                feed = self._feed(micro_batches)
                engine.eval_batch(feed, compute_loss=False, reduce_output=None, num_micro_batches=len(micro_batches))
            else:
                for micro_batch in micro_batches:
                    engine(micro_batch)
        engine.train(was_training)
        shape = len(samples["input_ids"]), batches[0].length
        logprobs = torch.cat(scored) if scored else torch.empty(shape, device=context.device)
        with_head = 0 if len(self._runners) == 2 else context.pipeline_parallel_size - 1
        return collectives.broadcast(logprobs, with_head, context.pp_pg)

    def step_metrics(self) -> dict[str, float]:
        """What the model says of the last step, such as its experts' loads. All ranks must call it."""
        return self.stage().routing.metrics()

    def _feed(self, micro_batches: Sequence[MicroBatch]) -> Iterator[tuple[Tensor, Tensor]]:
        """Queue the micro-batches for the stages, and return the placeholders that DeepSpeed reads as its data."""
        for runner in self._runners:
            runner.queue(self.engine, micro_batches)
        placeholder = torch.empty(0, device=self.context.device)
        return repeat((placeholder, placeholder))

    def stage(self) -> Stage:
        if (stage := stage_of(self.model)) is None:
            raise UserError("This needs a parallelized transformers model. Drive your own model through its engine.")
        return stage

    def _by_micro_batch(self, samples: Samples) -> list[dict[str, Tensor]]:
        fields = {name: torch.as_tensor(values) for name, values in samples.items()}
        size = self.engine.train_micro_batch_size_per_gpu()
        starts, images = range(0, len(fields["input_ids"]), size), self.stage().images_in(fields)
        return [part_of(fields, slice(start, start + size), images) for start in starts]

    @property
    def grad_norm(self) -> Tensor:
        """The gradient norm of the last step, before clipping."""
        return torch.as_tensor(self.engine.get_global_grad_norm()).reshape(())

    @property
    def learning_rate(self) -> float:
        return self.engine.get_lr()[0]

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.engine.global_steps

    @property
    def progress(self) -> Progress:
        """The step count, schedule and loss scale. Setting it also sets the learning rate that follows from it."""
        scheduler = self.engine.lr_scheduler
        return Progress(self.step, scheduler and scheduler.state_dict(), self.scaler.state() if self.scaler else None)

    @progress.setter
    def progress(self, progress: Progress) -> None:
        has_moved, self.engine.global_steps = progress.step != self.step, progress.step
        if self.engine.lr_scheduler is not None and has_moved:
            # DeepSpeed's schedules are functions of this number alone.
            self.engine.lr_scheduler.step((progress.scheduler or {}).get("last_batch_iteration", progress.step - 1))
        if self.scaler:
            self.scaler.load_state(progress.scaler)

    def state_bytes(self) -> StateBytes:
        return state_bytes(self.engine, self.optimizer, self.context)

    def tower_parameter_names(self) -> Container[str]:
        """The parameters that a step with no image does not update. Their optimizer counts its own steps."""
        stage = stage_of(self.model)
        return stage.tower.parameters.keys() if stage and stage.tower else ()

    def fragments(self) -> list[Fragment]:
        """This rank's parts of the fp32 weights. The optimizer's state is laid out as they are."""
        found = (self._adapter.fragment(*item) for item in self.model.named_parameters() if PLACEHOLDER not in item[0])
        return [fragment for fragment in found if fragment.elements]

    @torch.no_grad()
    def load_weights(self, source: TensorSource, only: Container[str] | None = None) -> None:
        """Fill the fp32 weights from `source`, and the working ones from them. All ranks must call it."""
        self._adapter.release_weights()
        for fragment in self.fragments():
            if only is None or fragment.name in only:
                fragment.fill(fragment.master_buffer, source)
        self._adapter.update_weights()


def state_bytes(engine: DeepSpeedEngine, optimizer: Optimizer, topology: Topology) -> StateBytes:
    """The bytes that an engine keeps on its device from step to step.

    Gradients are temporary, so they are calculated and not measured. So is optimizer state that no step has made yet.
    """
    parameters, device = list(engine.module.parameters()), topology.device
    weights = _storages((getattr(parameter, "ds_tensor", parameter) for parameter in parameters), device)
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    if engine.zero_optimization_stage() == 3:  # it hands them to the optimizer only during a step
        masters = engine.optimizer.fp32_partitioned_groups_flat
    state = (value for states in optimizer.state.values() for value in states.values() if isinstance(value, Tensor))
    kept = _storages([*masters, *state], device)
    optimizer_bytes = sum(size for address, size in kept.items() if address not in weights)
    if not optimizer.state:
        moments = 2 if "betas" in optimizer.defaults else bool(optimizer.defaults.get("momentum"))
        optimizer_bytes += moments * sum(master.nbytes for master in masters if master.device.type == device.type)

    is_partitioned = engine.zero_optimization_stage() >= 2
    elements = sum(
        getattr(parameter, "ds_numel", parameter.numel())
        // (data_group_of(parameter, topology).size() if is_partitioned else 1)
        for parameter in parameters
        if parameter.requires_grad
    )
    model_dtype, accumulation_dtype = engine.get_data_types()
    # Stage 2 takes a 16-bit model's fp32 sums on the device, even with offload.
    can_offload = engine.zero_optimization_stage() == 3 or (is_partitioned and accumulation_dtype == model_dtype)
    is_on_host = can_offload and device.type != "cpu" and engine.zero_use_cpu_optimizer()
    gradients = 0 if is_on_host else elements * accumulation_dtype.itemsize
    return StateBytes(sum(weights.values()), gradients, optimizer_bytes)


def _storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """The size of each storage by its address, so that views of one buffer count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == device.type)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
