"""What is particular to torchdata. A *loader* is its ``StatefulDataLoader``, or the ``Loader`` of its nodes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ignite_zero._libraries.classes import is_from


def is_loader(obj: object) -> bool:
    return is_from(obj, "torchdata", "StatefulDataLoader") or is_from(obj, "torchdata", "Loader")


def data_loader_classes() -> list[type[DataLoader]]:
    """Return torchdata's subclasses of ``DataLoader``, if it has been imported. They do not call torch's ``iter``."""
    return [cls for cls in DataLoader.__subclasses__() if cls.__module__.startswith("torchdata.")]


def is_at_end(state: object) -> bool:
    """Return whether a state is that of a ``StatefulDataLoader`` that has run out, and whose next pass is a new one."""
    return isinstance(state, Mapping) and bool(state.get("_iterator_finished"))


def forget_loaded_state(loader: Any) -> None:
    """Have the loader's next ``iter`` start from the beginning, even if a state has been loaded."""
    loader.load_state_dict({} if isinstance(loader, DataLoader) else None)


def restart_workers(loader: Any) -> None:
    """Replace the persistent workers of a ``StatefulDataLoader``. This draws a seed."""
    forget_loaded_state(loader)
    loader.state_dict()  # Asked for its state, the loader starts its workers.


@contextlib.contextmanager
def without_restart(loader: Any) -> Iterator[None]:
    """Keep a ``Loader`` whose loaded state is at the end of its data from starting over in the block's ``iter``."""
    if isinstance(loader, DataLoader):
        yield
        return
    restarts = loader.restart_on_stop_iteration
    loader.restart_on_stop_iteration = False
    try:
        yield
    finally:
        loader.restart_on_stop_iteration = restarts


def snapshot_interval(loader: DataLoader) -> int:
    """Return the batches between two moments at which the loader takes its workers' state. It is 1 for torch's."""
    return getattr(loader, "snapshot_every_n_steps", None) or 1


def last_snapshot(loader: DataLoader, batches: int) -> int:
    """Return the batch at which the loader last took its workers' state. A loaded state goes on from that batch."""
    return batches - batches % snapshot_interval(loader)
