"""The picture of one step's memory: a stacked chart for each tier in use, against its budget."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ignite_zero._memory.pool import Moment
from ignite_zero._memory.tiers import DEVICE, HOST, TIERS
from ignite_zero._sizes import format_bytes

# From the bottom of the stack upwards: the steady kinds first. The colours stay apart for colour-blind readers.
_COLOURS = {
    "optimizer": "#0072b2",
    "weights": "#56b4e9",
    "gradients": "#009e73",
    "gathered": "#e69f00",
    "activations": "#cc79a7",
    "buffers": "#cccccc",
}
_BUDGET = "#d55e00"
_DPI = 100
# In pixels, the width of the picture and the heights of its parts.
_WIDTH = 960
_LEGEND = 36
_TITLE = 30
_PLOT = 170
_AXIS = 48


def draw_timeline(moments: Sequence[Moment], host_limit: int = 0) -> np.ndarray:
    """Return an RGB picture, height by width by 3, of the moments that a memory pool recorded."""
    used = {tier for moment in moments for (tier, _), size in moment.held.items() if size}
    tiers = [tier for tier in TIERS if tier in used or tier == DEVICE]
    height = _LEGEND + len(tiers) * (_TITLE + _PLOT) + _AXIS
    figure = Figure((_WIDTH / _DPI, height / _DPI), _DPI)  # Not through pyplot, whose state belongs to the user.
    figure.subplots_adjust(0.09, _AXIS / height, 0.975, 1 - (_LEGEND + _TITLE) / height, hspace=_TITLE / _PLOT)
    for axes, tier in zip(figure.subplots(len(tiers), sharex=True, squeeze=False).flat, tiers):
        limits = [{DEVICE: moment.device_limit, HOST: host_limit}.get(tier) or None for moment in moments]
        _draw_tier(axes, tier, moments, limits)
    _name_phases(figure.axes[-1], moments)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper center", ncols=7, frameon=False, fontsize=9)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _draw_tier(axes: Axes, tier: str, moments: Sequence[Moment], limits: Sequence[int | None]) -> None:
    # The last moment is repeated, since each is drawn up to the next.
    held = np.array([[moment.held.get((tier, kind), 0) for moment in [*moments, moments[-1]]] for kind in _COLOURS])
    budgets = sorted(set(filter(None, limits)))
    peak = int(held.sum(0).max())
    budget = max(budgets, default=0)
    # A budget far above what is used would flatten the chart, so it is then only stated.
    ceiling = max(peak, budget if budget <= 4 * peak else 0, 1) * 1.08
    power = min(int(math.log(ceiling, 1024)), 4)
    sizes = held / 1024**power
    axes.stackplot(range(len(moments) + 1), sizes, labels=list(_COLOURS), colors=_COLOURS.values(), step="post", lw=0)
    axes.stairs(sizes.sum(0)[:-1], baseline=None, color="grey", lw=0.5)  # It shows peaks that are under a pixel wide.
    axes.stairs(np.array(limits, float) / 1024**power, baseline=None, color=_BUDGET, lw=2, label="budget")
    span = " to ".join(map(format_bytes, budgets[:1] + budgets[1:][-1:]))
    axes.set_title(f"{tier}: peak {format_bytes(peak)}" + (f", budget {span}" if span else ""), loc="left", size=10)
    axes.tick_params("x", which="minor", length=0)
    axes.set(xlim=(0, len(moments)), ylim=(0, ceiling / 1024**power), ylabel=("B", "KiB", "MiB", "GiB", "TiB")[power])


def _name_phases(axes: Axes, moments: Sequence[Moment]) -> None:
    """Mark each run of moments of one phase, and name it where there is room."""
    phases = [moment.label.split()[0].replace("reduce", "backward") for moment in moments]
    edges = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(phases))]
    wide = [(start, stop) for start, stop in itertools.pairwise(edges) if stop - start > len(phases) / 12]
    axes.set_xticks(edges, [""] * len(edges))
    axes.set_xticks([(start + stop) / 2 for start, stop in wide], [phases[start] for start, _ in wide], minor=True)
    axes.set_xlabel("one step, in the order of its work")
