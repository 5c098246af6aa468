"""Compare fla's scans with the torch form, on the CPU. It needs TRITON_INTERPRET=1."""

import sys
from unittest import mock

import fla.ops
import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from ds_tp.kernels import scan

LENGTHS, HEADS, KEYS, VALUES = (70, 1, 9), 2, 16, 32


def results(kind, uses_fla):
    torch.manual_seed(0)
    tokens, has_delta = sum(LENGTHS), kind != "Mamba-2"
    q, k, v = torch.randn(tokens, 1, KEYS), torch.randn(tokens, 1, KEYS), torch.randn(tokens, HEADS, VALUES)
    log_decay = -0.05 * torch.rand(tokens, HEADS, *[KEYS] * (kind == "KDA"))
    leaves = [each.requires_grad_() for each in (q, k, v, log_decay, *[torch.rand(tokens, HEADS)] * has_delta)]
    initial, segments = torch.randn(len(LENGTHS), HEADS, KEYS, VALUES), scan.Segments(LENGTHS, q.device)
    cotangents = torch.randn_like(v), torch.randn_like(initial)
    with mock.patch.object(scan, "runs_fla", return_value=uses_fla):
        outputs = scan.scan(scan.ScanInputs(*leaves), segments, initial, scale=0.25, normalizes=has_delta)
    return *outputs, *torch.autograd.grad(outputs, leaves, cotangents)


def compiled_range(*bounds):
    """In a compiled kernel, a loop with a bound known only at run time counts in tensors. The interpreter has ints."""
    is_dynamic = any(isinstance(bound, tl.tensor) for bound in bounds)
    return [tl.full((), index, tl.int32) for index in range(*bounds)] if is_dynamic else range(*bounds)


def main():
    for name, module in list(sys.modules.items()):
        if name.startswith(fla.ops.__name__):
            module.range = compiled_range
    Autotuner.prune_configs = lambda self, _arguments: self.configs[:1]  # there is nothing to time
    names = "output", "final states", "q", "k", "v", "log_decay", "beta"
    errors = {}
    for kind in ("gated delta rule", "Mamba-2", "KDA"):
        for name, found, true in zip(names, results(kind, uses_fla=True), results(kind, uses_fla=False), strict=False):
            errors[kind, name] = float((found - true).detach().norm() / true.detach().norm())
            print(f"{kind}, {name}: {errors[kind, name]:.1e}", flush=True)
    return not all(error < 1e-4 for error in errors.values())


if __name__ == "__main__":
    sys.exit(main())
