"""What each rank of a GPU case does. Every case takes its own folder and the sizes first."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import ds_tp
from ds_tp.checkpoint.rotation import checkpoint_path
from ds_tp.comm import collectives
from ds_tp.context_parallel.look_ahead import MutualSpan
from ds_tp.engine.backend import Backend
from ds_tp.kernels import choice
from ds_tp.kernels.attention.flash import CudaFlash
from ds_tp.kernels.attention.masked import CudaEfficient
from ds_tp.launch.rank import signal_when_parent_dies
from ds_tp.models.recurrence import describe_recurrence, torch_form
from ds_tp.models.reference import per_document_loss
from ds_tp.probe.generation import left_padded
from ds_tp.sharding import splits
from tests.support.attention_reference import attention_errors, random_tensors
from tests.support.dispatch_reference import dispatch_errors
from tests.support.elementwise_reference import OPERATIONS, form_errors
from tests.support.images import image_model, image_samples
from tests.support.nccl.attention_operators import attending_with
from tests.support.parity import small_tiles
from tests.support.quantized import verified
from tests.support.tiny import (
    SHAPE,
    column,
    deepspeed_config,
    make_workspace,
    random_samples,
    read_metrics,
    relative_error,
    run_config,
    shared_context,
    stored,
    tiny_model,
)


class Sizes(NamedTuple):
    model: dict
    length: int
    piece_rows: int = splits.MIN_NATIVE_PIECE_ROWS

    def samples(self, rows, seed=0, is_packed=True):
        documents = 4 / self.length if is_packed else None
        return random_samples(rows, self.length, seed, self.model["vocab_size"], documents, masked=0.1)


_WIDE = {"hidden_size": 512, "intermediate_size": 1384, "num_attention_heads": 8, "head_dim": 64, "vocab_size": 8203}
# Two rows fill two pieces of a matmul and several chunks of the loss, also at cp 2.
FULL = Sizes(_WIDE | {"initializer_range": 0.03, "max_position_embeddings": 2048}, 2048)
TINY = Sizes({"vocab_size": 101}, 256, piece_rows=64)


def connect(_folder, _sizes):
    """The first thing that can go wrong: a plain sum over all ranks."""
    context = shared_context({"tp": int(os.environ["WORLD_SIZE"])})
    with ds_tp.Meter(context.device) as meter:
        total = collectives.all_reduce(torch.ones(2**20, device=context.device), context.tp_pg, overlap=True)()
    assert total.eq(context.world_size).all()
    (cost,) = meter.costs.values()
    assert cost.calls == 1 and 0 < cost.seconds < 100 and 0 <= cost.exposed_seconds < 100, cost


def elementwise(_folder, sizes, dtype):
    device, tolerance = shared_context({}).device, 1e-5 if dtype == torch.float32 else 2e-2
    for operation in OPERATIONS:
        errors = form_errors(operation, device, dtype, sizes.model.get("hidden_size", 32))
        assert all(error < tolerance for error in errors), (operation, errors)
    # At a real model's size, the compiler builds the norm's backward in another way.
    errors = form_errors("norm", device, dtype, 2 * sizes.length, [2 * sizes.length + 4])
    assert all(error < tolerance for error in errors), ("a large norm", errors)


def attention(_folder, sizes, name):
    """Against fp64. `chosen` is what a run gets: FlashAttention-3 or cuDNN, where this machine has them."""
    context, length = shared_context({"cp": int(os.environ["WORLD_SIZE"])}), sizes.length
    dtype, tolerance = (torch.float32, 1e-4) if name == "efficient" else (torch.bfloat16, 2e-2)
    if name == "chosen":
        kernels = [choice.attention_kernel(context.device, dtype, 128, is_fixed) for is_fixed in (False, True)]
    else:
        kernels = [CudaEfficient() if name == "efficient" else CudaFlash()]
    capped = choice.cap_or_dropout_kernel(context.device, dtype, 256, 2.0, 0.0)
    print("Kernels:", [kernel.name for kernel in kernels], "and under a soft cap", capped.name)
    for documents in ([length], [length // 2 - 5, 37, length // 2 - 32]):
        positions = random_samples(2, length, documents=documents)["position_ids"]
        for window, head_dim in ((None, 128), (length // 7, 64), (None, 6)):
            with attending_with(*kernels):
                errors = attention_errors(context, random_tensors(2, length, 4, 2, head_dim), positions, dtype, window)
            assert all(error < tolerance for error in errors), (documents, window, head_dim, errors)
        if name == "chosen":  # FlexAttention, on a GPU that can compile
            for window, head_dim in ((None, 256), (length // 7, 256), (None, 6)):
                tensors, options = random_tensors(2, length, 4, 2, head_dim), {"softcap": 2.0, "has_sinks": True}
                errors = attention_errors(context, tensors, positions, dtype, window, options)
                assert all(error < tolerance for error in errors), (documents, "a soft cap", window, head_dim, errors)
        # Sinks, spans and narrower values go through the kernel under test; dropout, through the plain one.
        spans = [MutualSpan(row, range(start, start + length // 8)) for row in (0, 1) for start in (3, length // 5)]
        for options in ({"has_sinks": True}, {"spans": spans}, {"has_sinks": True, "softcap": 2.0, "dropout": 0.1}):
            with attending_with(*kernels):
                tensors = random_tensors(2, length, 4, 2, 96, value_dim=64)
                errors = attention_errors(context, tensors, positions, dtype, length // 7, options)
            assert all(error < tolerance for error in errors), (documents, options, errors)


def parity(_folder, sizes, layout, zero, fields, compiles=None):
    """In fp32: the loss, the gradient norm and every gradient, on packed rows and on unpacked ones."""
    context, fields = shared_context(layout), sizes.model | fields
    choice.configure(compile=compiles)
    model = ds_tp.parallelize(tiny_model(**fields), context, ds_tp.ParallelismConfig(**layout))
    reference = tiny_model(**fields).to(context.device) if context.rank == 0 else None
    config = deepspeed_config(zero, micro=1, accumulation=4) if "pp_engine" in layout else deepspeed_config(zero)
    batches = [sizes.samples(4 * context.data_parallel_size, seed, is_packed=not seed) for seed in range(2)]
    is_long = layout.get("activation_offload")
    batches += batches[-1:] if is_long else []  # a third step keeps attention's outputs
    tiles = small_tiles(sizes.length // 4) if is_long else nullcontext()
    with mock.patch.object(splits, "MIN_NATIVE_PIECE_ROWS", sizes.piece_rows), tiles:
        verdict = ds_tp.verify(model, reference, context, config, batches, tolerance=1e-4)
    print(verdict)
    assert verdict.passed, str(verdict).splitlines()[-1]


def bf16(_folder, sizes, layout, zero, is_packed, accumulate_in="bf16", fields=None):
    """One step of plain SGD at a rate of 1 moves each fp32 weight by its gradient."""
    context = shared_context(layout)
    choice.configure()
    reference, model = (tiny_model(**sizes.model | (fields or {})).bfloat16().float() for _ in range(2))
    settings = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": accumulate_in}}
    settings = deepspeed_config(zero, clip=0, optimizer={"type": "SGD", "params": {"lr": 1.0}}, **settings)
    engine = ds_tp.initialize(ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout)), context, settings)
    samples = sizes.samples(4 * context.data_parallel_size, is_packed=is_packed)
    own = {name: rows.chunk(context.data_parallel_size)[context.dp_rank] for name, rows in samples.items()}
    with ds_tp.Meter(context.device) as meter:
        result = ds_tp.train_step(engine, own)
    loss = per_document_loss(reference.to(context.device), samples)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    torch.testing.assert_close([*map(float, result)], [float(loss), float(norm)], rtol=2e-2, atol=0)
    for fragment in Backend(engine).fragments():
        true = reference.get_parameter(fragment.name)
        for box, after in fragment.pieces(fragment.master_buffer, fragment.elements):
            error = (box.of(true.detach()) - after - box.of(true.grad)).norm() / true.grad.norm()
            assert error < 5e-2, (fragment.name, float(error))
    timed = {key.axis for key, cost in meter.costs.items() if cost.seconds > 0}
    assert timed >= {axis for axis, size in context.sizes.items() if size > 1}, dict(meter.costs)


def _with_slow_decay(sizes, fields):
    """As initialised, most heads forget within a token, and no state would cross from one chunk to the next."""
    model = tiny_model(**sizes.model | fields)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.detach().copy_(torch.linspace(-5, -2, len(parameter)))
    return model


def recurrence(_folder, sizes, layout, fields):
    """Our torch form, which fp32 takes, against transformers'."""
    context = shared_context(layout)
    model, reference = (_with_slow_decay(sizes, fields) for _ in range(2))
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    batches = [sizes.samples(4, seed, is_packed=not seed) for seed in range(2)]
    verdict = ds_tp.verify(model, reference.to(context.device), context, deepspeed_config(1), batches, tolerance=1e-4)
    print(verdict)
    assert verdict.passed, str(verdict).splitlines()[-1]


