"""Training a transformers model from a config."""

import math
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Self, TextIO

import torch

from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.loading import check_together, restore
from ds_tp.checkpoint.reading import stored_tensors
from ds_tp.comm import host
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.config import Config
from ds_tp.data import Dataset
from ds_tp.data.corpus import DataFileError
from ds_tp.data.sources.token_files import TokenFile
from ds_tp.engine.backend import Backend
from ds_tp.engine.config_check import check_with_deepspeed
from ds_tp.engine.mpu import context_of, join_job, world_size
from ds_tp.engine.setup import DTYPES, initialize
from ds_tp.errors import RunError, UserError
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.kernels import choice
from ds_tp.launch.rank import rank_log, redirect_output
from ds_tp.models.lora.sources import TrainedWeights
from ds_tp.models.objective import LossFunction
from ds_tp.models.packing import describe_packing
from ds_tp.models.recurrence import describe_recurrence
from ds_tp.models.trainable import select_trained, trained_parameters
from ds_tp.models.weights import base_weights, empty_model, initial_weights
from ds_tp.parallelization import parallelize
from ds_tp.planner.auto import PLANNED, choose_layout
from ds_tp.probe.admission import describe_tiers, known_to_pipeline
from ds_tp.report import RunLog
from ds_tp.report.files import Facts
from ds_tp.sharding.source import TensorSource
from ds_tp.training.agreement import WEIGHTS, check_same_job, describe_job
from ds_tp.training.callbacks import Callback, Callbacks
from ds_tp.training.checkpointer import Checkpointer, SaveClock
from ds_tp.training.evaluation import evaluate
from ds_tp.training.folder import RunFolder
from ds_tp.training.inputs import load_inputs, provenance
from ds_tp.training.metrics.step import StepMonitor, dense_weights, device_name, known_peak_tflops
from ds_tp.training.metrics.traces import tracing
from ds_tp.training.non_finite import NonFiniteStep, NonFiniteSteps
from ds_tp.training.resume import (
    ResumePlan,
    plan_resume,
    rate_notices,
    resume_candidates,
    resumed_metadata,
    will_resume,
)
from ds_tp.training.router_biases import check_router_biases, update_router_biases
from ds_tp.training.samples import StepSamples
from ds_tp.training.schedule import schedule_of
from ds_tp.training.stopping import StopController


