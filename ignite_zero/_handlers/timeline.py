"""The picture of one step's memory: a stacked chart for each tier in use, against its budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont  # tensorboard depends on Pillow.

from ignite_zero._memory.pool import Moment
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
_INK, _GRID, _BUDGET = "#222222", "#e4e4e4", "#d55e00"
_WIDTH, _LEFT, _RIGHT = 960, 84, 936
_LEGEND, _TITLE, _PLOT, _AXIS = 36, 30, 170, 44


def draw_timeline(moments: Sequence[Moment], host_limit: Any = None) -> np.ndarray:
    """An RGB picture, height by width by 3, of the ``Moment``s that an account recorded."""
    used = {tier for moment in moments for (tier, _), size in moment.held.items() if size}
    tiers = [tier for tier in ("device", "host", "disk") if tier in used or tier == "device"]
    image = Image.new("RGB", (_WIDTH, _LEGEND + len(tiers) * (_TITLE + _PLOT) + _AXIS), "white")
    canvas = ImageDraw.Draw(image)
    canvas.font = _font()
    _draw_legend(canvas)
    for index, tier in enumerate(tiers):
        limits = [
            moment.device_limit if tier == "device" else host_limit if tier == "host" else None for moment in moments
        ]
        _draw_tier(canvas, _LEGEND + _TITLE + index * (_TITLE + _PLOT), tier, moments, limits)
    _draw_phases(canvas, image.height - _AXIS, moments)
    return np.array(image)


def _font() -> Any:
    try:
        return ImageFont.load_default(14)
    except (TypeError, ImportError):  # Before Pillow 10.1, or without FreeType, there is one size.
        return ImageFont.load_default()


def _x(index: int, count: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * index / count


def _draw_legend(canvas: ImageDraw.ImageDraw) -> None:
    x = float(_LEFT)
    for name, colour in {**_COLOURS, "budget": _BUDGET}.items():
        canvas.rectangle((x, 19, x + 14, 21) if name == "budget" else (x, 13, x + 14, 27), colour)
        canvas.text((x + 20, 11), name, _INK)
        x += canvas.textlength(name) + 44


def _draw_tier(
    canvas: ImageDraw.ImageDraw, top: int, tier: str, moments: Sequence[Moment], limits: Sequence[int | None]
) -> None:
    stacks = [[moment.held.get((tier, kind), 0) for kind in _COLOURS] for moment in moments]
    budgets = sorted({limit for limit in limits if limit})
    peak, budget = max(map(sum, stacks)), max(budgets, default=0)
    # A budget far above what is used would flatten the chart, so it is then only stated.
    ceiling = max(peak, budget if budget <= 4 * peak else 0, 1) * 1.08
    bottom, scale = top + _PLOT, _PLOT / ceiling
    span = " to ".join(map(format_bytes, budgets[:1] + budgets[1:][-1:]))
    title = f"{tier}: peak {format_bytes(peak)}" + (f", budget {span}" if span else "")
    canvas.text((_LEFT, top - 20), title, _INK)
    for size, text in _ticks(ceiling):
        canvas.line((_LEFT, bottom - size * scale, _RIGHT, bottom - size * scale), _GRID)
        canvas.text((_LEFT - 8 - canvas.textlength(text), bottom - size * scale - 9), text, _INK)
    # Where moments share a pixel, the fullest is drawn last, so that no peak is hidden.
    for index in sorted(range(len(moments)), key=lambda index: sum(stacks[index])):
        left, right, level = _x(index, len(moments)), _x(index + 1, len(moments)), float(bottom)
        for size, colour in zip(stacks[index], _COLOURS.values()):
            if size:
                canvas.rectangle((left, level - size * scale, right, level), colour)
                level -= size * scale
    line = [
        (_x(index + side, len(moments)), bottom - limit * scale)
        for index, limit in enumerate(limits)
        if limit and limit < ceiling
        for side in (0, 1)
    ]
    canvas.line(line, _BUDGET, width=2)
    canvas.line((_LEFT, top, _LEFT, bottom, _RIGHT, bottom), _INK)


def _ticks(ceiling: float) -> list[tuple[float, str]]:
    """Three to six round sizes below ``ceiling``."""
    power = min(int(math.log(ceiling, 1024)), 4)
    decade = 10 ** math.floor(math.log10(ceiling / 1024**power / 2.5))
    spacing = next(decade * factor for factor in (1, 2, 5, 10) if ceiling / 1024**power / (decade * factor) <= 6)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    count = int(ceiling / 1024**power / spacing)
    return [(step * spacing * 1024**power, f"{step * spacing:g} {unit}") for step in range(1, count + 1)]


def _draw_phases(canvas: ImageDraw.ImageDraw, top: int, moments: Sequence[Moment]) -> None:
    """Name each run of moments of one phase, where there is room."""
    phases = [moment.label.split()[0].replace("reduce", "backward") for moment in moments]
    starts = [index for index, phase in enumerate(phases) if index == 0 or phase != phases[index - 1]]
    for start, stop in zip(starts, [*starts[1:], len(phases)]):
        left, right = _x(start, len(phases)), _x(stop, len(phases))
        canvas.line((left, top, left, top + 8), _INK)
        width = canvas.textlength(phases[start])
        if width < right - left:
            canvas.text(((left + right - width) / 2, top + 4), phases[start], _INK)
    caption = "one step, in the order of its work"
    canvas.text(((_LEFT + _RIGHT - canvas.textlength(caption)) / 2, top + 23), caption, "#666666")
