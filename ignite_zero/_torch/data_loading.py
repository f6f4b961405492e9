"""The insides of ``DataLoader``: its iterators, its workers and their fetchers."""

import contextlib
import weakref
from collections.abc import Callable

import torch

from ignite_zero._torch.support import Hook, looking_up

with looking_up():
    _PlainLoaderIterator = torch.utils.data.dataloader._SingleProcessDataLoaderIter
    _DatasetKind = torch.utils.data.dataloader._DatasetKind
    _create_fetcher = _DatasetKind.create_fetcher


def has_ended_its_dataset(batches: object) -> bool:
    """Return whether a plain loader without workers has taken its iterable dataset to the end, for the last batch."""
    return type(batches) is _PlainLoaderIterator and getattr(vars(batches)["_dataset_fetcher"], "ended", False)


def kept_iterator(loader: object) -> object:
    """Return the iterator that a loader with persistent workers, or torchdata's, keeps. Otherwise ``None``."""
    return loader._iterator if isinstance(loader, torch.utils.data.DataLoader) else None


def reuses_workers(loader: object) -> bool:
    """Return whether ``iter(loader)`` would begin another pass in workers that are running already."""
    # Asked for its state, torchdata's loader begins a pass, which the next iter() returns.
    has_begun = getattr(loader, "_initial_iter_for_state_dict", False)
    return getattr(loader, "persistent_workers", False) and kept_iterator(loader) is not None and not has_begun


def forget_workers(loader: object) -> None:
    """Have a loader with persistent workers start new ones."""
    if isinstance(loader, torch.utils.data.DataLoader):
        loader._iterator = None


def around_worker_passes(
    around_start: Callable[[object, object], contextlib.AbstractContextManager[None]], after_fetch: Callable[[], None]
) -> None:
    """In a loader's worker, enter ``around_start(dataset, collate_fn)`` as a pass begins, and report each fetch."""
    own_dataset = torch.utils.data.get_worker_info().dataset  # type: ignore[union-attr]

    def create_fetcher(kind: int, dataset: object, batches: bool, collate: Hook, drop_last: bool) -> object:
        if dataset is not own_dataset:  # The dataset has a loader inside it.
            return _create_fetcher(kind, dataset, batches, collate, drop_last)
        with around_start(dataset, collate):
            fetcher = _create_fetcher(kind, dataset, batches, collate, drop_last)
        fetch = weakref.WeakMethod(fetcher.fetch)  # A cycle would keep the last pass's files open.

        def fetch_and_report(indices: object) -> object:
            try:
                return fetch()(indices)  # type: ignore[misc]
            finally:
                after_fetch()

        fetcher.fetch = fetch_and_report
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
