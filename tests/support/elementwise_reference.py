"""The small kernels as the textbook has them, for autograd to differentiate."""

from functools import partial

import torch
import torch.nn.functional as F

from ds_tp.expert_parallel.balancing import router_sums
from ds_tp.kernels import choice, divergence
from ds_tp.kernels.cross_entropy import local_softmax
from ds_tp.kernels.gate import Gate
from ds_tp.kernels.grouped import add_biases
from ds_tp.kernels.low_rank import DownProjection, _masks
from ds_tp.kernels.norm import gated_rms_norm, head_rms_norm, rms_norm
from ds_tp.kernels.permute import gather_rows, sort_copies
from ds_tp.kernels.rotary import Rotation
from ds_tp.kernels.router import top_k_weights
from ds_tp.tensor_parallel.mlp import gated_form, plain_form
from tests.support.tiny import relative_error


def _differentiated(function, *inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, upstream.to(result.dtype))


def gate_case(activation, is_gated, random, tokens, width):
    features, upstream = 3 * random(2, tokens, (1 + is_gated) * width), random(2, tokens, width)

    def textbook(x):
        return activation(x[..., :width]) * (x[..., width:] if is_gated else 1)

    actual = _differentiated((gated_form if is_gated else plain_form)(activation), features, upstream=upstream)
    return actual, _differentiated(textbook, features.double(), upstream=upstream)


def _gpt_oss_gate(features):
    gate, up = features[..., ::2].clamp(max=1.5), features[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _experts(tokens, device):
    """Each row's expert, and the ends of the experts' rows. The second of the four has none."""
    counts = torch.tensor([5, 0, tokens - 8, 3], device=device)
    return torch.arange(4, device=device).repeat_interleave(counts), counts.cumsum(0).int()


def _gate_with_biases(random, tokens, width):
    features, bias, upstream = random(tokens, 2 * width), random(4, 2 * width), random(tokens, width)
    owners, ends = _experts(tokens, bias.device)
    # At the limit the gradient jumps, so rounding must not move an input across it.
    features = torch.where(((features + bias[owners]).abs() - 1.5).abs() < 0.1, features + 0.3, features)
    gate = Gate(_gpt_oss_gate, limit=1.5, alpha=1.702)
    features_grad, again = (random(tokens + 1, size)[1:] for size in (2 * width, width))
    gate.backward(upstream, features, bias, ends, features_grad=features_grad, result=again)
    result, grad = _differentiated(_gpt_oss_gate, features.double() + bias.double()[owners], upstream=upstream)
    return (gate.forward(features, bias, ends), features_grad, again), (result, grad, result)


def _permute_and_combine(random, tokens, width):
    hidden_states, weights, upstream = random(tokens, width), random(tokens, 3), random(tokens, width)
    choices, gains = random(tokens, 7).topk(3).indices, random(8, width)
    permutation = sort_copies(choices, 8)
    assert torch.equal(permutation.counts, choices.flatten().bincount(minlength=8))
    assert torch.equal(permutation.ends, permutation.counts.cumsum(0))

    def ours(hidden_states, weights):
        rows = permutation.permute(hidden_states) * gains.repeat_interleave(permutation.counts, 0)
        return permutation.combine(rows, weights, rows.dtype)

    def textbook(hidden_states, weights):
        return torch.einsum("tf,tkf,tk->tf", hidden_states, gains.double()[choices], weights)

    actual = _differentiated(ours, hidden_states, weights, upstream=upstream)
    return actual, _differentiated(textbook, hidden_states.double(), weights.double(), upstream=upstream)


def _down_biases(random, tokens, width):
    rows, bias, index = random(tokens, width), random(4, width), random(tokens).argsort().int()
    owners, ends = _experts(tokens, bias.device)
    expected = rows.double() + bias.double()[owners]
    return (add_biases(rows, bias, ends), gather_rows(rows, index, None, bias, ends)), (expected, expected[index])


def _balancing(random, tokens, _width):
    membership, upstream = (random(2, tokens) > 0).float(), random(2, 2, 24)
    logits = (random(tokens, 24).argsort() / 8).to(upstream.dtype)  # with no ties

    def textbook(logits):
        is_chosen = logits >= logits.topk(3).values[:, -1:]
        return membership.double() @ torch.stack([is_chosen.double(), logits.softmax(-1)])

    actual = _differentiated(lambda x: router_sums(x, x.topk(3).indices, membership), logits, upstream=upstream)
    return actual, _differentiated(textbook, logits.double(), upstream=upstream)


def _router(normalizes, random, tokens, _width):
    upstream = random(tokens, 3)
    logits = (random(tokens, 24).argsort() / 8).to(upstream.dtype)  # with no ties

    def textbook(logits):
        weights = logits.softmax(-1).topk(3).values
        return weights / weights.sum(-1, keepdim=True) if normalizes else weights

    actual = _differentiated(lambda x: top_k_weights(x, 3, normalizes, x.dtype)[0], logits, upstream=upstream)
    return actual, _differentiated(textbook, logits.double(), upstream=upstream)


def _norm(offset, random, tokens, width):
    rows, weight, upstream = random(2, tokens, width), random(width), random(2, tokens, width)

    def textbook(rows, weight):
        return rows * (rows.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (offset + weight)

    actual = _differentiated(lambda *inputs: rms_norm(*inputs, 0.01, offset), rows, weight, upstream=upstream)
    return actual, _differentiated(textbook, rows.double(), weight.double(), upstream=upstream)


def _head_norm(random, tokens, width):
    qkv, weight, upstream = random(2, tokens, 5, width), random(width), random(2, tokens, 3, width)

    def ours(qkv, weight):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()) or x, lambda x: x):
            result = head_rms_norm(qkv[:, :, 1:4], weight, 0.01, 1.0)
        assert saved and all(storage.nbytes() <= result.nbytes for storage in saved), "it keeps the other heads alive"
        return result

    def textbook(qkv, weight):
        return F.rms_norm(qkv[:, :, 1:4], (width,), 1 + weight, 0.01)

    actual = _differentiated(ours, qkv, weight, upstream=upstream)
    return actual, _differentiated(textbook, qkv.double(), weight.double(), upstream=upstream)


