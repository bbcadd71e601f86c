import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from samples import scenes
from torch.nn.functional import normalize

from sigmaview.curate.copies import find_copies
from sigmaview.curate.keeping import copy_sets, label_doubts
from sigmaview.kernels import search

EDITS = [
    lambda image: image.resize((40, 30)),
    ImageOps.mirror,
    lambda image: image.rotate(90, expand=True),
    lambda image: image.crop((3, 12, 55, 60)),
    lambda image: image.point(lambda value: 255 * (value / 255) ** 0.6),
    lambda image: ImageOps.flip(image.crop((8, 0, 64, 50))),
]


@pytest.mark.parametrize("seed", range(3))
def test_each_edit_is_found_and_nothing_else(seed):
    pictures = [Image.fromarray(pixels) for pixels in scenes(14, seed)]
    pictures += [edit(picture) for edit, picture in zip(EDITS, pictures, strict=False)]
    thumbnails = torch.from_numpy(np.stack([picture.convert("L").resize((48, 48)) for picture in pictures]))
    table = {"thumbnail": thumbnails, "checksum": torch.arange(20), "deviation": torch.full((20,), 40.0)}
    found = find_copies(table, torch.arange(20).repeat(20, 1), np.ones(20, bool))
    assert found.sets.tolist() == [*range(14), *range(6)] and np.flatnonzero(found.cropped).tolist() == [17, 19]


def test_the_copy_to_keep_follows_the_merits_in_order():
    sizes = torch.tensor([[9, 9], [5, 5], [4, 4], [8, 8], [9, 9], [5, 5], [7, 7]])
    table = {"size": sizes, "colour": torch.full((7,), 9.0), "sharpness": torch.zeros(7)}
    sets, errors, cropped = (
        np.array([0, 0, 0, 1, 1, 1, 2]),
        np.array([0, 0.2, 0, 0.1, 0.1, 0.001, 0]),
        np.arange(7) == 0,
    )
    doubts = label_doubts(sets, np.array([*"aaabbaa"]), errors)
    found = copy_sets(sets, table, np.zeros(7, bool), cropped, np.zeros(7), doubts)
    assert found == [([1, 0, 2], "it is not cropped; it has the most pixels"), ([5, 3, 4], "its label fits best")]


def test_the_clustered_search_finds_nearly_the_exact_neighbours(monkeypatch):
    random = torch.Generator().manual_seed(0)
    vectors = normalize(torch.randn(3000, 6, generator=random) @ torch.randn(6, 32, generator=random))
    exact = search.neighbour_graph(vectors, 5)[1]
    monkeypatch.setattr(search, "EXACT_UP_TO", 1000)
    monkeypatch.setattr(search, "CLUSTER_SIZE", 100)
    distances, rows = search.neighbour_graph(vectors, 5)
    assert (rows == exact).float().mean() > 0.98
    torch.testing.assert_close(distances, 1 - (vectors[rows] * vectors[:, None]).sum(dim=2))
