"""A packed weight against the tensor that it stands for."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ds_tp.kernels import choice, matmul
from ds_tp.kernels.packed import BlockFormat, PackedWeight

NF4, COLUMNS = BlockFormat("nf4", 16), range(8, 40)  # as in a shard that begins and ends within a block
USES = {
    "linear": lambda weight, x: F.linear(x, weight[1]),
    "strided batches": lambda weight, x: F.linear(x.transpose(0, 1), weight[2, 1:5]),
    "by group": lambda weight, x: torch.bmm(x, weight.view(2, 9, 32).mT),
    "in parts": lambda weight, x: sum(x @ part[0].T for part in weight.split(1)),
    "cast": lambda weight, x: x.double() @ weight.double()[torch.tensor(1)].t(),
}


def _packed(format, *shape):
    torch.manual_seed(0)
    blocks = format.join(*format.encode(torch.randn(torch.Size(shape).numel(), 48))).unflatten(0, shape)
    like = torch.empty(*shape, len(COLUMNS), device="meta")
    values = format.decode(blocks.flatten(0, -3), range(48), torch.float32, once=True)[:, 8:40].reshape(like.shape)
    return PackedWeight(blocks, format, COLUMNS, like, blocks.device), values


@pytest.mark.parametrize("use", USES)
def test_torch_code_computes_the_same_and_saves_no_decoded_copy(use):
    weight, values = _packed(NF4, 3, 6)
    x, saved = torch.randn(2, 4, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ours = USES[use](weight, x)
    expected = USES[use](values, x)
    assert saved and all(isinstance(tensor, PackedWeight) for tensor in saved)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (ours, expected)))
    with torch.inference_mode():
        assert_close(USES[use](weight, x.detach()), expected.detach())


def test_it_cannot_be_changed():
    with pytest.raises(RuntimeError, match="frozen"):
        _packed(NF4, 6)[0][1].zero_()


def test_fused_layers_may_be_packed_in_different_ways():
    (nf4, values), (fp8, others) = _packed(NF4, 6), _packed(BlockFormat("fp8", 16), 4)
    assert_close(matmul.dgrad(nf4, fp8, values).matrix, torch.cat([values, others, values]))
    assert_close(matmul.dgrad(nf4, nf4[1:]).matrix, torch.cat([values, values[1:]]))


@pytest.mark.slow
@pytest.mark.parametrize("format", [NF4, BlockFormat("fp8", 16), BlockFormat("mxfp4", 32)], ids=str)
def test_the_compiled_kernel_gives_the_same_bits(format):
    weight, values = _packed(format, 3, 6)
    choice.configure(compile=True)
    try:
        assert_close(weight.bfloat16().decode(), values.bfloat16(), rtol=0, atol=0)
        assert_close(weight[1:].bfloat16().decode(), values[1:].bfloat16(), rtol=0, atol=0)
    finally:
        choice.configure()
