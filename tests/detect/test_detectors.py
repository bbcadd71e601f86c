import dataclasses

import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf, ShrunkCovariance
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from sigmaview.detect import (
    KNN,
    Combined,
    Features,
    LocalDensity,
    Mahalanobis,
    PatchDistance,
    SigmaMean,
    SigmaStd,
)
from sigmaview.detect.gaussian import PatchGaussian
from sigmaview.detect.intruders import find_intruders
from sigmaview.detect.kinds import find_kinds
from sigmaview.kernels import search

DETECTORS = {
    "knn": KNN,
    "mahalanobis": Mahalanobis,
    "density": lambda: LocalDensity(emphasis=0.2),
    "patches": lambda: PatchDistance(bank_size=500),
    "sigma_mean": SigmaMean,
    "sigma_std": SigmaStd,
    "combined": lambda: Combined({"a": (LocalDensity(), 1.0), "b": (Mahalanobis(), 0.5)}, sharpness=2.0),
}


def features(count, seed, foreign=False, width=12):
    generator = torch.Generator().manual_seed(seed)
    embedding = torch.randn(count, width, generator=generator) + 3 * torch.linspace(-1, 1, width).roll(6 * foreign)
    patches = torch.randn(count, 30, width, generator=generator)
    patches[:, 7] += 3 * foreign
    sigma = torch.rand(count, width, generator=generator) * (0.6 if foreign else 0.2) + (0 if foreign else 0.7)
    return Features(embedding, early_patches=patches, sigma=sigma)


@pytest.fixture(params=DETECTORS)
def detector(request):
    return DETECTORS[request.param]()


def test_foreign_images_score_higher_whatever_their_batch(detector):
    queries = Features.join([features(150, 1), features(50, 2, foreign=True)])
    scores = detector.fit(features(200, 0)).score(queries)
    assert roc_auc_score([0] * 150 + [1] * 50, scores) > 0.95
    torch.testing.assert_close(
        torch.cat([detector(queries[[row]]) for row in range(len(queries))]), scores, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("reference", [features(20, 0, width=64), features(1, 0, width=64)[[0] * 20]])
def test_short_and_identical_references_give_finite_scores(detector, reference):
    assert detector.fit(reference).score(Features.join([reference, features(5, 1, width=64)])).isfinite().all()


def test_knn_equals_scikit_learn_across_chunks(monkeypatch):
    monkeypatch.setattr(search, "BANK_CHUNK", 33)
    reference, queries = features(200, 0), features(40, 1)
    expected = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(reference.embedding).kneighbors(queries.embedding)[0]
    )
    np.testing.assert_allclose(KNN().fit(reference)(queries), expected.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("count", [10, 200])
def test_mahalanobis_equals_scikit_learn(count):
    reference, queries = (features(n, seed).map(lambda x: x * torch.arange(1, 13)) for n, seed in ((count, 0), (40, 1)))
    expected = LedoitWolf().fit(reference.embedding.double()).mahalanobis(queries.embedding.double())
    np.testing.assert_allclose(Mahalanobis().fit(reference)(queries), expected, rtol=1e-5)


def test_patch_search_equals_brute_force(monkeypatch):
    monkeypatch.setattr(search, "PATCH_BANK_CHUNK", 77)
    detector, queries = PatchDistance(bank_size=500).fit(features(50, 0)), features(9, 1, foreign=True)
    expected = (
        torch.cdist((queries.early_patches - detector.centre) @ detector.whiten, detector.bank.float()).amin(2) ** 2
    )
    torch.testing.assert_close(detector.each_patch(queries).flatten(1), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(detector(queries), expected.amax(1), rtol=1e-4, atol=1e-4)


def test_an_item_is_not_its_own_neighbour():
    reference = dataclasses.replace(features(60, 0), identity=torch.arange(60) // 3)
    torch.testing.assert_close(KNN().fit(reference)(reference[:3]), KNN().fit(reference[3:])(reference[:3]))


def test_a_few_intruders_do_not_vouch_for_their_kind():
    reference = Features.join([features(882, 0), features(15, 1, foreign=True)])
    aside = find_intruders(reference.embedding)
    assert aside[882:].all() and aside[:882].sum() < 10
    detector = Combined({"object": (LocalDensity(), 1.0)}, 1.0).fit(reference)
    assert (detector(features(100, 3, foreign=True)) > detector(features(500, 2)).quantile(0.95)).float().mean() > 0.95


def test_the_patch_gaussian_equals_its_formula():
    patches = torch.randn(40, 3, 4, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)
    reference = Features(torch.zeros(40, 1), patches=patches + torch.arange(4.0)[:, None])
    detector, values = PatchGaussian(top_share=0.25).fit(reference), reference.patches.double().numpy()
    mean = values.mean(0) * 40 / 42 + values.mean((0, 1, 2)) * 2 / 42
    residuals = (values - mean).reshape(-1, 6)
    precision = ShrunkCovariance(shrinkage=0.3, assume_centered=True).fit(residuals).precision_
    expected = np.einsum("ij,jk,ik->i", residuals, precision, residuals).reshape(40, 12) / 6
    np.testing.assert_allclose(detector(reference), np.sort(expected)[:, -3:].mean(1), rtol=1e-4)


def clusters(sizes, spread=0.1, apart=1.0):
    generator = torch.Generator().manual_seed(0)
    centres = (1 - apart) + apart * 8 * torch.eye(64)[: len(sizes)]
    noise = spread * torch.randn(sum(sizes), 64, generator=generator)
    return centres.repeat_interleave(torch.tensor(sizes), dim=0) + noise


def test_remote_clusters_are_kinds_or_if_small_intruders():
    assert set(find_kinds(clusters([100]))) == set(find_kinds(clusters([100], spread=5))) == {0}
    kinds = find_kinds(clusters([60, 30, 8, 2]))
    assert len({kinds[0], kinds[60], kinds[90]}) == 3 and np.bincount(kinds + 1)[0] == 2 == (kinds[-2:] == -1).sum()


def test_labels_tell_similar_products_apart_and_do_not_cut_one_in_two():
    similar, halves = clusters([30, 30], spread=0.05, apart=0.4), ["a"] * 30 + ["b"] * 30
    assert len(set(find_kinds(similar))) == 1 and len(set(find_kinds(similar, halves))) == 2
    assert len(set(find_kinds(clusters([60]), halves))) == 1
