"""FlexAttention's real Triton kernels, in Triton's interpreter, against fp64. A test runs this."""

import torch
import triton.language as tl
from triton.language.extra import libdevice

from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.attention.flex import FlexAttention
from tests.support.attention_reference import random_tensors
from tests.support.tiny import random_samples

KERNEL, SCALE = FlexAttention(softcap=2.0), 0.25


def results(split, hops, window, device, dtype):
    """Of one hop, whose backward is given another log-sum-exp than its own, as after a merge."""
    (tile,) = split.masked_tiles(hops, window, torch.device(device))
    q, k, v, grad = (tensor.half().to(device, dtype) for tensor in random_tensors(*split.local_shape, 2, 1, 16))
    out, lse = KERNEL.forward(q, k, v, tile, SCALE)
    merged = torch.logaddexp(lse, torch.ones_like(lse))
    grads = KERNEL.backward(grad, q, k, v, out, merged, tile, SCALE)
    return [tensor.cpu().double() for tensor in (out, lse.exp(), *grads)]


def main():
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1  # the interpreter has no libdevice
    # Full and partial blocks; padding and a window; and a hop in which some queries see no key.
    for rows, documents, cp, window in [(1, [384], 1, None), (2, [30, 140], 1, 50), (1, [500, 268], 2, None)]:
        positions = random_samples(rows, sum(documents), documents=documents)["position_ids"]
        split = SequenceSplit(positions, SimulatedGroup(range(cp), cp - 1))
        actual = results(split, cp - 1, window, "cuda", torch.float16)  # the interpreter has no bf16
        with torch.compiler.set_stance("force_eager"):
            expected = results(split, cp - 1, window, "cpu", torch.float64)
        errors = [float((mine - true).norm() / true.norm()) for mine, true in zip(actual, expected, strict=True)]
        assert all(0 < error < 1e-3 for error in errors), (documents, errors)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # forward and backward


if __name__ == "__main__":
    main()
