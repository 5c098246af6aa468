"""The one place where kernels are chosen. Like torch's own switches, the choice holds for the whole process."""

import os
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, current_flash_attention_impl
from torch.torch_version import TorchVersion

from ds_tp.errors import UserError
from ds_tp.kernels.attention.cudnn import TOKEN_MULTIPLE, CudaCudnn
from ds_tp.kernels.attention.flash import CudaFlash
from ds_tp.kernels.attention.interface import AttentionKernel
from ds_tp.kernels.attention.masked import CpuFlash, CudaEfficient
from ds_tp.kernels.attention.plain import PlainAttention

# For a growing kv cache. cuDNN is left out: it would build a plan for every new length.
DECODING_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_A100_SHARED_MEMORY = 163 * 1024  # for one thread block

COMPILE_OPTIONS: dict[str, Any] = {
    # A kernel must not choose its order of summing by timing: ranks that hold copies of a weight would drift apart.
    "deterministic": True,
    # A few small kernels do not repay a pool of up to 32 processes on each rank.
    "compile_threads": 1,
}

_compile: bool | None = None


def configure(*, compile: bool | None = None, deterministic: bool = False) -> None:
    """Apply `train.compile` and `train.deterministic`. Call it before the ranks connect."""
    global _compile
    _compile = compile
    _compiles_on.cache_clear()
    attention_kernel.cache_clear()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # the switch adds the ranks' terms in no fixed order
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def describe(
    device: torch.device, dtype: torch.dtype, head_dim: int, softcap: float | None = None, dropout: float = 0.0
) -> str:
    """Describe the chosen kernels, for the banner of a run."""
    general, fixed = (attention_kernel(device, dtype, head_dim, fixed_shapes) for fixed_shapes in (False, True))
    attention = general.name if general.name == fixed.name else f"{fixed.name} on unpacked rows, else {general.name}"
    if softcap or dropout:
        attention = cap_or_dropout_kernel(device, dtype, head_dim, softcap, dropout).name
    elementwise = f"{'compiled' if compiles(device) else 'plain'} gates, rotary, norms and loss"
    return f"{attention}; {elementwise}" + "; deterministic" * torch.are_deterministic_algorithms_enabled()


def compiles(device: torch.device) -> bool:
    """Whether elementwise operations take their compiled form. A user's own `torch.compile` traces the plain one."""
    return not torch.compiler.is_compiling() and _compiles_on(device)


@cache
def _compiles_on(device: torch.device) -> bool:
    """Whether to compile on this device. By default only CUDA does, and only if the compiler works."""
    if not (device.type == "cuda" if _compile is None else _compile):
        return False
    problem = _compiler_problem(device)
    if problem and _compile:
        raise UserError(f"train.compile is true, but torch.compile does not work here: {problem}")
    if problem:
        warnings.warn(f"ds_tp uses its plain kernels: torch.compile does not work here: {problem}", stacklevel=1)
    return not problem


def _compiler_problem(device: torch.device) -> str | None:
    """Why `torch.compile` fails here, if it does. Compute nodes often lack a C compiler or Python's headers."""

    def add_if_compiled(zeros: Tensor) -> Tensor:
        return zeros + int(torch.compiler.is_compiling())

    try:
        kernel = torch.compile(add_if_compiled, options=COMPILE_OPTIONS)
        return None if kernel(torch.zeros(2, device=device)).all() else "it is switched off"
    except Exception as error:  # the compilers' errors have no common base
        return str(error).strip().partition("\n")[0]


@cache
def attention_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, fixed_shapes: bool) -> AttentionKernel:
    """Choose the attention kernel. `fixed_shapes` promises no window and no packing, so the shapes repeat."""
    if device.type == "cpu":
        return CpuFlash()
    if not (dtype.itemsize == 2 and head_dim <= 256 and _has_flash(device)):
        return CudaEfficient()
    if _activate_flash_3(device) or not (fixed_shapes and _torch_prefers_cudnn(device, dtype, head_dim)):
        return CudaFlash()
    return CudaCudnn()


def cap_or_dropout_kernel(
    device: torch.device, dtype: torch.dtype, head_dim: int, softcap: float | None, dropout: float
) -> AttentionKernel:
    """Choose the kernel for attention with a soft cap or dropout, which the usual kernels do not support."""
    is_fit = device.type == "cuda" and dtype.itemsize == 2 and head_dim <= 256
    if softcap is None or dropout or not (is_fit and _is_ampere_or_later(device) and compiles(device)):
        return PlainAttention(softcap, dropout)
    from ds_tp.kernels.attention.flex import FlexAttention  # it imports the compiler, which takes seconds

    # torch's tiles fit an A100 or an H100, for the head sizes that it has tuned.
    shared_memory = torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return FlexAttention(softcap, small_tiles=shared_memory < _A100_SHARED_MEMORY or 128 < head_dim < 256)


def _has_flash(device: torch.device) -> bool:
    """Whether FlashAttention runs here. The meta device counts as a recent GPU."""
    return device.type == "meta" or (torch.backends.cuda.is_flash_attention_available() and _is_ampere_or_later(device))


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _activate_flash_3(device: torch.device) -> bool:
    """Whether a newer FlashAttention than torch's own is now behind torch's operators."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    # Its deterministic backward does not take every head size.
    is_wanted = is_hopper and not (current_flash_attention_impl() or torch.are_deterministic_algorithms_enabled())
    if is_wanted and find_spec("flash_attn_interface"):
        try:
            activate_flash_attention_impl("FA3")
        except (ImportError, RuntimeError) as error:  # built for another torch
            warnings.warn(f"FlashAttention-3 is installed, but does not load: {error}", stacklevel=1)
    return current_flash_attention_impl() is not None


def _torch_prefers_cudnn(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Ask torch, which knows where cuDNN is fastest and correct, and that it is not deterministic."""
    if device.type != "cuda":
        return False
    q, kv = (torch.empty(1, heads, TOKEN_MULTIPLE, head_dim, device=device, dtype=dtype) for heads in (2, 1))
    backend = torch._fused_sdp_choice(q.requires_grad_(), kv, kv, is_causal=True, enable_gqa=True)
    return backend == SDPBackend.CUDNN_ATTENTION.value


@cache
def runs_fla(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a recurrence takes flash-linear-attention's kernels. They multiply fp32 as tf32, which is not exact."""
    return device.type == "cuda" and dtype.itemsize == 2 and bool(find_spec("fla")) and not fla_fault(device)


def fla_fault(device: torch.device) -> str | None:
    """Why flash-linear-attention's kernels would be wrong on this GPU, if they would."""
    if _is_hopper(device) and (version := _faulty_triton()):
        return (
            f"on Hopper GPUs, Triton {version} gives fla's kernels wrong gradients. They need Triton 3.7.1 or later, "
            "which comes with a newer torch"
        )
    return None


def _is_hopper(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def _faulty_triton() -> str | None:
    """Triton's version, if it miscompiles the gated delta rule's backward (fla-org/flash-linear-attention#640)."""
    try:
        from triton import __version__ as version  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError:
        return None
    return version if "3.4.0" <= TorchVersion(version) < "3.7.1" else None
