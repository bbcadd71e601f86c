"""The arithmetic, against scikit-learn, torch and pytorch-ood."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from sigmaview.detect.detector import Features
from sigmaview.detect.mahalanobis import ClassMahalanobis
from sigmaview.evaluate import classification
from sigmaview.evaluate.detection import entropy, max_softmax, odin
from sigmaview.evaluate.labels import stratified_rows
from sigmaview.evaluate.metrics import auroc, fpr95
from sigmaview.evaluate.options import KnnOptions, ProbeOptions
from sigmaview.evaluate.probe import train_probe
from sigmaview.evaluate.reliability import neighbour_differs


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x).float(), torch.tensor(y)
    return x[::2], y[::2], x[1::2], y[1::2]


def test_the_probe_is_as_accurate_as_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(6000) % 10
    x = 0.2 * torch.randn(10, 128, generator=generator)[labels] + torch.randn(6000, 128, generator=generator) + 1
    probe = train_probe(x[:4000], labels[:4000], 10, ProbeOptions())
    theirs = LogisticRegression(alpha=0.1, max_iter=500).fit(normalize(x[:4000]), labels[:4000])
    ours = classification.accuracy([probe(x[4000:])], labels[4000:])["top1"]
    assert 0.5 < ours < 0.95
    assert ours == pytest.approx(theirs.score(normalize(x[4000:]), labels[4000:]), abs=0.015)


def naive_probes(x, y, rows):
    """Yield a layer trained by autograd and torch's AdamW on whole batches, after each of ten epochs."""
    layer = nn.Linear(64, 10)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    optimiser = torch.optim.AdamW(layer.parameters(), 0.5, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [3, 6, 9])
    for _ in range(10):
        optimiser.zero_grad()
        cross_entropy(layer(normalize(x[rows])), y[rows]).backward()
        optimiser.step(), schedule.step()
        yield layer(normalize(x)).detach()


@pytest.mark.parametrize("validation", [0, 0.2])
def test_the_probe_equals_a_choice_of_epoch_followed_by_a_second_training(digits, validation):
    x, y = digits[:2]
    y = torch.where(torch.arange(len(y)) % 3 == 0, y, y.roll(7))  # noisy labels, so that the last epoch is not the best
    held = stratified_rows(y.numpy(), validation, seed=0, least=0)
    chooser = naive_probes(x, y, np.setdiff1d(np.arange(len(y)), held))
    _, epochs = max((int((logits.argmax(1) == y)[held].sum()), n) for n, logits in enumerate(chooser, 1))
    probe = train_probe(x, y, 10, ProbeOptions(10, len(y), 0.5, 0.1, validation))
    assert probe.epochs == epochs
    assert (epochs < 10) == bool(validation)
    torch.testing.assert_close(probe(x), list(naive_probes(x, y, slice(None)))[epochs - 1], atol=2e-3, rtol=0)


def test_knn_in_chunks_equals_scikit_learn(digits, monkeypatch):
    monkeypatch.setattr(classification, "PIECE", 100)
    monkeypatch.setattr("sigmaview.kernels.search.QUERY_CHUNK", 70)
    monkeypatch.setattr("sigmaview.kernels.search.BANK_CHUNK", 333)
    x, y, queries, _ = digits
    votes = list(classification.knn_votes(queries, x, y, 10, KnnOptions()))
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07)).fit(x, y)
    assert len(votes) > 1
    assert np.abs(torch.cat(votes).exp().numpy() - theirs.predict_proba(queries)).mean() < 1e-4
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(x).kneighbors()[1][:, 0]
    assert (neighbour_differs(x, y) == (y[nearest] != y).numpy()).all()


def test_top_five():
    scores, labels = torch.randn(200, 12, generator=torch.Generator().manual_seed(0)), torch.arange(200) % 12
    expected = {f"top{k}": top_k_accuracy_score(labels, scores, k=k) for k in (1, 5)}
    assert classification.accuracy(scores.split(64), labels) == pytest.approx(expected)
    no_vote = torch.tensor([[1.0, 0.0]]).log()
    assert classification.accuracy([no_vote], torch.tensor([1]))["top5"] == 0


def test_auroc_counts_ties_and_keeps_its_sign():
    random = np.random.default_rng(0)
    normal, foreign = random.integers(3, 12, 300), random.integers(0, 9, 200)
    assert auroc(normal, foreign) == pytest.approx(roc_auc_score([0] * 300 + [1] * 200, [*normal, *foreign]))
    assert auroc(normal, foreign) < 0.5


def test_fpr95_is_the_share_of_foreign_images_accepted():
    assert fpr95(np.arange(1, 101), np.array([1, 95, 95.5, 200, 300])) == 0.4


def test_the_softmax_detectors_agree_with_pytorch_ood(digits):
    from pytorch_ood import detector

    x, y, queries, _ = digits
    torch.manual_seed(0)
    encoder, images = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.Tanh()), queries.reshape(-1, 1, 8, 8) / 16
    probe = train_probe(encoder(x / 16).detach(), y, 10, ProbeOptions(epochs=10, lr=0.1))
    classifier = nn.Sequential(encoder, probe)
    logits = classifier(images).detach()
    torch.testing.assert_close(max_softmax(logits).float(), detector.MaxSoftmax(classifier)(images))
    torch.testing.assert_close(entropy(logits).float(), detector.Entropy(classifier)(images))
    theirs = detector.ODIN(classifier, eps=0.02, temperature=10)(images)
    torch.testing.assert_close(odin(encoder, probe, images, 0.02, 10).float(), theirs, atol=1e-4, rtol=0)
    assert (max_softmax(logits / 10) - theirs).min() > 1e-3


def test_class_mahalanobis_ranks_as_pytorch_ood():
    from pytorch_ood import detector

    generator = torch.Generator().manual_seed(0)
    # Ours shrinks the covariance and theirs does not, so no direction is left nearly flat.
    mixing = torch.linspace(1, 6, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q
    labels = torch.arange(3000) % 4
    x = torch.randn(3000, 8, generator=generator) @ mixing + 4 * torch.randn(4, 8, generator=generator)[labels]
    queries = 5 * torch.randn(300, 8, generator=generator)
    theirs = detector.Mahalanobis(None).fit_features(x, labels).predict_features(queries)
    assert spearmanr(ClassMahalanobis(labels).fit(Features(x)).score(Features(queries)), theirs).statistic > 0.999
