"""The figures of lesson 08."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rltutor.datasets.episode import Episode
from rltutor.drawing import BLUE, GREEN, GREY, ORANGE, RED
from rltutor.envs.inspection import Scene
from rltutor.envs.inspection_picture import draw_scene
from rltutor.teaching.figures.diagrams import arrow, box, canvas

_ZERO_CELSIUS = 273.15
# What a file holds, by a part of its path. The first match counts.
_CONTENTS = {
    "class_and_ctor_args": "classes and configs",
    "rl_module/": "weights",
    "MeanStdFilter/state": "filter statistics",
    "learner/state": "optimiser",
    "algorithm_state": "counters and metrics",
    "": "the rest",
}


def nights(episodes: Mapping[str, Episode]) -> Figure:
    """Temperature and heater power over one night, for each named controller."""
    figure = Figure(figsize=(8, 2.9))
    draw_nights(figure.subplots(1, 2), episodes)
    return figure


def draw_nights(panels: Sequence[Axes], episodes: Mapping[str, Episode]) -> None:
    """`nights`, on two panels."""
    left, right = panels
    for (name, episode), colour, dashes in zip(episodes.items(), (RED, BLUE), ("--", "-"), strict=False):
        inside, target, outside = (episode.observations[:, :3] - _ZERO_CELSIUS).T
        left.plot(inside, dashes, color=colour)
        right.plot(episode.actions.ravel(), dashes, color=colour, label=name)
    left.plot(target, ":", color="black", label="target")
    left.plot(outside, color=GREY, linewidth=1, label="outside")
    left.set(xlabel="step", ylabel="temperature (°C)", title="In the greenhouse")
    right.set(xlabel="step", ylabel="power (W)", ylim=(-200, 4200), title="What the heater was told")
    left.legend()
    right.legend()


def checkpoint_sizes(folder: Path) -> Figure:
    """The bytes of a checkpoint, by what they hold."""
    sizes = dict.fromkeys(_CONTENTS.values(), 0.0)
    for file in filter(Path.is_file, folder.rglob("*")):
        path = file.relative_to(folder).as_posix()
        kind = next(kind for part, kind in _CONTENTS.items() if part in path)
        sizes[kind] += file.stat().st_size / 1000
    names = sorted(sizes, key=sizes.__getitem__)
    figure = Figure(figsize=(7, 2.5))
    axes = figure.subplots()
    colours = [BLUE if name in ("weights", "filter statistics") else "#BBBBBB" for name in names]
    axes.bar_label(axes.barh(names, [sizes[name] for name in names], color=colours), fmt="%.1f", padding=3)
    axes.set(xlabel="size (kB)", ylabel="what the files hold")
    return figure


def one_step() -> Figure:
    """What lies between an env's observation and its action."""
    axes = canvas(8.6, 2.7)
    size = (2.1, 0.95)
    box(axes, (1.2, 2.1), size, "env-to-module", "filter, add the state,\nbatch, make tensors", ORANGE)
    box(axes, (4.3, 2.1), size, "RLModule", "the network:\nall that we loaded", BLUE)
    box(axes, (7.4, 2.1), size, "module-to-env", "choose an action,\nunbatch, rescale", ORANGE)
    box(axes, (4.3, 0.45), (2.1, 0.7), "env", colour=GREEN)
    arrow(axes, (2.25, 2.1), (3.25, 2.1), "near 0")
    arrow(axes, (5.35, 2.1), (6.35, 2.1), "−1 to 1")
    arrow(axes, (7.4, 1.62), (5.35, 0.45), "0 to 4,000 W", (0.6, -0.15))
    arrow(axes, (3.25, 0.45), (1.2, 1.62), "about 290 K", (-0.6, -0.15))
    return axes.figure  # type: ignore[return-value]


def costs(returns: pd.DataFrame, dot: str, reference: Mapping[str, float] | None = None) -> Figure:
    """A bar for the mean of each column of `returns`, and a dot for each row, which is a `dot`."""
    figure = Figure(figsize=(7.5, 0.45 * returns.shape[1] + 1.2))
    axes = figure.subplots()
    for row, (_, values) in enumerate(returns.items()):
        axes.barh(row, values.mean(), 0.7, color=ORANGE if row else BLUE, alpha=0.45)
        axes.plot(values, row + np.linspace(-0.22, 0.22, len(values)), "o", color="black", markersize=3)
    for name, value in (reference or {}).items():
        axes.axvline(value, color=GREY, linestyle=":", label=name)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    axes.set_yticks(range(returns.shape[1]), [f"{name}: {mean:.1f}" for name, mean in returns.mean().items()])
    axes.set(xlabel=f"return (a dot is one {dot})", ylabel="inference loop: mean return")
    axes.invert_yaxis()
    return figure


def flights(positions: Mapping[str, np.ndarray], order: np.ndarray) -> Figure:
    """Where one drone was at each step, for each named loop. `order` is True on the sites that pay."""
    figure = Figure(figsize=(8, 4.4))
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (name, sites) in zip(panels.flat, positions.items(), strict=True):
        for site in np.flatnonzero(order):
            axes.axhspan(site - 0.45, site + 0.45, color=BLUE, alpha=0.13, linewidth=0)
        steps, moved = np.arange(len(sites)), np.diff(sites, prepend=sites[0]) != 0
        axes.plot(sites, color=GREY, linewidth=0.5)
        for chosen, mark, colour, label in (
            (moved & order[sites], "o", BLUE, "a flight that pays"),
            (moved & ~order[sites], "x", RED, "a wasted flight"),
        ):
            axes.plot(steps[chosen], sites[chosen], mark, color=colour, markersize=4.5, label=label)
        axes.set(title=name, xlabel="step", ylabel="site", yticks=range(len(order)))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def draw_team(axes: Axes, scene: Scene) -> None:
    """The drones from above, with a legend."""
    draw_scene(axes, scene)
    keys = [
        Line2D([], [], color=BLUE, marker="o", markersize=10, linestyle="", label="a drone"),
        Line2D([], [], color=BLUE, marker="o", markersize=5, linestyle="", label="a site on its order"),
        Patch(color="#c4c4c4", label="shadow"),
    ]
    axes.legend(handles=keys, loc="center left", bbox_to_anchor=(1, 0.5))


def resumed(before: pd.DataFrame, after: Mapping[str, pd.DataFrame]) -> Figure:
    """A training curve, and the curves of runs that claim to go on from it."""
    figure = Figure(figsize=(7, 2.9))
    axes = figure.subplots()
    axes.plot(before["iteration"], before["return_mean"], "o-", color=GREY, label="the first run")
    for (name, table), colour, look in zip(after.items(), (BLUE, RED), ("o-", "s--"), strict=False):
        axes.plot(table["iteration"], table["return_mean"], look, color=colour, label=name)
    axes.axvline(before["iteration"].iloc[-1] + 0.5, color="black", linestyle=":", label="checkpoint")
    axes.set(xlabel="iteration, as the algorithm counts", ylabel="return while training", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return figure
