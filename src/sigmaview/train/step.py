"""One guarded update of the weights. It never waits for the device, so a CUDA graph can hold all of it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sigmaview.config import Config
from sigmaview.runtime.device import true_float32
from sigmaview.train.distributed import synchronised
from sigmaview.train.learner import Learner, Observed, StepInputs
from sigmaview.train.muon import Muon


class Step:
    def __init__(self, learner: Learner, config: Config, device: torch.device) -> None:
        self.learner, self.clip = learner, config.clip
        hold_early_weights(learner.network.backbone, 0 if config.frozen else config.learned_share)
        self.weights = [weight for weight in learner.parameters() if weight.requires_grad]
        self.optimisers = _optimisers(learner, config, device)
        self.rates = [(group["lr"], float(group["lr"])) for each in self.optimisers for group in each.param_groups]
        self.bad_in_a_row = torch.zeros((), device=device)
        self.compute: Callable[[StepInputs], tuple[Tensor, Observed]] = synchronised(learner)

    def set_rate(self, share: float, backbone_share: float = 1.0) -> None:
        (head_rate, head_peak), *backbone_rates = self.rates
        head_rate.fill_(head_peak * share)
        for rate, peak in backbone_rates:
            rate.fill_(peak * share * backbone_share)

    @true_float32()
    def __call__(self, inputs: StepInputs) -> Observed:
        """A step whose loss, gradient or running statistics are not finite changes nothing."""
        statistics = list(self.learner.buffers())
        before = [values.clone() for values in statistics]
        self.learner.zero_grad()
        loss, observed = self.compute(inputs)
        loss.backward()
        with torch.no_grad():
            norm = nn.utils.clip_grad_norm_(self.weights, self.clip, foreach=loss.device.type != "mps")
            sound = torch.cat([values.flatten().float() for values in (loss, norm, *statistics)]).isfinite().all()
            bad = (~sound).float()
            for optimiser in self.optimisers:
                step_unless(bad, optimiser)
            for values, old in zip(statistics, before, strict=True):
                torch.where(sound, values, old, out=values)
            self.bad_in_a_row.add_(1).mul_(bad)
        return observed._replace(terms={**observed.terms, "gradient_norm": norm, "skipped": bad})


def hold_early_weights(backbone: nn.Module, learned_share: float) -> None:
    """Only the last share of the weights learns, which also spares the early layers their backward pass."""
    held = (1 - learned_share) * sum(weight.numel() for weight in backbone.parameters())
    for weight in backbone.parameters():
        held -= weight.numel()
        weight.requires_grad_(weight.requires_grad and held < 0)
    for module in backbone.modules():  # a held layer keeps its running statistics too
        if hasattr(module, "running_mean") and (own := list(module.parameters())) and not own[0].requires_grad:
            module.eval()


def step_unless(bad: Tensor, optimiser: torch.optim.Optimizer) -> None:
    """`bad` is 0.0 or 1.0. Fused optimisers read it on the device, as under GradScaler. On MPS, we read it."""
    optimiser.found_inf = bad  # type: ignore[attr-defined]
    if not (bad.device.type == "mps" and bad.item()):
        optimiser.step()


def _optimisers(learner: Learner, config: Config, device: torch.device) -> list[torch.optim.Optimizer]:
    """The first group of weights is the heads'."""
    backbone = [weight for weight in learner.network.backbone.parameters() if weight.requires_grad]
    heads = [weight for name, weight in learner.named_parameters() if not name.startswith("network.backbone.")]
    layers = [module for module in learner.network.backbone.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    matrices = [layer.weight for layer in layers if config.muon_lr and layer.weight.requires_grad]
    others = [weight for weight in backbone if not any(weight is matrix for matrix in matrices)]
    groups = [
        {"params": weights, "lr": torch.tensor(config.lr * share, device=device)}
        for weights, share in ((heads, 1.0), (others, config.backbone_lr_share))
        if weights
    ]
    adamw = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True, capturable=device.type == "cuda")
    if not matrices:
        return [adamw]
    rate = torch.tensor(config.muon_lr, device=device)
    return [adamw, Muon(matrices, rate, torch.bfloat16 if learner.bf16 else torch.float32)]


def warmup_then_cosine(step: int, total: int, warmup: int, final_share: float) -> float:
    """Return the share of the peak rate to use at a step, counted from 0."""
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - 1 - warmup)
    return final_share + (1 - final_share) * (1 + math.cos(math.pi * done)) / 2
