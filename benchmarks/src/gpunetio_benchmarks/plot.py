"""Draws each benchmark's curves beside their baselines."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpunetio import Unavailable, UsageError
from gpunetio_benchmarks.harness import NOT_RUN, Row

FORMATS = (".png", ".svg", ".pdf")
LEGEND_WIDTH = 48
MAX_LEVEL_CHARACTERS = 36  # of all labels along an axis
MAX_SLANTED_LABELS = 8
MAX_LINEAR_RANGE = 20
BASELINE_STYLES = ("s", "grey"), ("^", "tab:orange"), ("v", "tab:green"), ("D", "tab:red")


def new_figure(path: Path) -> Any:
    """Called before the run, so that a plot which cannot be made wastes none."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot takes a file name that ends in {', '.join(FORMATS)}, not '{path.name}'.")
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"--plot cannot write {path}: name a file in a folder that exists.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Unavailable("--plot needs matplotlib: pip install matplotlib.") from None
    return Figure(layout="constrained")


def draw(figure: Any, path: Path, title: str, results: Sequence[tuple[str, str, Sequence[Row]]]) -> None:
    """`results` has each benchmark's name, baseline and rows."""
    panels: dict[tuple[str, str, str, str], list[Row]] = {}
    for name, baseline, rows in results:
        for row in rows:
            if row.case != NOT_RUN:
                panels.setdefault((name, baseline, row.series, row.unit), []).append(row)
    columns = min(len(panels), 3) or 1
    lines = -(-len(panels) // columns) or 1
    figure.set_size_inches(max(5 * columns, 7), 3.8 * lines)
    figure.suptitle(title, parse_math=False, wrap=True)
    for place, ((name, baseline, series, unit), rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        axes.set(title="\n".join(filter(None, (name, series))), ylabel=unit)
        _draw_curves(axes, baseline, rows)
    figure.savefig(path, dpi=110)


def _draw_curves(axes: Any, baseline: str, rows: Sequence[Row]) -> None:
    """A case that was raced against several baselines has a row for each. Our curve takes the first."""
    ours: dict[str, float] = {}
    theirs: dict[str, dict[str, float]] = {}
    for row in rows:
        ours.setdefault(row.case, row.value)
        if row.baseline is not None:
            theirs.setdefault(row.against or baseline, {})[row.case] = row.baseline
    axes.plot(list(ours), list(ours.values()), "o-", label="gpunetio")
    for (label, curve), (marker, colour) in zip(theirs.items(), itertools.cycle(BASELINE_STYLES)):
        axes.plot(
            list(curve), list(curve.values()), f"{marker}--", color=colour, label=textwrap.fill(label, LEGEND_WIDTH)
        )
    if 0 < min(ours.values()) * MAX_LINEAR_RANGE < max(ours.values()):
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=min(0, *ours.values()))
    if sum(map(len, ours)) > MAX_LEVEL_CHARACTERS:
        axes.tick_params(axis="x", labelrotation=90 if len(ours) > MAX_SLANTED_LABELS else 30)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
