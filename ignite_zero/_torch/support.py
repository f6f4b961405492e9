"""What the files of this folder share: the error for an unsupported torch, and tables of hooks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

Hook = Callable[..., Any]


def unsupported(error: Exception) -> ImportError:
    """Return the error for a release of torch that lacks something that this package uses."""
    return ImportError(
        f"ignite_zero does not support torch {torch.__version__}: {error}. Install a release from 2.11 to 2.14."
    )


@contextlib.contextmanager
def looking_up() -> Iterator[None]:
    """Return a context for looking up private names, in which a missing name raises the ``unsupported`` error."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise unsupported(error) from error


def remove_hooks(table: dict[int, Hook], unwanted: Callable[[Hook], bool]) -> list[int]:
    """Remove the unwanted hooks from one of torch's tables, and return their keys."""
    keys = [key for key, hook in table.items() if unwanted(hook)]
    for key in keys:
        del table[key]
    return keys
