"""The learning rate over a run."""

import math


def warmup_then_cosine(step: int, total: int, warmup: int, final_share: float) -> float:
    """Return the share of the peak rate to use at a step, counted from 0."""
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - 1 - warmup)
    return final_share + (1 - final_share) * (1 + math.cos(math.pi * done)) / 2
