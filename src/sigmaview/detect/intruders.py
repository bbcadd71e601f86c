"""Find the references that are themselves foreign, so that they do not vouch for their kind."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.features import Features
from sigmaview.detect.search import nearest_to_each, own_identities

SAMPLE = 1000
# A kind of image that makes up less than this share of the references cannot support itself.
SMALLEST_KIND = 0.025
MOST_SET_ASIDE = 0.04
FENCE = 1.0


def find_intruders(reference: Features) -> Tensor:
    """Return a mask of the references that lie far from the rest even past their own nearest few."""
    vectors = normalize(reference.embedding)
    own = own_identities(reference.identity, vectors)
    sample = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:SAMPLE]
    passed_over = math.ceil(SMALLEST_KIND * len(sample))
    distances, rows = nearest_to_each(vectors, own, vectors[sample], own[sample], 2 * passed_over)
    reach = distances[:, passed_over:].mean(dim=1)
    isolation = reach / reach[sample][rows[:, passed_over:]].mean(dim=1).sqrt()
    low, high, top = isolation.quantile(isolation.new_tensor([0.25, 0.75, 1 - MOST_SET_ASIDE]))
    return isolation > torch.maximum(top, high + FENCE * (high - low))