def recurrence_in_bf16(_folder, sizes, fields):
    """fla's kernels, if installed. The decay's gradients nearly cancel, so the yardstick is torch code's error."""
    context, samples = shared_context({"cp": int(os.environ["WORLD_SIZE"])}), sizes.samples(2)
    device = context.device

    def gradients(dtype, is_ours=False):
        model = _with_slow_decay(sizes, fields).bfloat16().to(device, dtype)
        if is_ours:
            ds_tp.parallelize(model, context)(**samples).loss.backward()
            for parameter in model.parameters():  # as DeepSpeed would
                parameter.grad = collectives.all_reduce(parameter.grad, context.cp_pg)() / context.cp_pg.size()
            print("Recurrence:", describe_recurrence(model, device, dtype))
        else:
            with torch_form(model):
                per_document_loss(model, samples)
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    exact, rounded = gradients(torch.float32), gradients(torch.bfloat16)
    for name, gradient in gradients(torch.bfloat16, is_ours=True).items():
        error, yardstick = (relative_error(each, exact[name]) for each in (gradient, rounded[name]))
        print(f"{name}: {error:.1e}, and the torch code {yardstick:.1e}")
        assert error < max(5e-2, 3 * yardstick), name


def idle_experts(_folder, sizes):
    """torch's fused grouped matmul is given empty groups, and an expert's bias thousands of rows to add up."""
    context = shared_context({"dp": int(os.environ["WORLD_SIZE"])})
    choice.configure()
    torch.full((2**24,), torch.nan, device=context.device)  # what the allocator hands out next
    errors = dispatch_errors(context.dp_pg, context.device, torch.bfloat16, 8 * sizes.length, 8, chosen=[1, 2, 7])
    assert all(error < 2e-2 for error in errors), errors


