import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from sigmaview.curate.labels import check_labels
from sigmaview.kernels.search import neighbour_graph


def check(labels, vectors, items=None, uncertainty=None):
    vectors = torch.from_numpy(np.float32(vectors - vectors.mean(axis=0)))
    items = np.arange(len(labels)) if items is None else items
    uncertainty = torch.ones(len(labels)) if uncertainty is None else torch.from_numpy(np.float32(uncertainty))
    return check_labels(list(map(str, labels)), vectors, neighbour_graph(normalize(vectors), 16), items, uncertainty)


def classes(count, seed, noise=0.15):
    truth = np.arange(count) % 4
    return truth, np.eye(24)[truth] + np.random.default_rng(seed).normal(0, noise, (count, 24))


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_get_the_true_one_even_when_copied(seed):
    truth, vectors = classes(200, seed)
    vectors[[4, 8, 12]], items = vectors[0], np.where(np.isin(np.arange(200), [4, 8, 12]), 0, np.arange(200))
    wrong = np.isin(np.arange(200), [0, 4, 8, 12, 51, 102])
    found = check((truth + wrong) % 4, vectors, items)
    assert np.array_equal(found.errors > 0.5, wrong) and found.suggested.tolist() == list(map(str, truth))


def test_labels_that_the_images_do_not_show_are_not_doubted():
    labels = np.where(np.arange(300) < 8, "rare", np.where(np.arange(300) % 2, "monday", "tuesday"))
    assert check(labels, np.random.default_rng(0).normal(size=(300, 24))).errors.max() < 0.5


def test_an_uncertain_image_is_not_taken_for_a_wrong_label():
    truth, vectors = classes(600, 0)
    unclear, wrong = np.arange(600) < 90, np.arange(600) >= 580
    vectors[unclear] = (
        np.eye(24)[np.random.default_rng(1).integers(4, size=90)] + vectors[unclear] - np.eye(24)[truth[unclear]]
    )
    blind, told = (check((truth + wrong) % 4, vectors, uncertainty=each) for each in (None, 0.2 + unclear))
    assert (told.errors[unclear] > 0.5).sum() < (blind.errors[unclear] > 0.5).sum() / 4
    assert np.median(told.errors[wrong]) > 0.8


def test_blank_and_rare_labels_get_a_suggestion_but_no_score():
    truth, vectors = classes(80, 0)
    found = check(["", "lone", *truth[2:]], vectors)
    assert np.flatnonzero(np.isnan(found.errors)).tolist() == [0, 1] and found.suggested[:2].tolist() == ["0", "1"]
    assert np.isnan(check(["a"] * 80, vectors).errors).all()