def _gated_norm(random, tokens, width):
    inputs, upstream = (random(2, tokens, width), random(2, tokens, width), random(width)), random(2, tokens, width)

    def textbook(rows, gate, weight):
        return F.rms_norm(rows, (width,), weight, 0.01) * F.silu(gate)

    actual = _differentiated(partial(gated_rms_norm, eps=0.01), *inputs, upstream=upstream)
    return actual, _differentiated(textbook, *(each.double() for each in inputs), upstream=upstream)


def _lora_dropout(random, tokens, width):
    """The masks are the plain form's, so the compiled kernels must hash to the same bits, in both directions."""
    features, others, upstream, factors = (
        random(tokens, width),
        random(tokens, width),
        random(tokens, 8),
        random(8, width),
    )
    projection = DownProjection(2, 1.5, 0.25, seed=tokens)
    masks = _masks(features, *projection._mask)

    def textbook(rows, factors):
        return torch.cat([2 * (rows * mask) @ A.T for mask, A in zip(masks, factors.chunk(2), strict=True)], 1)

    result, rows_grad, factors_grad = _differentiated(textbook, features.double(), factors.double(), upstream=upstream)
    grad, grads = projection.backward(upstream, features, factors.chunk(2), others)
    actual = projection.forward(features, factors.chunk(2)), grad, torch.cat(grads)
    return actual, (result, others + rows_grad, factors_grad)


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


def _divergence(random, tokens, width):
    logits, teacher, upstream = 2 * random(tokens, 9 * width + 1), random(tokens, 9 * width + 1), random(tokens).float()

    def textbook(logits):
        p, q = (4 * (logits / 4).tanh()).softmax(1), teacher.double().softmax(1)
        mixture = 0.7 * p + 0.3 * q
        return (0.3 * q * (q / mixture).log() + 0.7 * p * (p / mixture).log()).sum(1)

    both = (logits, 4.0, divergence.local_log_sum(logits, 4.0), teacher, None, divergence.local_log_sum(teacher, None))
    result, _, sum_of_g = divergence.local_sums(*both, 0.3)
    actual = result, divergence.logits_grad(*both, 0.3, sum_of_g, upstream)
    return actual, _differentiated(textbook, logits.double(), upstream=upstream)


OPERATIONS = {
    "swiglu": partial(gate_case, F.silu, True),
    "geglu": partial(gate_case, partial(F.gelu, approximate="tanh"), True),
    "squared relu with no gate": partial(gate_case, lambda x: x.relu() ** 2, False),
    "clamped gate with biases": _gate_with_biases,
    "permute and combine": _permute_and_combine,
    "down biases": _down_biases,
    "router": partial(_router, True),
    "router with no norm": partial(_router, False),
    "balancing": _balancing,
    "norm": partial(_norm, 0.0),
    "norm with an offset": partial(_norm, 1.0),
    "head norm": _head_norm,
    "gated norm": _gated_norm,
    "LoRA's dropout": _lora_dropout,
    "rotary": _rotary,
    "loss": partial(_loss, None, False),
    "loss with a soft cap": partial(_loss, 4.0, True),
    "divergence": _divergence,
}

COMPILED_CALLS = {"permute and combine": 5, "divergence": 4}  # the others make two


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
            assert regions == COMPILED_CALLS.get(operation, 2) * compiles, f"{regions} compiled kernels ran"
            assert tokens == lengths[0] or graphs["unique_graphs"] == before, "another length was compiled again"
            errors += map(relative_error, actual, expected)
            forms.append(actual)
        errors += map(relative_error, *forms)
    choice.configure()
    return errors
