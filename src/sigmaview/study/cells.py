"""From a study's grid to the distinct models that it trains."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from sigmaview.config import EXECUTION_SETTINGS, Config, flatten, with_settings
from sigmaview.data.sources.source import digest
from sigmaview.nn.sizes import size_that_sees_all
from sigmaview.recipes import make_config
from sigmaview.study.definition import Settings, Study
from sigmaview.study.results import AXES

# MINE does not change the model, and a recipe's name adds nothing to the settings that it gave.
NO_EFFECT_ON_WEIGHTS = EXECUTION_SETTINGS | {"mine", "recipe"}


def short_digest(value: Any) -> str:
    return digest([json.dumps(value, sort_keys=True)])[:10]


@dataclass(frozen=True)
class Cell:
    """One model. Cells of one `setup` have the same training images and differ only in the paper's axes and seed."""

    config: Config
    key: str
    setup: str

    @property
    def settings(self) -> Settings:
        return json.loads(json.dumps(flatten(self.config)))


def cells_of(study: Study, overrides: Settings, train_digest: str) -> list[Cell]:
    """Seed by seed, so that a study stopped early has every cell once."""
    cells: dict[str, Cell] = {}
    for seed, block in product(study.seeds, map(flatten, study.grid)):
        for values in product(*(value if isinstance(value, list) else [value] for value in block.values())):
            settings = {"seed": seed} | flatten(study.settings) | dict(zip(block, values, strict=True)) | overrides
            cell = _cell(make_config(study.recipe, settings), train_digest)
            if cell.key not in cells or cell.config.mine:
                cells[cell.key] = cell
    return list(cells.values())


@cache
def _usable_size(backbone: str, size: int) -> int:
    return size_that_sees_all(Config(backbone=backbone, size=size))


def _cell(config: Config, train_digest: str) -> Cell:
    defaults = flatten(Config())
    unused = {name: defaults[name] for name in ("beta", "prior", "draws")}
    config = with_settings(config, unused if config.space == "none" else {"beta": config.kl_weight})
    if config.space != "z":
        config = with_settings(config, {"z_head": defaults["z_head"]})
    if config.size:  # the cell must name the size that it is trained at
        config = with_settings(config, {"size": _usable_size(config.backbone, config.size)})
    flat = flatten(config)
    # Leaving out the defaults keeps the keys the same in a release that adds a setting.
    shared = {name: value for name, value in flat.items() if value != defaults[name]}
    shared = {name: value for name, value in shared.items() if name not in {*NO_EFFECT_ON_WEIGHTS, *AXES, "seed"}}
    setup = short_digest([shared, train_digest])
    posterior = [] if config.space == "none" else [f"beta{config.beta!r}", config.prior, f"k{config.draws}"]
    return Cell(config, "-".join([config.loss, config.space, *posterior, f"seed{config.seed}", setup]), setup)
