"""LoRA's products against autograd, and the masks that its dropout computes from a seed."""

import pytest
import torch
from torch.testing import assert_close

from ds_tp.kernels.low_rank import DownProjection, add_up_projection


def _masks(projection, tokens, width):
    """With identity matrices for factors, the result is the masks themselves."""
    identities = [torch.eye(width)] * projection.adapters
    return projection.forward(torch.ones(tokens, width), identities).ne(0).unflatten(1, (-1, width)).transpose(0, 1)


@pytest.mark.parametrize("dropout", [0.05, 0.5])
def test_masks_drop_their_share_and_are_independent(dropout):
    masks = torch.cat([_masks(DownProjection(2, 1.0, dropout, seed), 512, 512) for seed in (0, 1)]).double()
    scores = (masks - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5  # of mean 0 and variance 1
    assert scores.mean((1, 2)).abs().max() < 4 / 512
    assert_close(scores.flatten(1).corrcoef(), torch.eye(4).double(), rtol=0, atol=4 / 512)
    for lines in (scores[0], scores[0].T):  # tokens, and features
        assert lines.mean(1).std() * 512**0.5 == pytest.approx(1, abs=0.1)
        assert (lines @ lines.T)[~torch.eye(512, dtype=torch.bool)].std() / 512**0.5 == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_down_projection_has_autograd_s_gradients(dropout):
    torch.manual_seed(0)
    projection, grad, others = DownProjection(3, 1.5, dropout, seed=7), torch.randn(9, 6), torch.randn(9, 8)
    features, *factors = leaves = [torch.randn(rows, 8, requires_grad=True) for rows in (9, 2, 2, 2)]
    pairs = zip(_masks(projection, 9, 8), factors, strict=True)
    expected = torch.cat([1.5 / (1 - dropout) * (features * mask) @ factor.T for mask, factor in pairs], 1)
    features_grad, *factor_grads = torch.autograd.grad(expected, leaves, grad)
    with torch.no_grad():
        assert_close(projection.forward(features, factors), expected)
        assert_close(projection.backward(grad, features, factors, others), (others + features_grad, factor_grads))
        assert_close(projection.backward(grad, features, factors, None)[1], factor_grads)


def test_the_up_projection_takes_factors_of_any_shapes():
    torch.manual_seed(0)
    shapes = [(5, 17), (5, 7), (6, 2), (3, 2), (3, 2), (4, 0), (1, 1)]
    leaves = output, reduced, *factors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected, grad = output + reduced @ torch.block_diag(*factors).T, torch.randn(5, 17)
    actual = add_up_projection(output.clone(), reduced, factors)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(result, leaves, grad) for result in (actual, expected)))
