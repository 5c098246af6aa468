"""The small kernels as the textbook has them, for autograd to differentiate."""

from functools import partial

import torch
import torch.nn.functional as F

from ds_tp.kernels import choice
from ds_tp.kernels.cross_entropy import local_softmax
from ds_tp.kernels.norm import rms_norm
from ds_tp.kernels.rotary import Rotation
from ds_tp.kernels.swiglu import swiglu
from tests.tiny import relative_error


def _differentiated(function, *inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, upstream.to(result.dtype))


def _swiglu(random, tokens, width):
    both, upstream = random(2, tokens, 2 * width), random(2, tokens, width)
    expected = _differentiated(lambda x: F.silu(x[..., :width]) * x[..., width:], both.double(), upstream=upstream)
    return _differentiated(swiglu, both, upstream=upstream), expected


def _norm(offset, random, tokens, width):
    rows, weight, upstream = random(2, tokens, width), random(width), random(2, tokens, width)

    def textbook(rows, weight):
        return rows * (rows.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (offset + weight)

    actual = _differentiated(lambda *inputs: rms_norm(*inputs, 0.01, offset), rows, weight, upstream=upstream)
    return actual, _differentiated(textbook, rows.double(), weight.double(), upstream=upstream)


def _rotary(random, tokens, width):
    qkv, upstream = random(2, tokens, 5, width), random(2, tokens, 3, width)
    angles = random(2, tokens, width // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def textbook(qkv):
        first, second = qkv[:, :, :3].chunk(2, -1)
        return qkv[:, :, :3] * cos.unsqueeze(2) + torch.cat([-second, first], -1) * sin.unsqueeze(2)

    actual = _differentiated(lambda qkv: Rotation.from_tables(cos, sin).apply(qkv[:, :, :3]), qkv, upstream=upstream)
    return actual, _differentiated(textbook, qkv.double(), upstream=upstream)


def _loss(softcap, in_place, random, tokens, width):
    logits, upstream = 2 * random(tokens, 9 * width + 1), random(tokens).float()
    labels = torch.arange(tokens, device=logits.device) * 31 % logits.shape[1]

    def textbook(logits):
        return F.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, labels, reduction="none")

    softmax = local_softmax(logits.clone() if in_place else logits, labels.unsqueeze(1), softcap, in_place)
    actual = softmax.log_sum - softmax.picked, softmax.grad(upstream, upstream, logits.dtype)
    return actual, _differentiated(textbook, logits.double(), upstream=upstream)


OPERATIONS = {
    "swiglu": _swiglu,
    "norm": partial(_norm, 0.0),
    "norm with an offset": partial(_norm, 1.0),
    "rotary": _rotary,
    "loss": partial(_loss, None, False),
    "loss with a soft cap": partial(_loss, 4.0, True),
}


def form_errors(operation, device, dtype, width=32, lengths=(19, 70)):
    """Of the result and each gradient: the plain form and the compiled one against fp64, and against each other."""
    errors, graphs = [], torch._dynamo.utils.counters["stats"]
    for tokens in lengths:
        forms = []
        for compiles in (False, True):
            choice.configure(compile=compiles)
            choice.compiles(torch.empty(0, device=device).device)
            torch.manual_seed(0)
            before = graphs["unique_graphs"]
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                actual, expected = OPERATIONS[operation](
                    partial(torch.randn, device=device, dtype=dtype), tokens, width
                )
            regions = sum(event.name.startswith("Torch-Compiled Region") for event in profile.events())
            assert regions == 2 * compiles, f"{regions} compiled kernels ran"
            assert tokens == lengths[0] or graphs["unique_graphs"] == before, "another length was compiled again"
            errors += map(relative_error, actual, expected)
            forms.append(actual)
        errors += map(relative_error, *forms)
    choice.configure()
    return errors
