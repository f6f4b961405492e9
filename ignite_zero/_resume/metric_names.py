"""Telling which of an engine's metrics is which saved one, also if the script has added, removed or moved some."""

from collections.abc import Sequence
from typing import NamedTuple

from ignite.engine import Engine
from ignite.metrics import Metric

from ignite_zero import _ignite
from ignite_zero._tree import dotted, leaves


class MetricLabel(NamedTuple):
    """What a metric is known by.

    Attributes:
        names: those under which it is attached, and its paths inside other metrics, such as ``"f1.args.0"``.
    """

    class_name: str
    names: list[str]


def labels_of(engine: Engine, metrics: list[Metric]) -> list[MetricLabel]:
    """Return the label of each of these metrics of the engine."""
    names: dict[int, list[str]] = {}
    for entries in _ignite.handlers.get(engine).values():
        for handler, args, _ in entries:
            owner = _ignite.owner_of(handler)
            if isinstance(owner, Metric) and args and isinstance(args[-1], str):  # attach adds completed with the name
                _add_name(owner, args[-1], names, outer=())
    return [MetricLabel(type(metric).__name__, names.get(id(metric), [])) for metric in metrics]


def _add_name(metric: Metric, name: str, names: dict[int, list[str]], outer: tuple[int, ...]) -> None:
    """Note a name for the metric, and one for each metric inside it. ``outer`` has the ids of those around it."""
    if id(metric) in outer:
        return
    names.setdefault(id(metric), []).append(name)
    for keys, leaf in leaves(vars(metric)):
        if isinstance(leaf, Metric):
            _add_name(leaf, dotted((name, *keys)), names, outer=(*outer, id(metric)))


def paired(live: Sequence[MetricLabel], saved: Sequence[MetricLabel]) -> dict[int, int]:
    """Return the index in ``saved`` for each index in ``live`` that has one.

    Two metrics are the same if they have one class and share a name. Those without a saved name, as in checkpoints
    that hold none, go by their order in their class, provided that the class has as many of them as before.
    """
    pairs: dict[int, int] = {}
    for class_name in {label.class_name for label in live}:
        live_indices = [index for index, label in enumerate(live) if label.class_name == class_name]
        saved_indices = [index for index, label in enumerate(saved) if label.class_name == class_name]
        for live_index in live_indices:
            names = set(live[live_index].names)
            namesakes = [index for index in saved_indices if names.intersection(saved[index].names)]
            unused = [index for index in namesakes if index not in pairs.values()]
            if namesakes:  # Two metrics that the saved script had as one, inside two others, both go on from it.
                pairs[live_index] = (unused or namesakes)[0]
        unpaired = [index for index in live_indices if index not in pairs]
        nameless = [index for index in saved_indices if not saved[index].names]
        if len(unpaired) == len(nameless):
            pairs.update(zip(unpaired, nameless))
    return pairs
