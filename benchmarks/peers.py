"""The other ways to train a transformers model on several ranks, each set up as well as we know how.

A peer takes the model and the batch's rows, and returns the function that trains on `(tokens, targets, positions)`.
"""

import math
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, UlyssesSPAttentionHF
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers.distributed import DistributedConfig
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.workloads import ADAMW, CLIP

fused_adamw = partial(torch.optim.AdamW, fused=True, **ADAMW)


def _shard_with_dtensor(model, sequence_parallel):
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    between, whole = Shard(1) if sequence_parallel else Replicate(), Replicate()
    # As in transformers' plan: Phi-3 slices its fused projections' outputs, so they must be whole.
    inside = whole if model.config.model_type == "phi3" else Shard(-1)
    norms = [model.model.norm]
    for layer in model.model.layers:
        # Entering each block once leaves one backward reduction for all of its projections.
        enter = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": whole}
        )
        parallelize_module(layer.self_attn, mesh, enter)
        parallelize_module(layer.mlp, mesh, PrepareModuleInput(input_layouts=between, desired_input_layouts=whole))
        for name, module in layer.named_modules():
            if name.endswith("_proj"):
                is_row = name.endswith(("o_proj", "down_proj"))
                row = RowwiseParallel(input_layouts=inside, output_layouts=between)
                parallelize_module(module, mesh, row if is_row else ColwiseParallel(output_layouts=inside))
        norms += [module for name, module in layer.named_children() if name.endswith("layernorm")]
    for norm in norms if sequence_parallel else ():
        parallelize_module(norm, mesh, SequenceParallel())
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=whole, output_layouts=between))
    parallelize_module(model.lm_head, mesh, ColwiseParallel(input_layouts=between, use_local_output=False))


def dtensor(model, rows, *, sequence_parallel):
    _shard_with_dtensor(model, sequence_parallel)
    return _training_dtensors(model)


def transformers_ep(model, rows):
    """Its own plans: attention and the head over tp, and the experts over the same ranks."""
    plans = DistributedConfig(tp_size=dist.get_world_size(), ep_size=dist.get_world_size())
    return _training_dtensors(type(model).from_pretrained(model.name_or_path, distributed_config=plans).train())


def _training_dtensors(model):
    kinds = {}  # the fused kernels cannot mix plain tensors and DTensors of different meshes
    for parameter in model.parameters():
        kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = fused_adamw([{"params": parameters} for parameters in kinds.values()])

    def train(tokens, targets, positions):
        with loss_parallel():
            logits = model(input_ids=tokens, position_ids=positions).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            del logits
            loss.backward()
        for parameter in (parameter for parameter in model.parameters() if isinstance(parameter, DTensor)):
            if parameter.grad.placements != parameter.placements:  # a sequence-parallel norm's partial sum
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        square = 0
        for mesh, parameters in kinds.items():
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
            square += (norm.full_tensor() if mesh else norm) ** 2
        for parameters in kinds.values():
            torch.nn.utils.clip_grads_with_norm_(parameters, CLIP, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return loss.to_local() if isinstance(loss, DTensor) else loss

    return train


def _grouped_adamw(parameters):
    """ZeRO wants experts in groups of their own."""
    return fused_adamw(configure_moe_param_groups(list(parameters)))


def _engine(model, rows, zero, mpu=None, **settings):
    settings |= {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": zero},
    }
    return deepspeed.initialize(model=model, optimizer=_grouped_adamw, config=settings, mpu=mpu)[0]


def autotp(model, rows):
    """With its vocabulary-parallel ends and its fused loss, and without ZeRO, which only slows it at dp 1."""
    options = {}
    if model.config.model_type != "gemma2":  # it cannot shard a scaled embedding
        options = {
            "vocab_parallel_embedding": True,
            "vocab_parallel_lm_head": True,
            "vocab_parallel_ce_backend": "fused_linear",
        }
    engine = _engine(model, rows, 0, tensor_parallel={"autotp_size": dist.get_world_size(), **options})

    def train(tokens, targets, positions):
        loss = engine(input_ids=tokens, position_ids=positions, labels=targets, shift_labels=targets).loss
        engine.backward(loss)
        engine.step()
        return loss

    return train


def ulysses(model, rows):
    ranks = dist.get_world_size()
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, rows)
    engine = _engine(model, rows, 1, mpu, sequence_parallel_size=ranks)

    def train(*whole):
        tokens, targets, positions = (field.tensor_split(ranks, 1)[dist.get_rank()].contiguous() for field in whole)
        counted = (whole[1] != -100).sum()
        share = engine(
            input_ids=tokens, position_ids=positions, labels=targets, shift_labels=targets, num_items_in_batch=counted
        ).loss
        engine.backward(share)  # this engine sums the gradients of sequence shards
        engine.step()
        return share * ranks  # so that the mean over ranks is the loss

    return train


def tiled_ulysses(model, rows):
    """Ulysses as in DeepSpeed's long-sequence training (ALST): with checkpointing, a tiled MLP and a tiled loss."""
    tile = 2048  # tokens

    def tiled_mlp(mlp, hidden_states):
        tiles = math.ceil(hidden_states.shape[1] / tile)
        return TiledMLP.apply(type(mlp).forward, mlp, hidden_states, tiles, [*mlp.parameters()])

    def forward(input_ids, position_ids, labels, num_items_in_batch, **_):
        def summed(head, hidden_states, targets):
            return torch.nn.functional.cross_entropy(head(hidden_states), targets, reduction="sum") / num_items_in_batch

        head, hidden_states = model.lm_head, model.model(input_ids, position_ids=position_ids).last_hidden_state
        tiles = math.ceil(labels.numel() / tile)
        loss = TiledFusedLogitsLoss.apply(summed, head, hidden_states, labels, None, tiles, [head.weight], "sum")
        return CausalLMOutput(loss=loss)

    model.activation_checkpointing_enable()
    for layer in model.model.layers:
        layer.mlp.forward = partial(tiled_mlp, layer.mlp)
    model.forward = forward
    return ulysses(model, rows)


def data_parallel(model, rows, *, zero, **settings):
    ranks = dist.get_world_size()
    engine = _engine(model, rows // ranks, zero, **settings)

    def train(*whole):
        tokens, targets, positions = (field.chunk(ranks)[dist.get_rank()] for field in whole)
        loss = engine(input_ids=tokens, position_ids=positions, labels=targets, shift_labels=targets).loss
        engine.backward(loss)
        engine.step()
        return loss

    return train


def autoep(model, rows, *, zero):
    settings = {"enabled": True, "autoep_size": dist.get_world_size(), "preset_model": "qwen3_moe"}
    return data_parallel(model, rows, zero=zero, expert_parallel=settings)


EXPERT_PEERS = {
    "DeepSpeed AutoEP": partial(autoep, zero=0),
    "DeepSpeed AutoEP, ZeRO-1": partial(autoep, zero=1),
    "transformers EP": transformers_ep,
    "DeepSpeed ZeRO-3": partial(data_parallel, zero=3),
}
DENSE_PEERS = {
    "DTensor TP": partial(dtensor, sequence_parallel=False),
    "DTensor SP": partial(dtensor, sequence_parallel=True),
    "DeepSpeed AutoTP": autotp,
    "DeepSpeed Ulysses": ulysses,
}
PEERS = DENSE_PEERS | EXPERT_PEERS | {"DeepSpeed Ulysses, tiled": tiled_ulysses}
