"""Keeping apart the checkpoints of process groups that save under the same names in one folder.

A checkpoint holds the state of one group's ranks, and records them. The first group to come keeps the handler's names.
Each other group puts a *tag*, such as ``ranks2-3_``, in front. The folder tells a restarted job which group has which.
"""

import contextlib
import logging

import torch.distributed as dist

from ignite_zero import _torch
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._checkpoint.formats.reader import read_extras
from ignite_zero._comm.group import RankGroup
from ignite_zero._handlers.checkpoint.retention import Retention
from ignite_zero._storage import downloads
from ignite_zero._storage.url import Location

_ANY_TAG = r"ranks\d+-\d+_"


def is_partial(group: RankGroup) -> bool:
    """Return whether there are ranks outside the group."""
    return dist.is_available() and dist.is_initialized() and group.size < dist.get_world_size()


def extras_of(group: RankGroup) -> Extras:
    """Return what a checkpoint records of its group. That is nothing if the group is the whole world."""
    if not is_partial(group):
        return Extras()
    return Extras(group=sorted(group.ranks), world_size=dist.get_world_size())


def choose_tag(untagged: Retention, folder: Location, group: RankGroup) -> str:
    """Return the tag of a partial group, which is empty for the first group. Call it on the group's saving rank."""
    folder = downloads.cached(folder)
    tag = f"ranks{min(group.ranks)}-{max(group.ranks)}_"
    tags_in_use = untagged.tags_in(folder, _ANY_TAG)
    if tag in tags_in_use:
        return tag
    names = untagged.newest_first(folder)
    newest = _newest_extras(folder, names)
    if newest.get("world_size") == dist.get_world_size():  # The folder says which group has the untagged names.
        if newest["group"] == sorted(group.ranks):
            return ""
        message = (
            "%s belongs to the process group of the ranks %s. The names of this group's checkpoints start with %r."
        )
        logging.getLogger("ignite_zero").warning(message, folder / names[0], newest["group"], tag)
        return tag
    is_first = _claim(f"{folder.resolve()}/{untagged.matcher().pattern}", group)
    if names and (tags_in_use or not is_first):
        raise ValueError(
            f"Several process groups use {folder}, and {names[0]} there was saved with other groups than this job has. "
            "Give each process_group its own folder or filename_prefix, and load its checkpoint with load_objects."
        )
    return "" if is_first else tag


def _newest_extras(folder: Location, names: list[str]) -> Extras:
    """Return the extras of the first of the checkpoints that can be read."""
    for name in names:
        with contextlib.suppress(ValueError, FileNotFoundError):
            return read_extras(folder / name)
    return Extras()


def _claim(names: str, group: RankGroup) -> bool:
    """Return whether this is the job's first group to ask for these names. All groups share torch's store."""
    key = f"ignite_zero/checkpoints/{dist.get_world_size()}/{names}"
    claimant = str(sorted(group.ranks))
    return _torch.default_store().compare_set(key, "", claimant) == claimant.encode()
