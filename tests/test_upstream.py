"""What we rely on in torch, DeepSpeed and transformers beyond their public interfaces, and the faults we work round.

When one of these fails after an upgrade, the named module of ours needs a look.
"""

import inspect

import deepspeed
import pytest
import torch
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils.tensor_fragment import get_full_hp_param
from transformers.utils.hub import cached_files

import ds_tp
from ds_tp.engine.traffic import METERED
from tests.parity import _verdict, verdict_of

RELIANCES = {
    "engine.context": [(TorchBackend.__init__, "build_shm_op()")],
    "engine.traffic": [
        (DeepSpeedEngine.backward, "self._backward_epilogue()"),
        (DeepSpeedEngine.step, "self._take_model_step("),
        (PipelineEngine.train_batch, "self._aggregate_total_loss()"),
        (PipelineEngine._exec_schedule, "self._INSTRUCTION_MAP["),
    ],
    "engine.remedies": [
        (DeepSpeedEngine._take_model_step, "self.clip_fp32_gradients()"),
        (DeepSpeedEngine._take_model_step, "self.optimizer._global_grad_norm"),
        (DeepSpeedEngine._backward_epilogue, "self.enable_backward_allreduce"),
        (PipelineEngine._exec_reduce_grads, "self.pipeline_enable_backward_allreduce"),
        (FP16_UnfusedOptimizer.initialize_optimizer_states, "self.optimizer.step()"),
        (torch.optim.Adam.step, '"found_inf"'),
        (torch.optim.SGD.step, '"grad_scale"'),
    ],
    "engine.state": [
        (DeepSpeedZeroOptimizer_Stage3._get_fp32_opt_state_partition, "self.grad_position[self.get_param_id(param)]"),
        (DeepSpeedZeroOptimizer_Stage3._reassign_or_swap_out_partitioned_parameters, "fp32_partitioned_groups_flat"),
        (DeepSpeedZeroOptimizer_Stage3._partition_all_parameters, "partition_all_parameters()"),
        (DeepSpeedZeroOptimizer.update_lp_params, "all_gather_dp_groups"),
        (BF16_Optimizer.update_lp_params, "all_gather_dp_groups"),
        (get_full_hp_param, "_hp_mapping.lp_fragment_address"),
    ],
    "models.weights": [(cached_files, "_raise_exceptions_for_missing_entries")],
}


def source_of(function):
    """DeepSpeed's profiling decorator hides the function that it wraps."""
    return inspect.getsource(inspect.getclosurevars(function).nonlocals.get("func", function))


@pytest.mark.parametrize("module", RELIANCES)
def test_the_insides_that_we_use_are_still_there(module):
    assert [text for function, text in RELIANCES[module] if text not in source_of(function)] == []


@pytest.mark.parametrize("method", METERED)
def test_the_backend_s_methods_have_the_parameters_that_the_meter_reads(method):
    source = inspect.getsource(TorchBackend).partition(f"def {method}(self, ")[2].partition("):")[0]
    assert [parameter.partition("=")[0].strip() for parameter in source.split(",")] == METERED[method][2].split()


def test_autograd_tells_when_it_is_running():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(torch._C._current_graph_task_id()))
    leaf.backward()
    assert torch._C._current_graph_task_id() == -1 != seen[0]


def test_autograd_runs_a_queued_callback_when_the_pass_ends():
    seen, leaf = [], torch.ones((), requires_grad=True)
    result = 2 * leaf
    queue = torch.autograd.Variable._execution_engine.queue_callback
    result.register_hook(lambda _: queue(lambda: seen.append(leaf.grad)))
    result.backward()
    assert seen == [2]


def _with_deepspeed_s_own_clip(*arguments):
    def remedies(engine, _):
        parameters = list(engine.module.parameters())
        clip = deepspeed.runtime.utils.clip_grad_norm_

        def clip_and_keep():
            engine._global_grad_norm = clip(parameters, engine.gradient_clipping(), mpu=engine.mpu)

        engine.clip_fp32_gradients = clip_and_keep

    ds_tp.engine.setup.apply_remedies = remedies
    return _verdict(*arguments)


def test_deepspeed_s_fp32_clip_is_still_wrong_in_a_tied_pipeline():
    verdict = verdict_of({"pp": 2}, model={"tie_word_embeddings": True}, steps=1, function=_with_deepspeed_s_own_clip)
    assert verdict.steps[0].grad_norm > 0.01
