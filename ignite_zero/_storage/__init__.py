"""Bytes to a disk or an object store. ``storage_at(path)`` gives the same operations for either."""

from ignite_zero._storage.base import Storage
from ignite_zero._storage.local import LocalStorage
from ignite_zero._storage.remote import RemoteStorage
from ignite_zero._storage.url import Location, Url


def storage_at(path: Location) -> Storage:
    """Return the operations for a place on a disk or on an object store."""
    return RemoteStorage(path) if isinstance(path, Url) else LocalStorage(path)
