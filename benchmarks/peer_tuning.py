"""lightly's VICReg on our pretrained backbone, as its example builds it, for a given time."""

import math
import time

import peer_training
import timm
import torch
from lightly.loss import VICRegLoss
from lightly.models.modules.heads import VICRegProjectionHead
from lightly.transforms.vicreg_transform import VICRegTransform
from torchvision.transforms import v2

from sigmaview.kernels.precision import uses_bf16
from sigmaview.runtime.device import CPU

# The example trains from scratch by SGD, which would erase the pretrained weights. These are from our own trials.
SIZE, BATCH, BACKBONE_RATE, HEAD_RATE, WARMUP_SHARE = 84, 32, 1e-5, 1e-3, 0.05


class Viewed(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images, self.views = images, VICRegTransform(SIZE)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.views(self.images[row])


def rounded():
    return torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16(CPU))


def train(name, images, seconds):
    """Return the backbone and the number of images that it saw. The rate follows the clock, so it ends on time."""
    torch.manual_seed(0)
    backbone = timm.create_model(name, pretrained=True, img_size=SIZE)
    head, criterion = VICRegProjectionHead(backbone.num_features, 2048, 2048, num_layers=2), VICRegLoss()
    peaks = {backbone: BACKBONE_RATE, head: HEAD_RATE}
    optimiser = torch.optim.AdamW([{"params": part.parameters()} for part in peaks], fused=True)
    start, seen = time.perf_counter(), 0
    for views in peer_training.loader(Viewed(images), BATCH, CPU):
        if (done := (time.perf_counter() - start) / seconds) >= 1:
            break
        for group, peak in zip(optimiser.param_groups, peaks.values(), strict=True):
            group["lr"] = peak * min(done / WARMUP_SHARE, (1 + math.cos(math.pi * done)) / 2)
        with rounded():
            projected = [head(backbone(view)).float() for view in views]
        optimiser.zero_grad()
        criterion(*projected).backward()
        optimiser.step()
        seen += BATCH
    return backbone.eval(), seen


@torch.no_grad()
def embed(backbone, images):
    normalise = v2.Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
    prepare = v2.Compose([v2.Resize((SIZE, SIZE)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    with rounded():
        batches = torch.utils.data.DataLoader(list(map(prepare, images)), 64)
        return torch.cat([backbone(batch).float() for batch in batches])
