"""The chance that each label is wrong.

Each image is classified without its own item, by linear discriminants and by its neighbours' votes. The weights of
the two, the share of wrong labels, and how much an uncertain image's evidence counts are fitted by likelihood.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sigmaview.kernels.matmul import inner_products
from sigmaview.kernels.search import sample_rows

FOLDS, FEWEST_ITEMS = 5, 3
SHRINKAGE, TEMPERATURE, VOTE_FLOOR = 0.3, 0.1, 0.05
MOST_SCORES = 2**21  # of images times classes at a time
PRIOR_RIGHT, PRIOR_WRONG = 20, 2  # as if so many further labels were known
# The logs of the two weights, the effect of uncertainty, and the logit of the share of wrong labels: the prior's means
# and deviations. A few wrong labels could also be explained by weak evidence, and the prior says that it is not weak.
START, LEEWAY = (-0.5, -0.7, 0.0, -3.0), (0.5, 0.5, 0.5, 1.4)

Evidence = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LabelCheck:
    errors: np.ndarray  # NaN where the label could not be judged
    suggested: np.ndarray  # "" where no class could be

    @classmethod
    def none(cls, count: int) -> "LabelCheck":
        return cls(np.full(count, np.nan, np.float32), np.full(count, "", object))


def check_labels(
    labels: Sequence[str], vectors: Tensor, graph: tuple[Tensor, Tensor], items: np.ndarray, uncertainty: Tensor
) -> LabelCheck:
    """`graph` holds the distances and rows of each image's neighbours. A neighbour past the last row has no label."""
    names, numbers = np.unique(np.array(labels, object), return_inverse=True)
    sizes = np.bincount(np.unique(np.stack([numbers, items]), axis=1)[0])
    judged, check = (sizes >= FEWEST_ITEMS) & (names != ""), LabelCheck.none(len(labels))
    if judged.sum() < 2:
        return check
    given = torch.from_numpy(np.where(judged, judged.cumsum() - 1, -1)[numbers])
    known, (distances, neighbours) = (given >= 0).nonzero()[:, 0], graph
    frequencies = given[known].bincount() / len(known)
    inside, neighbours = neighbours < len(labels), neighbours.clamp(max=len(labels) - 1)
    voting = inside & (torch.from_numpy(items)[neighbours] != torch.from_numpy(items)[:, None])
    closeness = (-distances / TEMPERATURE).masked_fill(~voting, -1e4).softmax(dim=1) * voting
    doubt = uncertainty.log() - uncertainty.log().median()
    folds, trust, at_a_time = _folds(numbers, items), (given >= 0).float(), max(1, MOST_SCORES // len(frequencies))

    for _ in range(2):  # the second round learns little from the labels that the first one doubted
        discriminants = _discriminants(vectors, given, trust, folds, len(frequencies))

        def evidence(rows: Tensor, discriminants: Evidence = discriminants, trust: Tensor = trust) -> Tensor:
            voters, votes = neighbours[rows], torch.zeros(len(rows), len(frequencies))
            votes.scatter_add_(1, given[voters].clamp(min=0), closeness[rows] * trust[voters])
            return torch.stack([discriminants(rows), (votes + VOTE_FLOOR).log()], dim=2)

        sample = known[sample_rows(len(known), min(at_a_time, 10_000))]
        noise = _NoiseModel(frequencies).fit(evidence(sample), doubt[sample], given[sample])
        for rows in torch.arange(len(labels)).split(at_a_time):
            logs = noise.classes(evidence(rows), doubt[rows])
            right, wrong = noise.right_and_wrong(logs, given[rows])
            check.errors[rows.numpy()] = torch.where(given[rows] >= 0, (wrong - right).sigmoid(), torch.nan).numpy()
            check.suggested[rows.numpy()] = names[judged][logs.argmax(dim=1).numpy()]
        trust = 1 - torch.from_numpy(check.errors).nan_to_num(1)
    return check


def _folds(numbers: np.ndarray, items: np.ndarray) -> Tensor:
    """Deal the items out class by class, so that no fold takes a whole class."""
    _, firsts, item = np.unique(items, return_index=True, return_inverse=True)
    return torch.from_numpy(numbers[firsts].argsort(kind="stable").argsort()[item] % FOLDS)


def _discriminants(vectors: Tensor, given: Tensor, trust: Tensor, folds: Tensor, classes: int) -> Evidence:
    """Each fold is left out by subtracting its sums, so the images are passed over only once."""
    width = vectors.shape[1]
    squares, sums = torch.zeros(FOLDS, width, width), torch.zeros(FOLDS, classes, width)
    counts = torch.zeros(FOLDS, classes).index_put_((folds, given.clamp(min=0)), trust, accumulate=True)
    for fold in range(FOLDS):
        for rows in (folds == fold).nonzero()[:, 0].split(8192):
            weighted = vectors[rows] * trust[rows, None]
            squares[fold] += inner_products(weighted.T, vectors[rows].T)
            sums[fold].index_add_(0, given[rows].clamp(min=0), weighted)
    squares, sums, counts = (each.sum(dim=0) - each for each in (squares, sums, counts))
    means = sums / (counts[..., None] + 1e-3)
    covariances = (squares - means.mT @ sums) / (counts.sum(dim=1)[:, None, None] + 1e-3)
    diagonals = covariances.diagonal(dim1=1, dim2=2)
    diagonals += (SHRINKAGE + 3 * width / len(vectors)) * diagonals.mean(dim=1, keepdim=True).clamp(
        min=0
    ) + 1e-3 / width
    weights = torch.cholesky_solve(means.mT, torch.linalg.cholesky(covariances))
    offsets = -(means.mT * weights).sum(dim=1) / 2

    def scores(rows: Tensor) -> Tensor:
        found = torch.empty(len(rows), classes)
        for fold in range(FOLDS):
            in_fold = folds[rows] == fold
            found[in_fold] = vectors[rows[in_fold]] @ weights[fold] + offsets[fold]
        return found

    return scores


class _NoiseModel:
    """A label is the true class, or with some chance one drawn by the classes' frequencies.

    So a rare class is not doubted for being rare, and where the images say nothing, no label is.
    """

    def __init__(self, frequencies: Tensor) -> None:
        self.priors = frequencies.log()
        self.parameters = torch.tensor(START)

    def classes(self, evidence: Tensor, doubt: Tensor) -> Tensor:
        weights = self.parameters[:2].clamp(max=5).exp()
        gains = (-self.parameters[2] * doubt).clamp(-3, 3).exp()
        return (evidence @ weights * gains[:, None] + self.priors).log_softmax(dim=1)

    def right_and_wrong(self, logs: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """The log chances of the label with its being right, and with its being wrong."""
        own, drawn = logs.gather(1, given.clamp(min=0)[:, None])[:, 0], logsigmoid(self.parameters[3])
        others = logs.scatter(1, given.clamp(min=0)[:, None], -torch.inf).logsumexp(dim=1)
        drawn = drawn + self.priors[given]
        return own + torch.logaddexp(logsigmoid(-self.parameters[3]), drawn), others + drawn

    @torch.enable_grad()
    def fit(self, evidence: Tensor, doubt: Tensor, given: Tensor) -> "_NoiseModel":
        start, parameters = self.parameters.clone(), self.parameters.requires_grad_()
        optimiser = torch.optim.LBFGS([parameters], max_iter=30, tolerance_change=1e-6, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            likelihood = torch.logaddexp(*self.right_and_wrong(self.classes(evidence, doubt), given)).sum()
            prior = PRIOR_RIGHT * logsigmoid(-parameters[3]) + PRIOR_WRONG * logsigmoid(parameters[3])
            prior -= ((parameters - start) / torch.tensor(LEEWAY)).square().sum() / 2
            (value := -(likelihood + prior) / len(given)).backward()
            return value

        optimiser.step(loss)
        self.parameters = parameters.detach()
        return self
