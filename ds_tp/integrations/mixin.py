"""Tensor, context and expert parallelism for transformers' Trainer, and for TRL's trainers."""

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ds_tp.comm import host
from ds_tp.config import ParallelismConfig
from ds_tp.engine.allocate import pack
from ds_tp.engine.backend import Backend
from ds_tp.engine.mpu import ParallelContext, world_size
from ds_tp.engine.schedule import deepspeed_schedule
from ds_tp.engine.setup import fused_optimizer, initialize
from ds_tp.errors import UserError
from ds_tp.hf.hub_kernels import remove_hub_kernels, without_hub_kernels
from ds_tp.hf.towers import has_vision_tower
from ds_tp.integrations import arguments, lazy, models, trl_trainers
from ds_tp.integrations.arguments import dtype_of, engine_settings
from ds_tp.integrations.checkpointing import Checkpointing
from ds_tp.integrations.forward import Scoring
from ds_tp.integrations.guards import ModelGuard
from ds_tp.integrations.images import has_image_data
from ds_tp.integrations.jit_checkpoint import JitCheckpointTogether
from ds_tp.integrations.label_smoothing import ShardedLabelSmoother
from ds_tp.integrations.loaders import reading_together
from ds_tp.integrations.monitoring import Monitoring
from ds_tp.integrations.optimizer import check_optimizer, hand_over
from ds_tp.kernels import choice
from ds_tp.models import hooks
from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.training.metrics.step import dense_weights


