"""Read a study's TOML file and apply the user's overrides."""

import dataclasses
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from sigmaview.config import STRICT, checked, flatten
from sigmaview.errors import SigmaviewError
from sigmaview.evaluate.options import Count
from sigmaview.recipes import read_toml

SHIPPED = Path(__file__).with_name("shipped")
Settings = dict[str, Any]


@dataclass(frozen=True, config=STRICT)
class Study:
    title: str = ""
    recipe: str = "paper-cifar10"
    seeds: Annotated[list[int], Field(min_length=1)] = field(default_factory=lambda: [0])
    settings: Settings = field(default_factory=dict)
    grid: list[Settings] = field(default_factory=list)  # in each, a list is an axis
    include: list[str] = field(default_factory=list)  # shipped studies whose grids are added
    limits: dict[str, Count] = field(default_factory=dict)
    evaluations: dict[str, Settings] = field(default_factory=dict)
    evaluate_every: Count | None = None  # epochs
    tables: list[Literal[1, 2, 3, 4, 5, 6, 7, 8, 9]] = field(default_factory=list)
    figures: list[Literal[3, 4, 5, 6, 7, 8]] = field(default_factory=list)


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def read_study(name: str) -> Study:
    """`name` is a shipped study's, or the path of a TOML file."""
    path = SHIPPED / f"{name}.toml" if name in shipped_names() else Path(name)
    if not path.is_file():
        raise SigmaviewError(f"There is no study {name}. Give a TOML file, or one of {', '.join(shipped_names())}.")
    study = checked(Study, {"title": path.stem} | read_toml(path))
    if unknown := set(study.include) - set(shipped_names()):
        raise SigmaviewError(f"{name} includes {min(unknown)}, which is not among {', '.join(shipped_names())}.")
    grid = [block for other in study.include for block in read_study(other).grid] + study.grid
    return dataclasses.replace(study, grid=grid or [{}], include=[])


def with_overrides(study: Study, overrides: Mapping[str, Any]) -> tuple[Study, Settings]:
    """Apply the study's own fields and the evaluations' options. Return the rest, which are settings of every cell."""
    fields, settings = dataclasses.asdict(study), {}
    for key, value in flatten(overrides).items():
        target, _, option = key.partition(".")
        evaluations = [each for name, each in fields["evaluations"].items() if target in (name, each.get("kind"))]
        if key in ("seeds", "seed"):
            fields["seeds"] = list(value) if isinstance(value, list | tuple) else [value]
        elif key in ("recipe", "evaluate_every"):
            fields[key] = value
        elif option and evaluations:
            for evaluation in evaluations:
                evaluation[option] = value
        else:
            settings[key] = value
    return checked(Study, fields), settings
