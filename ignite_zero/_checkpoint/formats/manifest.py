"""The manifest of a sharded checkpoint: its version, and the size and checksum of every other file."""

import json
import zlib

from ignite_zero._checkpoint.formats.common import (
    FIRST_VERSION,
    MANIFEST,
    METADATA,
    STRUCTURE,
    VERSION,
    Checksum,
    check_version,
    damaged,
)
from ignite_zero._sizes import format_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.base import Facts
from ignite_zero._storage.url import Location

MOST_BYTES = 16 << 20
MOST_FILES = 100_000
MOST_LEVELS = 8


def _crc(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def dumps(files: Facts) -> bytes:
    """Return the content of the manifest that lists ``files``."""
    if len(files) > MOST_FILES:
        raise ValueError(f"A checkpoint may have {MOST_FILES:,} files, not {len(files):,}. Save it as several.")
    content = {"version": FIRST_VERSION, "files": files}
    return json.dumps({**content, "crc32": _crc(content)}, indent=1).encode()


def load(folder: Location) -> dict[str, Checksum]:
    """Return the checksums by file name. Raise if a file is missing, or has another size than the manifest says."""
    listed = storage_at(folder).sizes()

    def size_of(name: str) -> int:
        if name in listed:
            return listed[name]
        if not (folder / name).is_file():
            consequence = ", so it was never finished" if name == MANIFEST else ""
            raise damaged(folder, f"{name} is missing{consequence}")
        return storage_at(folder / name).size()

    checksums = {}
    for name, facts in _read(folder, size_of(MANIFEST)).items():
        size = size_of(name)
        if size != facts["bytes"]:
            raise damaged(folder / name, f"it has {size:,} bytes and should have {facts['bytes']:,}")
        checksums[name] = Checksum(folder / name, 0, facts["bytes"], facts["crc32"], "its content")
    return checksums


def _read(folder: Location, size: int) -> Facts:
    """Return the files that a manifest of ``size`` bytes lists, after checking the manifest itself."""
    path = folder / MANIFEST
    if size > MOST_BYTES:
        raise damaged(path, f"it has {format_bytes(size)}, and a manifest may have {format_bytes(MOST_BYTES)}")
    text = path.read_bytes()
    # Each file takes one brace and two commas. A parsed value takes up to 30 times the room of its text.
    separators = text.count(b"{") + text.count(b"[") + text.count(b",")
    if separators > 3 * MOST_FILES + 1000:
        raise damaged(path, f"it has more values than a manifest of {MOST_FILES:,} files")
    try:
        content = json.loads(text)
        if _is_deeper(content, MOST_LEVELS):
            raise RecursionError
        crc = content.pop("crc32")
        version = content["version"]
    except RecursionError:
        raise damaged(path, f"it is nested more than {MOST_LEVELS} levels deep") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged(path, "it cannot be read") from None
    if crc != _crc(content):
        problem = "its checksum is wrong"
        if version != FIRST_VERSION:
            problem += f", and it claims format version {version!r:.20}, where this release reads up to {VERSION}"
        raise damaged(path, problem)
    check_version(version, folder)
    files = content.get("files")
    if not _is_list_of_files(files):
        raise damaged(path, "it does not list the checkpoint's files, each with its size and checksum")
    return files


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _is_list_of_files(files: object) -> bool:
    if not isinstance(files, dict) or METADATA not in files or STRUCTURE not in files:
        return False
    return all(_is_file_name(name) and _has_size_and_checksum(facts) for name, facts in files.items())


def _is_file_name(name: str) -> bool:
    """Return whether ``name`` can only stand for a file directly inside the checkpoint's folder."""
    return 0 < len(name) < 256 and name.isprintable() and "/" not in name and "\\" not in name


def _has_size_and_checksum(facts: object) -> bool:
    return isinstance(facts, dict) and type(facts.get("bytes")) is int and type(facts.get("crc32")) is int
