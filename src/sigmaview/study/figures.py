"""The paper's Figures 3 to 8, and the curves of training, drawn from a study's results."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from sigmaview.config import SPACE_NAMES
from sigmaview.study.paper_tables import INFORMATION_NAMES
from sigmaview.study.results import Record
from sigmaview.study.sections import Section, Variant

BLUE, ORANGE, RED = "#0072b2", "#e69f00", "#cc3311"
COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", RED)
SHAPES = "os^DvP"
AXIS_NAMES = {name: f"{title}, nats" for name, title in INFORMATION_NAMES.items()}
AXIS_NAMES |= {"invariance": "Invariance loss", "regularisation": "Regularisation loss"}
CURVES = {
    "knn": "kNN accuracy",
    "auroc/sigma_mean/": "AUROC of SigmaMean",
    "auroc/sigma_std/": "AUROC of SigmaStd",
    "auroc/sigma_stray/": "AUROC of sigma's distance from its mean",
}


@dataclass(frozen=True)
class Drawing:
    name: str
    title: str
    png: bytes
    has_results: bool


def _panels(count: int, width: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, 3.8), dpi=100, layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, panels


def _information(x: str, ys: tuple[str, ...], section: Section) -> Figure:
    figure, panels = _panels(len(ys), 2.5 + 4 * len(ys))
    variants = [each for each in section.variants if each.loss == "barlow" and each.prior != "mixture"]
    variants = [each for each in variants if all(section.values(each, "training", name) for name in (x, *ys))]
    shapes = dict(zip(sorted({each.beta for each in variants if each.beta is not None}), cycle(SHAPES)))
    for axes, y in zip(panels, ys, strict=True):
        for variant in variants:
            point = [fmean(section.values(variant, "training", name).values()) for name in (x, y)]
            _point(axes, variant, point[0], point[1], shapes)
        for beta, shape in shapes.items():
            axes.scatter([], [], 30, "grey", marker=shape, label=f"β = {beta:g}")
        axes.set(xlabel=AXIS_NAMES[x], ylabel=AXIS_NAMES[y])
        axes.margins(0.1)
        limit = math.log(section.batch_size)
        for name, reach, line in ((x, axes.dataLim.x1, axes.axvline), (y, axes.dataLim.y1, axes.axhline)):
            if name in INFORMATION_NAMES and reach > limit:
                line(limit, color="grey", linestyle=":", label="ln(batch size):\nunreliable beyond")
    return figure


def _point(axes: Axes, variant: Variant, x: float, y: float, shapes: dict[float, str]) -> None:
    """Colour gives the space, filling K, and shape beta."""
    if variant.beta is None:
        axes.scatter(x, y, 140, RED, marker="*", label=SPACE_NAMES["none"])
        return
    colour = BLUE if variant.space == "z" else ORANGE
    filling = "none" if variant.draws == 1 else colour
    axes.scatter(x, y, 50, marker=shapes[variant.beta], facecolors=filling, edgecolors=colour)
    axes.fill([], [], facecolor=filling, edgecolor=colour, label=f"{SPACE_NAMES[variant.space]}, K = {variant.draws}")


def _quantiles(section: Section, space: str, group: str) -> dict[float | None, np.ndarray]:
    """For each beta, evenly spaced quantiles from all seeds: a sample of their pooled distribution."""
    wanted = [
        each for each in section.variants if each == Variant("vicreg", space, each.beta, "normal", section.usual_draws)
    ]
    found = {each.beta: section.values(each, "uncertainty", "quantiles", group) for each in wanted}
    return {beta: np.concatenate(list(seeds.values())) for beta, seeds in found.items() if any(seeds.values())}


def _density(axes: Axes, sample: np.ndarray, colour: str, label: str, logarithmic: bool = False) -> None:
    points = np.log10(sample) if logarithmic else sample
    bandwidth = max(0.3 * points.std(), 1e-5)
    grid = np.linspace(points.min() - 3 * bandwidth, points.max() + 3 * bandwidth, 200)
    height = np.exp(-0.5 * ((grid[:, None] - points) / bandwidth) ** 2).mean(axis=1) / (bandwidth * math.tau**0.5)
    x = 10**grid if logarithmic else grid
    axes.plot(x, height, color=colour, label=label)
    axes.fill_between(x, height, color=colour, alpha=0.2, linewidth=0)


def _variance(space: str, section: Section) -> Figure:
    figure, (axes,) = _panels(1, 6.5)
    samples = _quantiles(section, space, "variance")
    wide = bool(samples) and max(map(max, samples.values())) > 10 * min(map(min, samples.values()))
    for place, (beta, sample) in enumerate(samples.items()):
        _density(axes, sample, COLOURS[place % len(COLOURS)], f"β = {beta:g}", wide)
    axes.set(
        xlabel="Mean variance of an image",
        ylabel="Density per decade" if wide else "Density",
        xscale="log" if wide else "linear",
    )
    axes.set_ylim(bottom=0)
    return figure


def _right_and_wrong(space: str, section: Section) -> Figure:
    right, wrong = (_quantiles(section, space, group) for group in ("sigma_right", "sigma_wrong"))
    betas = list(right | wrong)
    figure, panels = _panels(max(1, len(betas)), max(6.5, 1 + 3 * len(betas)))
    for axes, beta in zip(panels, betas, strict=False):
        for samples, colour, label in ((right, BLUE, "Right"), (wrong, ORANGE, "Wrong")):
            if beta in samples:
                _density(axes, samples[beta], colour, label)
        axes.set_title(f"β = {beta:g}", size=10)
        axes.set(xlabel="Mean sigma of an image", ylim=(0, None))
        axes.locator_params(axis="x", nbins=4)
    panels[0].set_ylabel("Density")
    return figure


PAPER_FIGURES: dict[int, tuple[str, Callable[[Section], Figure]]] = {
    3: ("I(V;H) against I(H;Z), Barlow Twins", partial(_information, "mi_v_h", ("mi_h_z",))),
    4: (
        "I(Z;Z') against the loss terms, Barlow Twins",
        partial(_information, "mi_z_z", ("invariance", "regularisation")),
    ),
    5: ("variance of the embeddings, VICReg H-prob", partial(_variance, "h")),
    6: ("variance of the embeddings, VICReg Z-prob", partial(_variance, "z")),
    7: ("sigma of right and wrong predictions, VICReg H-prob", partial(_right_and_wrong, "h")),
    8: ("sigma of right and wrong predictions, VICReg Z-prob", partial(_right_and_wrong, "z")),
}


def draw(number: int, section: Section) -> Drawing:
    subject, make = PAPER_FIGURES[number]
    return _drawing(f"figure-{number}", f"Figure {number}: {subject}", make(section))


def draw_curves(results: Sequence[Record]) -> Drawing:
    """One line for each model that was measured while it trained."""
    figure, panels = _panels(len(CURVES), 3.5 + 3 * len(CURVES))
    for result, colour, shape in zip(results, cycle(COLOURS), cycle([*SHAPES, "X"])):
        curves, settings = result["curves"], result["settings"]
        loss, space, beta, *_ = Variant.of(settings).words()
        head = f", {settings.get('z_head')} head" * (settings["space"] == "z")
        label = (
            f"{loss} {space}{f', β = {beta}' * bool(beta)}{head}\n{settings['epochs']} epochs, seed {settings['seed']}"
        )
        for axes, prefix in zip(panels, CURVES, strict=True):
            if lines := [np.array(values, float) for name, values in curves.items() if name.startswith(prefix)]:
                axes.plot(
                    curves["epoch"], np.mean(lines, axis=0), color=colour, marker=shape, markersize=3, label=label
                )
    for axes, (prefix, title) in zip(panels, CURVES.items(), strict=True):
        axes.set(xlabel="Epoch", ylabel=title)
        if prefix != "knn":
            axes.axhline(0.5, color="grey", linestyle=":")
            axes.set_ylim(0, 1)
    return _drawing("curves", "During training. AUROC is the mean over the foreign sets, and 0.5 is chance.", figure)


def _drawing(name: str, title: str, figure: Figure) -> Drawing:
    figure.suptitle(title, size=11)
    legend = {
        label: mark for axes in figure.axes for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False, fontsize=9)
    else:
        for axes in figure.axes:
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "Not run", color="grey", ha="center", transform=axes.transAxes)
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png")
    Image.open(full).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
    return Drawing(name, title, small.getvalue(), bool(legend))