class Trainer:
    """Trains the model that a config describes. Every rank builds one from the same config.

    `loss_fn` replaces the cross-entropy, as in `ds_tp.train_step`.
    """

    def __init__(
        self, config: Config, *, loss_fn: LossFunction | None = None, callbacks: Iterable[Callback] = ()
    ) -> None:
        is_auto = config.parallelism.is_auto
        self.config = config = config if is_auto else config.resolved(world_size())
        self._callbacks = Callbacks(callbacks)
        check_with_deepspeed(config.deepspeed)
        self._inputs = load_inputs(config)
        self._provenance = provenance(config, self._inputs)
        self._choice = ""  # what the planner chose, in words
        self._notices = self._inputs.notices
        self._folder, self._stop = RunFolder(config), StopController()
        self._is_time_to_save = False  # whether the save clock of any rank was due after the last step
        self._is_writing = False  # whether any rank was then still saving in the background
        self._last_rate: float | None = None
        if loss_fn:
            self._notices += self._inputs.dataset.extras_notices()
        # This may download the weights, so it comes before the ranks meet: NCCL aborts those that wait for long.
        job = describe_job(config, self._inputs, resumes=will_resume(config), extras=bool(loss_fn))
        choice.configure(compile=config.train.compile, deterministic=config.train.deterministic)
        with self._logging_to_file():
            join_job(config)
            check_same_job(job | {"the number of callbacks": len(self._callbacks)})
            self._has_on_save = any(on_every_rank("Checking the callbacks", lambda: self._callbacks.has_on_save))
            if is_auto:
                config, self._choice = choose_layout(config, resumed_metadata(config))
                self.config = config
                self._provenance |= {"config": config.to_dict(), PLANNED: True}
            self.parallel_context = context = context_of(config)
            try:
                self._plan = plan = self._open_folder(job[WEIGHTS])
                dataset, shape = self._inputs.dataset, self._inputs.shape
                self._samples = StepSamples(config, dataset, shape, plan.start, context, has_loss_fn=bool(loss_fn))
                self._non_finite = NonFiniteSteps(config, self._samples, loss_fn)
                self._build(plan.checkpoint)
            except BaseException:
                self._folder.release()
                raise

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._backend.step

    def train(self, *, save: bool = True) -> None:
        """Run to the last step, or to the one in which a signal or a callback asks for a stop, and save it."""
        steps, stop = self.config.steps, self._stop
        with ExitStack() as stack:
            stack.callback(self._folder.release)
            on_first_rank("Claiming the output folder", self._folder.claim)
            check_same_job({"save (--no-save)": save})
            if save:
                self._folder.check_is_shared()
            terminal = stack.enter_context(self._logging_to_file())
            stack.enter_context(stop.watching())
            log = None
            if self.parallel_context.rank == 0:
                run_id, facts = self._plan.run_id, self._facts()
                log = RunLog(self.config, run_id=run_id, first_step=self.step + 1, stream=terminal, facts=facts)
                self._announce(stack.enter_context(log))
            self._checkpointer.clock = SaveClock(self.config.train.save_minutes if save else 0)
            with self._checkpointer.finishing():
                while self.step < steps and not stop.should_stop:
                    self._run_step(log, save=save)
            self._say_notices(log)
            stop.raise_data_problem(saved_step=self.step if save else None)
            if log:
                if stop.is_interrupted:
                    log.hurry()
                log.summarize()
                if save and self.step < steps:
                    cause = "a signal" if stop.is_interrupted else "a callback"
                    log.say(f"Stopped by {cause}, and saved at step {self.step}. train.resume=auto goes on from there.")

    def stop(self) -> None:
        """Make the current step the last, which is then evaluated and saved. A callback may call this on any rank."""
        self._stop.is_requested = True

    def train_step(self) -> dict[str, float]:
        """Take one step and return its metrics, without logging or saving. A step that raises still counts."""
        if self.step + 1 not in self.config.train.profile_steps:
            return self._measured_step()
        with tracing(self._folder.path, self.step + 1, self.parallel_context, self._monitor.slowest, self._notices):
            return self._measured_step()

    def evaluate(self) -> dict[str, float]:
        """Return `eval/loss` and `eval/perplexity` on `data.eval_path`."""
        if self._inputs.held_out is None:
            raise UserError("There is nothing to evaluate: the config has no data.eval_path.")
        return evaluate(self._backend, self._inputs.held_out, self.config.train.eval_samples)

    # One step of the loop

    def _run_step(self, log: RunLog | None, *, save: bool) -> None:
        """Take one step, and then run the callbacks, evaluate, log and save, as far as each is due."""
        settings, stop = self.config.train, self._stop
        try:
            row = self.train_step()
        except NonFiniteStep as error:
            self._non_finite.rewind(self._backend)
            saved = self._checkpointer.save_last_good_state() if save else "This run saves nothing."
            if log:
                log.say(error.details)  # a command shortens its last line, which would lose these
            raise RunError(f"{error.result} {saved}\n{error.details}") from None
        self._call_back(self._callbacks.on_step_end, row)
        # After a signal, the time that is left is needed for the save.
        if self._inputs.held_out is not None and self._is_due(settings.eval_every) and not stop.is_interrupted:
            self._evaluate_into(row, self._inputs.held_out)
        if log:
            log.log(row)
        if save and (stop.is_interrupted or self._is_time_to_save or self._is_due(settings.save_every)):
            self._save(log)
        elif not self._is_writing:
            self._checkpointer.wait()  # to learn how the save in the background ended
        self._say_notices(log)

    def _measured_step(self) -> dict[str, float]:
        monitor, stop, rates = self._monitor, self._stop, {"lr": self._backend.learning_rate}
        if self._backend.scaler:
            rates["loss_scale"] = self._backend.loss_scale
        monitor.begin()
        with monitor.reading():
            samples = self._samples.take(self.step + 1)
        with monitor.computing():
            result = self._backend.train_step(samples, self._non_finite.begin_step(self._backend))
        monitor.count(samples)  # while a GPU is still busy
        loss, grad_norm = float(result.loss), float(result.grad_norm)
        save = self._checkpointer.clock.is_due()  # the ranks' clocks differ, so this is only a vote
        with monitor.reading():
            stop.data_problem = self._samples.problem(in_any_file=save or self._is_due(self.config.train.save_every))
        measured, votes = monitor.end(stop=stop.vote, save=save, writing=self._checkpointer.is_writing)
        stop.is_interrupted, self._is_time_to_save, self._is_writing = votes["stop"], votes["save"], votes["writing"]
        self._samples.share_costs(self.step + 2)  # here, where the ranks have just met, none waits for it
        row = {"step": self.step, "loss": loss, "grad_norm": grad_norm} | rates | self._backend.step_metrics()
        row["epoch"] = self._plan.samples_seen(self.step) / len(self._inputs.dataset)
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self._non_finite.in_a_row = 0
            if rate := self.config.train.router_bias_rate:
                update_router_biases(self._backend.stage(), rate)
        else:
            self._notices.append(self._non_finite.skip(self._backend, loss, grad_norm))
            row["skipped"] = 1
        self._last_rate = rates["lr"]
        return row | measured

    def _evaluate_into(self, row: dict[str, float], held_out: Dataset) -> None:
        start, stop = time.perf_counter(), self._stop
        try:
            row |= evaluate(self._backend, held_out, self.config.train.eval_samples, stop.poll)
        except DataFileError as error:  # all ranks raise it
            stop.data_problem, stop.is_interrupted = str(error), True
        stop.poll()
        if "eval/loss" in row:
            row["eval_seconds"] = time.perf_counter() - start
            self._call_back(self._callbacks.on_evaluate, row)

    def _save(self, log: RunLog | None) -> None:
        # `on_save` may read the model and the step, or stop the run, so these must still be the checkpoint's.
        must_block = self._has_on_save or self._stop.should_stop or self.step == self.config.steps
        on_saved = partial(self._call_back, self._callbacks.on_save)
        seconds = self._checkpointer.save(on_saved, in_background=not must_block)
        if log:
            log.note_save(seconds)
        self._stop.poll()

    def _call_back(self, event: Callable[[Self, Any], None], subject: object) -> None:
        if self._callbacks:
            event(self, subject)
            self._stop.share_request()

    def _is_due(self, every: int | None) -> bool:
        """Whether something that runs every `every` steps, and after the last, is due now."""
        is_last = self.step == self.config.steps or self._stop.is_requested
        return is_last or (every is not None and self.step % every == 0)

    def _checkpoint_metadata(self) -> dict[str, Any]:
        state = {"last_rate": self._last_rate, "next_rate": self._backend.learning_rate}
        state["skipped_in_a_row"] = self._non_finite.in_a_row
        return self._provenance | self._plan.metadata(self.step) | state

    # Setting up

    def _open_folder(self, weights: str) -> ResumePlan:
        """Lock the output folder, and find where the run starts. `weights` is the fingerprint of a new run's."""
        task = "Opening the output folder"
        on_first_rank(task, self._folder.claim)
        candidates = on_first_rank(task, lambda: resume_candidates(self.config))
        found = rotation.newest_complete(candidates, check_together) if candidates else None
        plan = plan_resume(found, self.config, self._inputs.dataset, self._provenance, weights)
        self._notices += [*(notice for notice in plan.config.notices if notice not in self._notices), *plan.notices]
        self.config, self._schedule = plan.config, schedule_of(plan.config)
        self._notices += on_first_rank(task, lambda: self._folder.tidy(found))
        return plan

    def _build(self, found: rotation.Found | None) -> None:
        """Build this rank's part of the model and its engine, and restore the checkpoint `found`."""
        config, context, hf_config = self.config, self.parallel_context, self._inputs.hf_config
        if context.device.type == "cpu":
            host.tune_for_cpu()
        else:
            host.share_cores()
        self._device_name = device_name(context.device)
        text = hf_config.get_text_config(decoder=True)
        softcap, dropout = getattr(text, "attn_logit_softcapping", None), getattr(text, "attention_dropout", 0.0)
        facts = context.device, DTYPES[config.precision], self._inputs.shape.head_dim, softcap, dropout
        self._kernels = dict.fromkeys(on_every_rank("Choosing kernels", lambda: choice.describe(*facts)))
        torch.manual_seed(config.train.seed)
        model = empty_model(hf_config)
        self._tiers, costs = on_first_rank("Probing the model", lambda: describe_tiers(model, config.parallelism))
        self._notices += costs
        if config.train.router_bias_rate:
            on_first_rank("Checking the routers", partial(check_router_biases, model, config))
        model = select_trained(model, config.model)
        self._trained_parameters = trained_parameters(model)
        self.model = parallelize(model, context, config.parallelism, seq_len=config.data.seq_len)
        local_weights = dense_weights(self.model)
        if found:
            weights: TensorSource = stored_tensors(found.directory, found.manifest)
            if lora := found.manifest.lora:
                weights = TrainedWeights(base_weights(config.model, hf_config, config.train.seed), weights, lora)
        else:
            weights = initial_weights(config.model, hf_config, config.train.seed)
        self._packed = describe_packing(packings_of(weights)) if config.model.has_lora else ""
        self.engine = initialize(
            self.model,
            context,
            config.deepspeed,
            weights=weights,
            schedule=self._schedule,
            no_decay=config.train.no_decay,
        )
        self._backend = Backend(self.engine)
        if found:
            restore(self._backend, found.directory, found.manifest, has_weights=True)
            self._non_finite.in_a_row = found.manifest.metadata.get("skipped_in_a_row", 0)
            self._notices += rate_notices(found.manifest, self._backend.learning_rate)
        resumed_from = found.directory if found else None
        self._checkpointer = Checkpointer(
            self._backend, self._folder, self._checkpoint_metadata, resumed_from, self._notices
        )
        sizes = {"trained_parameters": self._trained_parameters, "dense_weights": local_weights}
        peak = config.train.peak_tflops or known_peak_tflops(context.device, config.precision != "fp32")
        self._monitor = StepMonitor(self._backend, config.parallelism, self._inputs.shape, **sizes, peak_tflops=peak)
        self._hosts, tp = on_every_rank("Starting", socket.gethostname), config.parallelism.tp
        if any(len(set(self._hosts[first : first + tp])) > 1 for first in range(0, len(self._hosts), tp)):
            self._notices.append(
                f"WARNING: a tp group of {tp} ranks spans nodes, so every layer will wait on the network. "
                "Make tp divide the number of GPUs in a node."
            )

    # Output

    def _logging_to_file(self) -> AbstractContextManager[TextIO]:
        return redirect_output(rank_log(self._folder.path / "logs"))

    def _announce(self, log: RunLog) -> None:
        inputs = self._inputs
        name = self.config.model.name_or_path or inputs.hf_config.model_type
        is_partial = self.config.model.has_lora or self.config.model.freeze
        trained = f"; {self._trained_parameters:,} train{' (LoRA)' * self.config.model.has_lora}" if is_partial else ""
        trained += self._packed
        log.announce(
            {
                "auto": self._choice,
                "model": f"{name}, {inputs.shape.parameters:,} parameters ({self.config.model.init}){trained}",
                "blocks": self._tiers,
                "data": f"{self.config.data.name}, {inputs.dataset.tokens:,} tokens",
                "device": self._device_name,
                "kernels": "; on other ranks, ".join(self._kernels),
                "recurrence": describe_recurrence(
                    self.model, self.parallel_context.device, DTYPES[self.config.precision]
                ),
                "logs": str(self._folder.path / "logs"),
            }
        )
        self._say_notices(log)

    def _say_notices(self, log: RunLog | None) -> None:
        if log:
            for notice in self._notices:
                log.say(notice)
        self._notices.clear()

    def _facts(self) -> Facts:
        shape, corpora = self._inputs.shape, self._inputs.dataset.corpora
        return Facts(
            hosts=self._hosts,
            device=self._device_name,
            heads=shape.heads,
            layers=shape.layers,
            can_pipeline=known_to_pipeline(self._inputs.hf_config),
            reads_token_files=any(isinstance(corpus.tokens, TokenFile) for corpus in corpora),
            deals_samples=self._samples.is_dealt,
        )
