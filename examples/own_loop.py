"""Train Z-prob Barlow Twins in a loop of your own, from sigmaview's parts: python own_loop.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from sigmaview.config import ViewSettings
from sigmaview.detect import KNN, Calibration, Features
from sigmaview.losses import BarlowTwinsLoss, NormalPrior
from sigmaview.nn import GaussianHead
from sigmaview.views import Views, to_unit_range

torch.manual_seed(0)
digits = torch.tensor(load_digits().images * 255 / 16).byte()[..., None].expand(-1, -1, -1, 3)
training, held_out, new = digits[torch.randperm(len(digits))].split([1200, 300, 297])

backbone = nn.Sequential(nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
head, views = GaussianHead(128, 64), Views(8, ViewSettings(min_crop=0.7, flip=False, solarise=(0, 0)))
pair_loss, prior = BarlowTwinsLoss(), NormalPrior()
optimiser = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], lr=3e-3)

for _ in range(200):
    batch = training[torch.randint(len(training), (128,))]
    posterior = head(torch.stack([backbone(view) for view in views(batch)]))  # [2, N, D]
    a, b = posterior.draw(torch.randn(2, 4, 128, 64))  # four draws of each view, [K, N, D]
    loss = pair_loss(a, b) + 1e-2 * prior(*posterior)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def describe(pixels):
    return Features(backbone(to_unit_range(pixels)))


detector = KNN().fit(describe(training))
calibration = Calibration.of(detector.score(describe(held_out)).numpy())
for name, pixels in {"new digits": new, "inverted digits": 255 - new}.items():
    flagged = calibration.p_values(detector.score(describe(pixels)).numpy()) <= 0.05
    print(f"{name}: {flagged.mean():.1%} flagged")