def packed(_folder, sizes, layout, zero, fields, quantize):
    """LoRA on packed random weights, decoded by the compiled kernel, against peft on weights that the host decoded."""
    context = shared_context(layout)
    choice.configure()
    settings = ds_tp.ModelConfig(overrides=SHAPE | sizes.model | fields, lora={}, quantize=quantize)
    batches = [sizes.samples(4 * context.data_parallel_size, seed) for seed in range(2)]
    verdict, _ = verified(settings, context, layout, deepspeed_config(zero), batches)
    print(verdict)
    assert verdict.passed, str(verdict).splitlines()[-1]


def images(_folder, sizes, kind, layout, zero):
    """In fp32, with the tower's gradients. Ranks get several images, one or none."""
    context, side = shared_context(layout), int((sizes.length / 8) ** 0.5)
    choice.configure()
    model = ds_tp.parallelize(image_model(kind), context, images=True, **layout)
    reference = image_model(kind).to(context.device) if context.rank == 0 else None
    rows = [[[(side, side), (2, 3)], [(3, side)]], [[]], [[(side, 2)]], [[]]]
    config = deepspeed_config(zero, micro=1, accumulation=4 // context.data_parallel_size)
    batches = [image_samples(kind, rows, sizes.length // 2)]
    with torch.backends.cudnn.flags(enabled=False):  # it would embed the patches in TF32
        verdict = ds_tp.verify(model, reference, context, config, batches, tolerance=1e-4)
    print(verdict)
    assert verdict.passed, str(verdict).splitlines()[-1]


def _config(folder, sizes, name, layout, zero, steps, **changes):
    changes |= {"data.seq_len": sizes.length, "deepspeed.optimizer.params.lr": 1e-3}
    return run_config(folder, folder / name, layout, zero, steps, **changes)


def resume(folder, sizes, layout, zero):
    """With `train.deterministic`, two steps and two more equal four, to the bit. So does a save in the background."""
    if shared_context(layout).rank == 0:
        make_workspace(folder, 32, sizes.length, **sizes.model)
    dist.barrier()
    changes = {"train.deterministic": True, "deepspeed.bf16.enabled": True, "train.save_every": 2}
    try:
        for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            ds_tp.Trainer(_config(folder, sizes, name, layout, zero, steps, **changes)).train()
    finally:
        torch.use_deterministic_algorithms(False)
    dist.barrier()
    assert column(read_metrics(folder / "resumed"), "loss") == column(read_metrics(folder / "unbroken"), "loss")
    torch.testing.assert_close(stored(folder / "resumed"), stored(folder / "unbroken"), rtol=0, atol=0)
    halfway = (stored(checkpoint_path(folder / name, 2)) for name in ("resumed", "unbroken"))
    torch.testing.assert_close(*halfway, rtol=0, atol=0)


def generation(_folder, sizes, model_type):
    """Greedy tokens are transformers' at tp 2, and at cp 2 under ZeRO-3. All ranks draw the same samples."""
    fields = sizes.model | {"model_type": model_type}
    experts = {"ep": 2} if model_type == "mixtral" else {}
    for layout, zero in (({"tp": 2, "tp_mode": "reduce_scatter"}, 0), ({"cp": 2}, 3)):
        context = shared_context(layout)
        reference = tiny_model(**fields).to(context.device).eval()
        model = ds_tp.parallelize(tiny_model(**fields), context, **layout, **experts)
        ds_tp.initialize(model, context, deepspeed_config(zero, optimizer={"type": "SGD", "params": {"lr": 0.1}}))
        prompts = left_padded([torch.arange(5, stop, device=context.device) for stop in (6, 90, 12)])
        prompts |= {"max_new_tokens": 8, "pad_token_id": 0}
        assert model.generate(**prompts).equal(reference.generate(**prompts))
        drawn = [None, None]
        dist.all_gather_object(drawn, model.generate(**prompts, do_sample=True, top_p=0.9).tolist())
        assert drawn[0] == drawn[1]


def command(folder, sizes, name, *flags):
    """As a user types it."""
    make_workspace(folder, 32, sizes.length, **sizes.model)
    config = _config(folder, sizes, "run", {"tp": 2, "tp_mode": "reduce_scatter"}, 1, 3)
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    options = ["--steps=1"] if name == "verify" else ["deepspeed.bf16.enabled=true"]
    options += ["--share-gpus"] * (torch.cuda.device_count() < 2)
    launch = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    environment = {key: value for key, value in os.environ.items() if key not in launch}
    arguments = [sys.executable, "-m", "ds_tp", name, folder / "config.json", *options, *flags]
    subprocess.run(arguments, env=environment, check=True, preexec_fn=_end_with_this_rank)
    assert name == "verify" or column(read_metrics(folder / "run"), "step") == [1, 2, 3]


def _end_with_this_rank():
    signal_when_parent_dies(signal.SIGKILL)
