"""The contract of every detector: the features that it may read, and the methods that it provides."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

QUERY_PIECE = 128
REASONS = {
    "embedding": "unfamiliar object",
    **dict.fromkeys(("texture", "statistics"), "unfamiliar texture"),
    **dict.fromkeys(("patches", "early_patches", "late_patches"), "local defect"),
    "rotation_loss": "unclear orientation",
    "sigma": "unusual sigma",
    "layout": "colour or position",
}


@dataclass(frozen=True)
class Features:
    """Each tensor has one row for each image. Only the fields that were asked for are filled."""

    embedding: Tensor
    identity: Tensor | None = None  # int64; an image is never a neighbour of a reference with its own identity
    pooled: Tensor | None = None  # the backbone's output, which the heads read
    texture: Tensor | None = None  # a middle layer's map, averaged over the image
    statistics: Tensor | None = None  # the mean and spread of each channel of the early map
    early_patches: Tensor | None = None  # [n, patches, channels]
    late_patches: Tensor | None = None
    patches: Tensor | None = None  # [n, rows, columns, channels] of a middle layer, from the closest look there is
    rotation_loss: Tensor | None = None  # how badly the network names the image's four rotations
    mean: Tensor | None = None
    sigma: Tensor | None = None
    uncertainty: Tensor | None = None
    contrast: Tensor | None = None  # the brightest pixel less the darkest, from 0 to 1
    layout: Tensor | None = None  # the colours of a coarse grid of pixels
    checksum: Tensor | None = None
    marks: Tensor | None = None  # from the detector: see `Explained`
    thumbnail: Tensor | None = None  # small and grey, for finding copies and shots of one item

    def __len__(self) -> int:
        return len(self.embedding)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda values: values[rows])

    def need(self, name: str) -> Tensor:
        values = getattr(self, name)
        if values is None:
            raise ValueError(f"These features have no {name}.")
        return values

    def tensors(self) -> dict[str, Tensor]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(values) for name, values in self.tensors().items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda values: values.to(device))

    def only(self, names: Collection[str]) -> Self:
        return type(self)(**{name: values for name, values in self.tensors().items() if name in {"embedding", *names}})

    def owners(self) -> Tensor:
        """The identities of references. Without any, each gets its own, which no query has."""
        return -10 - torch.arange(len(self), device=self.embedding.device) if self.identity is None else self.identity

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        return Features(**{name: torch.cat([part.need(name) for part in parts]) for name in parts[0].tensors()})


class Explained(NamedTuple):
    scores: Tensor
    loudest: Tensor  # the place in `reasons` of the evidence that added most to each score
    heat: Tensor | None = None  # a score for each patch, where scoring yields it anyway
    marks: Tensor | None = None  # what `KnownDefects` compares


class Detector(nn.Module):
    """`fit` learns from normal images, and a call gives one score for each image. Higher is stranger.

    Each constant is an argument of `__init__`, kept under its own name, and all that is learned lies in buffers.
    A model stores both, so a change of a default here changes no saved model.
    """

    # True if the search can skip the references that have the query's identity,
    # so that the references themselves can be scored as if they were new.
    leaves_own_out = False
    columns = 1  # of `evidence`

    def __init__(self) -> None:
        super().__init__()  # defined so that `definition` does not read the *args and **kwargs of nn.Module

    def needs(self) -> set[str]:
        """The fields of `Features` that a call reads. No others are computed."""
        return {"embedding"}

    def needs_to_fit(self) -> set[str]:
        return self.needs() if self.state_dict() else set()

    def learns(self, *names: str) -> None:
        for name in names:
            self.register_buffer(name, torch.empty(0))

    def definition(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {"kind": type(self).__name__} | {name: _plain(getattr(self, name)) for name in names}

    def fit(self, reference: Features) -> Self:
        return self

    def forward(self, features: Features) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def score(self, features: Features) -> Tensor:
        """Score any number of images in bounded memory."""
        return torch.cat([self(features[at : at + QUERY_PIECE]) for at in range(0, len(features), QUERY_PIECE)])

    def reasons(self) -> list[str]:
        """Name each kind of evidence in plain words."""
        return [REASONS.get(min(self.needs() - {"identity"}), "unfamiliar object")] * self.columns

    def explain(self, features: Features) -> Explained:
        scores = self(features)
        return Explained(scores, torch.zeros_like(scores, dtype=torch.long))

    def evidence(self, features: Features) -> Tensor:
        """Return the measurements, [n, columns], from which the score is made."""
        return self(features)[:, None]

    def settle(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Learn what is usual from the evidence on normal images, and return their scores and loudest evidence."""
        return evidence.mean(dim=1), evidence.argmax(dim=1)

    def coordinates(self, features: Features) -> Tensor:
        """Return points whose squared distances are on the scale of the scores."""
        raise NotImplementedError

    def each_patch(self, features: Features) -> Tensor | None:
        """Return a score for each patch, [n, rows, columns], if the detector looks at patches."""
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, nn.ModuleDict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, nn.ModuleList):
        return [_plain(part) for part in value]
    return value.definition() if isinstance(value, Detector) else value
