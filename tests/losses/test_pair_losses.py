import lightly.loss
import pytest
import torch

from sigmaview.losses import BarlowTwinsLoss, VICRegLoss


def off_diagonal(matrix):
    return matrix.square().sum() - matrix.diagonal().square().sum()


def plain_barlow(a, b):
    a, b = ((z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt() for z in (a, b))
    correlation = a.T @ b / len(a)
    return (1 - correlation.diagonal()).square().sum() + 0.005 * off_diagonal(correlation)


def plain_vicreg(a, b):
    hinge = sum((1 - (z.var(0) + 1e-4).sqrt()).relu().mean() for z in (a, b)) / 2
    covariance = sum(off_diagonal(torch.cov(z.T)) / z.shape[1] for z in (a, b))
    return 25 * (a - b).square().mean() + 25 * hinge + covariance


def value_and_gradients(loss, a, b):
    a, b = a.clone().requires_grad_(), b.clone().requires_grad_()
    value = loss(a, b)
    return value.double(), *(gradient.double() for gradient in torch.autograd.grad(value, (a, b)))


def correlated_views(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    shared = 0.8 * torch.randn(shape, generator=generator) + 0.3
    return shared, shared + 0.5 * torch.randn(shape, generator=generator)


CASES = [
    (BarlowTwinsLoss(), plain_barlow, torch.float64),
    (BarlowTwinsLoss(), lightly.loss.BarlowTwinsLoss(), torch.float32),
    (VICRegLoss(), plain_vicreg, torch.float64),
    (VICRegLoss(), lightly.loss.VICRegLoss(), torch.float32),
]


@pytest.mark.parametrize(("ours", "oracle", "dtype"), CASES)
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (1, 32, 32), (5, 16, 48), (5, 48, 16)])
def test_value_and_gradient_equal_a_loop_over_the_draws(ours, oracle, dtype, shape):
    a, b = correlated_views(*shape)

    def loop(a, b):
        return torch.stack(
            [oracle(*pair) for pair in zip(*(z.view(-1, *shape[-2:]) for z in (a, b)), strict=True)]
        ).mean()

    expected = value_and_gradients(loop, a.to(dtype), b.to(dtype))
    torch.testing.assert_close(value_and_gradients(ours, a, b), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("loss", [BarlowTwinsLoss(), VICRegLoss()])
def test_autocast_does_not_reach_the_statistics(loss):
    a, b = correlated_views(3, 16, 48)
    with torch.autocast("cpu", torch.bfloat16):
        inside = loss(a, b)
    assert inside == loss(a, b)


@pytest.mark.parametrize("shapes", [((8, 4), (8, 5)), ((1, 4), (1, 4)), ((4,), (4,))])
def test_wrong_shapes_are_refused(shapes):
    with pytest.raises(ValueError, match="Expected two"):
        BarlowTwinsLoss()(*map(torch.ones, shapes))
