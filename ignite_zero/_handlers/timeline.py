"""The picture of one step's memory: a stacked chart for each tier in use, against its budget."""

import itertools
import math
from collections.abc import Sequence

import numpy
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
_BUDGET_COLOUR = "#d55e00"
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_HEADROOM = 1.08  # the height of a chart, as a multiple of its highest line
_MOST_BUDGET_OVER_PEAK = 4  # A higher budget would flatten the chart, so it is then only stated in the title.
_LEAST_SHARE_FOR_A_NAME = 1 / 12  # of the width, for a phase to be named
_DPI = 100
# In pixels, the width of the picture and the heights of its parts.
_WIDTH = 960
_LEGEND = 36
_TITLE = 30
_PLOT = 170
_AXIS = 48


def draw_timeline(moments: Sequence[Moment], host_limit: int = 0) -> numpy.ndarray:
    """Return an RGB picture, height by width by 3, of the moments that a memory pool recorded."""
    tiers = [tier for tier in TIERS if tier == DEVICE or _is_used(tier, moments)]
    height = _LEGEND + len(tiers) * (_TITLE + _PLOT) + _AXIS
    figure = Figure((_WIDTH / _DPI, height / _DPI), _DPI)  # Not through pyplot, whose state belongs to the user.
    top = 1 - (_LEGEND + _TITLE) / height
    figure.subplots_adjust(left=0.09, bottom=_AXIS / height, right=0.975, top=top, hspace=_TITLE / _PLOT)
    figure.subplots(len(tiers), sharex=True)
    for axes, tier in zip(figure.axes, tiers):
        _draw_tier(axes, tier, moments, _limits_of(tier, moments, host_limit))
    _name_phases(figure.axes[-1], moments)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="upper center", ncols=len(_COLOURS) + 1, frameon=False, fontsize=9)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return numpy.array(canvas.buffer_rgba())[..., :3]


def _is_used(tier: str, moments: Sequence[Moment]) -> bool:
    return any(size and held_in == tier for moment in moments for (held_in, _), size in moment.held.items())


def _limits_of(tier: str, moments: Sequence[Moment], host_limit: int) -> list[int | None]:
    """Return the tier's budget at each moment, or ``None`` where it has none."""
    if tier == DEVICE:
        return [moment.device_limit or None for moment in moments]
    limit = host_limit if tier == HOST else 0
    return [limit or None] * len(moments)


def _draw_tier(axes: Axes, tier: str, moments: Sequence[Moment], limits: Sequence[int | None]) -> None:
    edges = [*moments, moments[-1]]  # The last moment is repeated, since each is drawn up to the next.
    bytes_by_kind = numpy.array([_bytes_held(tier, kind, edges) for kind in _COLOURS])
    peak = int(bytes_by_kind.sum(0).max())
    budgets = sorted({limit for limit in limits if limit})
    highest = max(peak, 1)
    if budgets and budgets[-1] <= _MOST_BUDGET_OVER_PEAK * peak:
        highest = max(highest, budgets[-1])
    ceiling = highest * _HEADROOM
    power = min(int(math.log(ceiling, 1024)), len(_UNITS) - 1)
    unit = 1024**power
    sizes = bytes_by_kind / unit
    axes.stackplot(range(len(edges)), sizes, labels=list(_COLOURS), colors=_COLOURS.values(), step="post", lw=0)
    axes.stairs(sizes.sum(0)[:-1], baseline=None, color="grey", lw=0.5)  # An outline shows peaks under a pixel wide.
    axes.stairs(numpy.array(limits, float) / unit, baseline=None, color=_BUDGET_COLOUR, lw=2, label="budget")
    axes.set_title(_title(tier, peak, budgets), loc="left", size=10)
    axes.tick_params("x", which="minor", length=0)
    axes.set(xlim=(0, len(moments)), ylim=(0, ceiling / unit), ylabel=_UNITS[power])


def _bytes_held(tier: str, kind: str, moments: Sequence[Moment]) -> list[int]:
    return [moment.held.get((tier, kind), 0) for moment in moments]


def _title(tier: str, peak: int, budgets: list[int]) -> str:
    """Return a title such as "device: peak 3 GiB, budget 4 GiB to 5 GiB". ``budgets`` are in ascending order."""
    title = f"{tier}: peak {format_bytes(peak)}"
    if budgets:
        title += f", budget {format_bytes(budgets[0])}"
    if len(budgets) > 1:
        title += f" to {format_bytes(budgets[-1])}"
    return title


def _name_phases(axes: Axes, moments: Sequence[Moment]) -> None:
    """Mark each run of moments of one phase, and name it where there is room."""
    phases = [moment.label.split()[0].replace("reduce", "backward") for moment in moments]
    edges = [0]
    centres = []
    names = []
    for phase, run in itertools.groupby(phases):
        start = edges[-1]
        length = len(list(run))
        edges.append(start + length)
        if length > _LEAST_SHARE_FOR_A_NAME * len(phases):
            centres.append(start + length / 2)
            names.append(phase)
    axes.set_xticks(edges, [""] * len(edges))
    axes.set_xticks(centres, names, minor=True)
    axes.set_xlabel("one step, in the order of its work")
