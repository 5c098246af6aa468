"""The planner's bytes, activations and optimizer state, against what real training steps measure."""

import numpy as np
import pytest
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

import ds_tp
from ds_tp.models.stage import stage_of
from ds_tp.planner.activations import attention_output_bytes
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.memory import stage_memories
from ds_tp.planner.traffic import traffic
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import SHAPE, reuse_groups

SPLIT = {"tp_mode": "reduce_scatter"}
BF16 = {"deepspeed.bf16.enabled": True}
FP16 = {"deepspeed.fp16.enabled": True, "deepspeed.fp16.initial_scale_power": 4}
BF16_SUMS = {"deepspeed.data_types.grad_accum_dtype": "bf16"}
OVERLAPPED = {"deepspeed.zero_optimization.overlap_comm": True}
OFFLOADED = {"deepspeed.zero_optimization.offload_optimizer.device": "cpu"}
LORA = {"model.lora.r": 4}
DEEP = {"model.overrides.num_hidden_layers": 8}
TIED = {"model.overrides.tie_word_embeddings": True}
QWEN2, QWEN3, GEMMA = ({"model.overrides.model_type": family} for family in ("qwen2", "qwen3", "gemma3_text"))
PHI3, OLMO2 = ({"model.overrides.model_type": model_type} for model_type in ("phi3", "olmo2"))
_MOE = {
    "model_type": "qwen2_moe",
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
}  # even loads
MOE = {f"model.overrides.{key}": value for key, value in (_MOE | {"shared_expert_intermediate_size": 8}).items()}
_HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
HYBRID = {f"model.overrides.{key}": value for key, value in _HYBRID.items()}
LARGE = {"deepspeed.train_batch_size": 96, "deepspeed.train_micro_batch_size_per_gpu": 96}
ONE_KV = {"model.overrides.num_key_value_heads": 1}
UNEVEN = {"model.overrides.num_attention_heads": 6, "model.overrides.num_key_value_heads": 3} | QWEN2


def stage3(threshold=0, distance=0, prefetch=0):
    keys = {"param_persistence_threshold": threshold, "max_reuse_distance": distance, "prefetch_bucket_size": prefetch}
    return {f"deepspeed.zero_optimization.stage3_{key}": value for key, value in keys.items()}