class ParallelTrainerMixin(Monitoring, Checkpointing):
    """Goes before the trainer in a class's bases: `class T(ParallelTrainerMixin, SFTTrainer)`.

    The trainer takes one more argument, `parallelism`, and an ordinary model or its name. It shards the model in place
    when it first trains, evaluates, generates or saves. A "device" in its batch sizes is one dp rank.

    It tells from the datasets' fields whether the batches will have images. Where those mislead, `images` decides.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any
    label_smoother: Any
    _noise_alpha: float | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if find_spec("accelerate") is None:
            raise UserError("ParallelTrainerMixin needs accelerate. In a clone of ds_tp, run: pip install '.[trainer]'")
        arguments.check_class(cls, ParallelTrainerMixin)
        trl_trainers.adapt(cls)

    def __init__(
        self, *args: Any, parallelism: ParallelismConfig | None = None, images: bool | None = None, **kwargs: Any
    ) -> None:
        self.parallelism = ParallelismConfig() if parallelism is None else parallelism
        arguments.check_layout(self.parallelism)
        self._given_images = images
        for given in (*args, *kwargs.values()):
            if isinstance(given, nn.Module):
                remove_hub_kernels(given)
                hooks.refuse_attached(hooks.replaced_forwards(given.named_modules()))  # before TRL wraps the root's
        trl_trainer = trl_trainers.trl_trainer_of(type(self))
        self._references, self._scoring = [], Scoring(with_statistics=trl_trainer is not None)
        if trl_trainer is None:  # the plain Trainer takes no name
            args = (*(_opened(model, images) for model in args[:1]), *args[1:])
            kwargs |= {"model": _opened(kwargs["model"], images)} if "model" in kwargs else {}
        loading = lazy.loading_lazily_in(trl_trainer) if trl_trainer else nullcontext()
        with ExitStack() as self._constructing, without_hub_kernels(), loading:
            super().__init__(*args, **kwargs)
        if self.label_smoother is not None:
            self.label_smoother = ShardedLabelSmoother(self.label_smoother.epsilon)
        if self.args.enable_jit_checkpoint:
            self.add_callback(JitCheckpointTogether(self))
        if "_backend" not in vars(self) and hasattr(self.model, "generate"):  # TRL may have sharded it already
            self.model.generate = models.ShardingFirst(self.model, self._ensure_sharded)

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        """Set up the ranks. The Trainer calls this first, as soon as it has its arguments and its model."""
        from ds_tp.integrations.accelerator import ParallelAccelerator  # accelerate is optional

        args = self.args
        arguments.check_arguments(args)
        args.gradient_accumulation_steps = arguments.accumulation_steps(args)
        wants_fusion = args.torch_compile or args.use_liger_kernel
        if args.full_determinism or wants_fusion:
            choice.configure(compile=wants_fusion or None, deterministic=args.full_determinism)
        self.parallelism = layout = arguments.completed_layout(self.parallelism, args, world_size())
        self._constructing.enter_context(arguments.hiding_taken_over(args))
        self.parallel_context = context = ParallelContext(
            layout.tp, 1, layout.dp or 1, layout.cp, expert_parallel_size=layout.ep, timeout_seconds=args.ddp_timeout
        )
        arguments.check_device(args, context.device)
        if self.model is not None:
            self._read_model_and_arguments()
        self.accelerator = ParallelAccelerator(args, context, self._prepare_reference)
        if context.device.type == "cpu":  # only now, as Accelerate gives each rank of the deepspeed launcher all cores
            host.tune_for_cpu()
        else:
            host.share_cores()
        self.gather_function = self.accelerator.gather_for_metrics
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False  # these mean Accelerate's

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        with without_hub_kernels():
            self.model = super().call_model_init(*args, **kwargs)
        self._read_model_and_arguments()
        return self.model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        if self.optimizer is None and (block := self._settings.get("optimizer")):
            self.optimizer = fused_optimizer([each for each in self.model.parameters() if each.requires_grad], block)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        settings = engine_settings(self.args, self.model, self.parallelism, num_training_steps)
        if self.lr_scheduler is None and "scheduler" in settings:
            self.lr_scheduler = deepspeed_schedule(optimizer or self.optimizer, settings["scheduler"])
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _read_model_and_arguments(self) -> None:
        """Check the model, and derive the engine's config.

        This runs when the trainer is made, so that a mistake is refused before TRL prepares the data. It runs again
        before sharding, because TRL and the script may change the model and the arguments in between.
        """
        models.admit(self.model)
        self._settings = engine_settings(self.args, self.model, self.parallelism)
        arguments.check_zero_stage(self.args, self._settings["zero_optimization"]["stage"])

    @cached_property
    def _takes_images(self) -> bool:
        if self._given_images is not None:
            return self._given_images
        if not models.transformers_model(self.model).can_generate():  # RewardTrainer ignores a column of images
            return False
        return has_vision_tower(models.transformers_model(self.model)) and has_image_data(self)

    def _prepare_reference(self, model: nn.Module) -> None:
        if model in getattr(self, "reward_funcs", ()) and not models.is_decoder(model):
            if self.parallel_context.rank == 0:  # which alone computes the rewards
                model.to(self.parallel_context.device).eval()
            return
        context, dtype = self.parallel_context, dtype_of(self.args)
        models.shard_reference(model, context, self.parallelism, self._scoring, dtype, images=self._takes_images)
        self._references.append(model)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Do nothing: the full model may not fit on the device, and the engine moves the shards."""

    def _wrap_model(self, model: nn.Module, training: bool = True, **_: object) -> nn.Module:
        """Return the engine, building it on first use. The Trainer calls this when it begins to train or evaluate."""
        arguments.check_arguments(self.args)
        arguments.check_callbacks(self.callback_handler.callbacks)
        engine = self._backend.engine
        if self.model is not self._guard.model or (training and self.optimizer is not self._driven_optimizer):
            raise UserError(
                "The trainer's model or optimizer was replaced after the trainer first trained, evaluated or saved, "
                "and the engine still holds the old one. Save the model, and give it to a new trainer."
            )
        self.model.train(training)  # TRL reads the mode of a PeftModel, which is outside the engine
        return engine

    def _shard(self) -> Backend:
        """Shard the model and build its engine."""
        context = self.parallel_context
        self._read_model_and_arguments()
        self._set_signature_columns_if_needed()  # it reads the model's own `forward`
        check_optimizer(self.create_optimizer(), self.model)
        given, is_lazy = models.parameters_by_name(self.model), lazy.has_unread(self.model)
        self._before_sharding(is_lazy=is_lazy)
        weights = lazy.LazyWeights(given, context.device) if is_lazy else None
        if weights and weights.is_rounded and not is_peft_model(self.model):
            raise UserError("Weights in 4 bits cannot train. Add a LoRA adapter, or leave quantization_config out.")
        with models.with_balancing_loss(self.model) if getattr(self, "aux_loss_enabled", False) else nullcontext():
            self._stage = models.shard(self.model, context, self.parallelism, self._scoring, images=self._takes_images)
        if weights is None and self._settings["zero_optimization"]["stage"] < 3:
            pack(self.model, context.device, dtype_of(self.args))
        local_weights = dense_weights(self._stage.model)
        successors = {given[name]: parameter for name, parameter in self._stage.model.named_parameters()}
        settings = {key: value for key, value in self._settings.items() if key != "optimizer"}
        optimizer = partial(hand_over, self.optimizer, successors)
        engine = initialize(self.model, context, settings, optimizer=optimizer, weights=weights)
        self.model_wrapped, backend = engine, Backend(engine)
        self._after_sharding(backend)
        self._guard, self._driven_optimizer = ModelGuard(self.model), self.optimizer
        self._accumulation = self.args.gradient_accumulation_steps
        self._optimizer_arguments = {name: getattr(self.args, name) for name in arguments.OPTIMIZER_ARGUMENTS}
        self._forward = self._stage.model.forward
        self._forward.on_training_batch = self._start_monitoring(backend, local_weights).count
        self._forward.updates = lambda: self._guard.updates
        self.accelerator.drive(backend, self.optimizer, self._guard, self._measuring_update)
        return backend

    # Training and logging

    def train(self, *args: Any, **kwargs: Any) -> Any:
        arguments.check_arguments(self.args)
        # The Trainer would scale NEFTune's noise by the length of a shard, and draw it anew on each.
        noise = patch.multiple(self, _noise_alpha=self.neftune_noise_alpha, neftune_noise_alpha=None)
        with arguments.hiding_taken_over(self.args), noise:
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        built_from = {"gradient_accumulation_steps": self._accumulation, **self._optimizer_arguments}
        arguments.check_unchanged(self.args, built_from)
        self._optimizer_arguments = {}  # the stock trainer too reads them only when it first trains
        with reading_together(self.parallel_context):
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.model.training:
            self.model.train()
        with self._asking(needs_logits=False, noise_alpha=self._noise_alpha):
            return super().training_step(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate with the batch size of all dp ranks together, by which the Trainer weights each batch's loss."""
        self._wrap_model(self.model, training=False)  # shards the model, if this is its first use
        size = self.args.per_device_eval_batch_size
        self.args.per_device_eval_batch_size *= self.accelerator.batch_factor
        try:
            with (
                reading_together(self.parallel_context),
                self._guard.evaluating(),
                arguments.hiding_taken_over(self.args),
            ):
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.args.per_device_eval_batch_size = size

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **more: Any
    ) -> Any:
        self.accelerator.note_batch(inputs)
        with self._asking(needs_logits=not prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **more)

    def _asking(self, *, needs_logits: bool, noise_alpha: float | None = None) -> AbstractContextManager[Any]:
        """Tell the model what the Trainer's step wants, for which its call has no argument."""
        self._ensure_sharded()  # a script may call a step itself
        smooths = self.label_smoother is not None and self.compute_loss_func is None  # it passes the model no labels
        timing = "at once" if needs_logits else "when read" if smooths else self._forward.builds_logits
        return patch.multiple(self._forward, builds_logits=timing, noise_alpha=noise_alpha)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Keep the Trainer from searching the gradients for DTensors, since the engine holds them."""
        return False

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.batch_factor

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Return this rank's fraction of the full model's FLOPs, because the Trainer sums them over all ranks."""
        return 6 * inputs["input_ids"].numel() * self._parameters_per_rank if "input_ids" in inputs else 0

    @cached_property
    def _parameters_per_rank(self) -> float:
        parameters = self._skeleton.model.num_parameters(exclude_embeddings=True)
        return parameters / self.parallelism.world_size

    def _get_learning_rate(self) -> float:
        """Read the rate from the optimizer, as DeepSpeed's schedules do not know their last rate after a resume."""
        return float(self.optimizer.param_groups[0]["lr"])

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Run TRL's reference pass, which calls the model directly and stores its results beside the dataset."""
        from datasets import is_caching_enabled

        self._wrap_model(self.model, training=self.model.training)
        has_shared_files = is_caching_enabled() and getattr(dataset, "cache_files", None)
        writers = nullcontext() if has_shared_files else self.accelerator.each_as_main_process()
        with writers, reading_together(self.parallel_context), self._guard.evaluating():
            return super()._precompute_ref_logps(dataset, *args, **kwargs)


def _opened(model: Any, images: bool | None) -> Any:
    return lazy.from_pretrained(model, images=bool(images)) if isinstance(model, str | os.PathLike) else model
