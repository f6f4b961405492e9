"""Recognising an object of an optional package without importing that package."""

import functools


def is_from(obj: object, package: str, class_name: str) -> bool:
    """Return whether ``obj`` is an instance of the class of that name in any module of the package."""
    return (package, class_name) in _ancestors(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _ancestors(cls: type) -> frozenset[tuple[str, str]]:
    """Return the package and the name of the class and of each of its bases."""
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
