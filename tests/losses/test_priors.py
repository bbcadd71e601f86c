import pytest
import torch
from torch import distributions

from sigmaview.config import Config
from sigmaview.losses import MixturePrior, NormalPrior, Objective, VICRegLoss
from sigmaview.nn import Gaussian, Projection


@pytest.fixture
def posterior():
    torch.manual_seed(0)
    return Gaussian(torch.randn(2, 6, 5), torch.rand(2, 6, 5) + 0.2)


def test_normal_kl_equals_torch_distributions(posterior):
    each = distributions.kl_divergence(distributions.Normal(*posterior), distributions.Normal(0, 1))
    torch.testing.assert_close(NormalPrior()(*posterior), each.sum(-1).mean())


def test_mixture_kl_equals_torch_distributions(posterior):
    prior = MixturePrior(5, components=4)
    torch.nn.init.normal_(prior.means)
    torch.nn.init.normal_(prior.log_variances, std=0.5)
    components = distributions.Independent(distributions.Normal(prior.means, (prior.log_variances / 2).exp()), 1)
    mixture = distributions.MixtureSameFamily(distributions.Categorical(torch.ones(4)), components)
    draws = posterior.draw(torch.randn(2, 3, 6, 5))
    expected = -distributions.Normal(*posterior).entropy().sum(-1).mean() - mixture.log_prob(draws).mean()
    torch.testing.assert_close(prior(*posterior, draws), expected)


def test_a_mixture_of_standard_normals_gives_the_closed_form(posterior):
    prior = MixturePrior(5)
    torch.nn.init.zeros_(prior.means)
    estimate = prior(*posterior, posterior.draw(torch.randn(2, 4000, 6, 5)))
    assert estimate.item() == pytest.approx(NormalPrior()(*posterior).item(), rel=0.01)


def test_the_objective_adds_beta_times_kl(posterior):
    draws = posterior.draw(torch.randn(2, 3, 6, 5))
    terms = Objective(Config(loss="vicreg", beta=0.5))(Projection(draws, draws, posterior, draws))
    torch.testing.assert_close(terms["loss"], VICRegLoss()(*draws) + 0.5 * NormalPrior()(*posterior))
