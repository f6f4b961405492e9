"""A number that stands for a small state, by which a resume tells whether data or objects have changed."""

import hashlib
import pickle

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._tree import leaves


def fingerprint(state: object) -> int:
    """Return the same number in every process. Checkpoints hold such numbers, so the recipe must not change."""
    summary = hashlib.blake2b(digest_size=7)
    for keys, leaf in leaves(state):
        summary.update(repr(keys).encode())
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            dense = leaf.detach().cpu().contiguous()
            summary.update(repr((leaf.dtype, leaf.shape)).encode())
            summary.update(bytes_of(dense))
        else:
            summary.update(_pickled(leaf))
    return int.from_bytes(summary.digest(), "little")


def _pickled(leaf: object) -> bytes:
    try:
        return pickle.dumps(leaf)
    except Exception:  # Whatever it is, no checkpoint can hold it.
        return b""