CASES = {  # the layout, the ZeRO stage, and other changes
    "tp": ({"tp": 2}, 0, {}),
    "tp bf16": ({"tp": 2}, 0, BF16 | QWEN3),
    "tp split": ({"tp": 2, **SPLIT}, 1, GEMMA),
    "tp split recomputed": ({"tp": 2, **SPLIT, "recompute_layer": True}, 2, BF16 | LARGE),
    "tp split kept": ({"tp": 2, **SPLIT, "tp_recompute_allgather": False}, 3, ONE_KV | QWEN2),
    "tp uneven blocking": ({"tp": 2, "tp_linear_async_communication": False}, 0, UNEVEN),
    "ring recomputed": ({"cp": 2, "recompute_layer": True}, 0, BF16 | LARGE),
    "ulysses uneven": ({"cp": 2, "cp_mode": "ulysses"}, 1, UNEVEN),
    "ulysses shared kv": ({"cp": 2, "cp_mode": "ulysses"}, 2, ONE_KV | QWEN3),
    "zero 3 persistent": ({"dp": 2}, 3, {}),
    "zero 3 kept": ({"dp": 2}, 3, stage3(100, 10**9, 10**7) | TIED | BF16),
    "zero 3 partly kept": ({"dp": 2}, 3, stage3(100, 15_000)),
    "zero 3 released": ({"dp": 2, "recompute_layer": True}, 3, stage3(100, 4000)),
    "zero 3 released tied": ({"dp": 2}, 3, stage3(100, 4000) | TIED),
    "zero 3 lora": ({"dp": 2}, 3, stage3(100, 4000) | LORA),
    "zero 3 frozen": ({"cp": 2}, 3, stage3(100, 15_000) | TIED | {"model.freeze": ["embed_tokens", "mlp"]}),
    "zero 3 packed": ({"dp": 2}, 3, stage3(100, 4000) | LORA | {"model.quantize": "nf4"}),
    "ep zero 3 lora": ({"dp": 2, "cp": 2, "ep": 2}, 3, stage3(100, 4000) | LORA | MOE),
    "pp tied lora": ({"pp": 2}, 1, TIED | LORA),
    "offloaded activations": ({"cp": 2, "activation_offload": True}, 1, LARGE),
    "pp tied": ({"pp": 2}, 0, TIED | BF16),
    "tp shared kv": ({"tp": 4, **SPLIT}, 0, QWEN2),
    "ring": ({"cp": 4}, 3, {}),
    "ring with a window": (
        {"cp": 4},
        0,
        {"model.overrides.model_type": "mistral", "model.overrides.sliding_window": 4},
    ),
    "hybrid": ({"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}, 1, BF16),
    "tp cp": ({"tp": 2, "cp": 2, **SPLIT}, 2, UNEVEN),
    "tp pp": ({"tp": 2, "pp": 2, **SPLIT}, 1, TIED),
    "pp dp": ({"pp": 2, "dp": 2}, 1, TIED | BF16),
    "pp deep": ({"pp": 4}, 0, {}),
    "in place": ({"tp": 2, "cp": 2, "cp_mode": "ulysses", **SPLIT}, 1, OLMO2),
    "in place replicated": ({"tp": 2, **SPLIT, "recompute_layer": True}, 0, PHI3 | ONE_KV | LARGE),
    "in place pp": ({"tp": 2, "pp": 2}, 0, PHI3 | TIED),
    "in place zero 3": ({"cp": 2}, 3, stage3(100, 15_000) | PHI3),
    "recurrence by ulysses": ({"tp": 2, "cp": 2, "cp_mode": "ulysses", **SPLIT}, 1, HYBRID),
    "recurrence by ring": ({"cp": 4}, 1, HYBRID),
    "dualpipev": ({"pp": 2, "pp_engine": "dualpipev"}, 1, TIED | DEEP),
    "ep over tp": ({"tp": 2, "ep": 2, **SPLIT}, 0, MOE),
    "ep recomputed": ({"tp": 2, "dp": 2, "ep": 2, "moe_layer_recompute": True}, 1, MOE),
    "ep zero 3": ({"dp": 2, "cp": 2, "ep": 2}, 3, stage3(100, 15_000) | MOE),
    "one local expert": ({"dp": 2, "cp": 2, "ep": 4}, 0, MOE),
    "ep 1": ({"tp": 2}, 2, MOE),
    # Beside the stage, the precision, the accumulator, the pipeline and offloading decide the optimizer wrapper.
    "pp dp bf16": ({"pp": 2, "dp": 2}, 0, BF16),
    "pp dp fp32": ({"pp": 2, "dp": 2}, 0, TIED),
    "pp dp fp16": ({"pp": 2, "dp": 2}, 0, FP16 | TIED),
    "pp cp bf16": ({"pp": 2, "cp": 2}, 0, BF16 | TIED),
    "pp ep bf16": ({"pp": 2, "dp": 2}, 0, BF16 | MOE),
    "pp ep 2 bf16": ({"pp": 2, "dp": 2, "ep": 2}, 0, BF16 | MOE),
    "dualpipev dp bf16": ({"pp": 2, "dp": 2, "pp_engine": "dualpipev"}, 0, BF16 | DEEP),
    "pp bf16 sums": ({"pp": 2}, 0, BF16 | BF16_SUMS | TIED),
    "pp dp bf16 offloaded": ({"pp": 2, "dp": 2}, 1, BF16 | OFFLOADED | TIED),
    "tp dp bf16 sums": ({"tp": 2, "dp": 2}, 1, BF16 | BF16_SUMS),
    "tp dp fp16": ({"tp": 2, "dp": 2}, 2, FP16),
    "zero 3 bf16 sums": ({"dp": 2}, 3, stage3(100, 15_000) | BF16 | BF16_SUMS),
    "cp bf16 overlapped": ({"cp": 2}, 1, BF16 | OVERLAPPED),
    "bf16 one micro-batch": ({"cp": 4}, 2, BF16 | LARGE),
}


SWEPT = ("ring recomputed", "ulysses uneven", "zero 3 partly kept", "zero 3 released tied", "ring", "tp cp", "pp deep")
SWEPT += ("zero 3 frozen", "zero 3 packed", "ep zero 3 lora", "pp tied lora", "offloaded activations")
SWEPT += ("in place pp", "in place zero 3", "ep zero 3", "ep 1")
SWEPT += ("pp dp fp32", "pp dp fp16", "pp cp bf16", "pp ep bf16", "pp ep 2 bf16", "dualpipev dp bf16", "tp dp fp16")
SWEPT += ("pp dp bf16 offloaded", "zero 3 bf16 sums", "cp bf16 overlapped", "bf16 one micro-batch")


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _gradient_bytes(engine):
    """Of `BF16_Optimizer`, as it updates."""
    return _bytes(engine.optimizer.fp32_groups_gradients_flat) + _bytes(each.grad for each in engine.parameters())


def _optimizer_bytes(engine):
    """The fp32 weights and the moments."""
    wrapper = engine.optimizer
    optimizer, own = getattr(wrapper, "optimizer", wrapper), set(engine.module.parameters())
    masters = {each for group in optimizer.param_groups for each in group["params"]} | set(optimizer.state)
    moments = (value for state in optimizer.state.values() for value in state.values() if value.dim())
    return _bytes(masters - own) + _bytes(moments)


def _steady_row(config):
    reuse_groups()
    trainer, held = ds_tp.Trainer(config), {}
    engine = trainer.engine
    if isinstance(engine.optimizer, BF16_Optimizer):
        engine.optimizer.optimizer.register_step_pre_hook(lambda *_: held.update(gradients=_gradient_bytes(engine)))
    # ZeRO-3 traces its first steps, recomputation measures them, and stages tell each other shapes in theirs.
    is_slow_to_settle = config.zero_stage == 3 or config.parallelism.recomputes_layers
    rows = [trainer.train_step() for _ in range(3 if is_slow_to_settle else min(2, config.parallelism.pp))]
    if checkpoints := stage_of(trainer.model)._checkpoints:
        rows[-1]["attention_outputs"] = checkpoints._peak_output_bytes
    return rows[-1], held | {"optimizer": _optimizer_bytes(engine)}


@pytest.fixture(scope="module", params=[swept(name) if name in SWEPT else name for name in CASES])
def run(request, tmp_path_factory):
    folder, (layout, zero, changes) = tmp_path_factory.mktemp("cost"), CASES[request.param]
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(101, size=4096, dtype=np.int32))
    config = ds_tp.Config(
        model={"overrides": SHAPE | {"num_hidden_layers": 3}},
        data={"path": folder / "tokens.npy", "seq_len": 45, "cache_dir": folder},  # 45 needs padding
        train={"steps": 3, "output_dir": folder / "run"},
        parallelism=layout,
        deepspeed={
            "train_batch_size": 64
            if layout.get("pp", 1) == 1
            else 128 * (layout.get("dp", 1) if "pp_engine" in layout else 1),
            "train_micro_batch_size_per_gpu": 32,
            "zero_optimization": {"stage": zero},
        },
    ).updated(changes)
    rows, states = zip(*SHARED.run(config.parallelism.world_size, _steady_row, config), strict=True)
    return Workload.of(config), Layout.of(config), rows[0], states


def test_bytes_equal_the_meters_on_our_axes_and_are_within_2_percent_on_deepspeeds(run):
    job, layout, row, _ = run
    exact = ("cp",) if job.shape.experts else ("tp", "cp")  # with experts, the gradient norm takes a few more bytes
    for axis, predicted in traffic(job, layout, kept=1)._asdict().items():  # there is room for all of them
        assert predicted == pytest.approx(row[f"comm/{axis}/bytes"], rel=1e-12 if axis in exact else 0.02), axis


def test_activations_are_within_10_percent(run):
    job, layout, row, _ = run
    predicted = max(memory.activations for memory in stage_memories(job, layout))
    assert predicted == pytest.approx(row["memory/activation_bytes"], rel=0.1)
    if layout.recompute:
        assert attention_output_bytes(job, layout) == row["attention_outputs"]


def test_optimizer_state_and_accumulators_are_within_2_percent(run):
    job, layout, _, states = run
    memories = stage_memories(job, layout._replace(optimizer_offload=False))  # on the CPU, what is offloaded stays
    for name in states[0]:
        predicted = max(getattr(memory, name) for memory in memories)
        assert predicted == pytest.approx(max(state[name] for state in states), rel=0.02), name
