"""The manifest of a sharded checkpoint: its version, and the size and checksum of every other file."""

import json
import zlib
from pathlib import Path

from ignite_zero._checkpoint import storage
from ignite_zero._checkpoint.formats.common import MANIFEST, VERSION, Checksum, check_version, damaged


def _crc(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def dumps(files: dict[str, dict[str, int]]) -> bytes:
    content = {"version": VERSION, "files": files}
    return json.dumps({**content, "crc32": _crc(content)}, indent=1).encode()


def load(folder: Path) -> dict[str, Checksum]:
    """The checksums by file name, once every file has been found to have its size."""
    try:
        content = json.loads(storage.read_bytes(folder / MANIFEST))
        crc, version = content.pop("crc32"), content["version"]
    except FileNotFoundError:
        raise damaged(folder, f"{MANIFEST} is missing, so it was never finished") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged(folder / MANIFEST, "it cannot be read") from None
    if crc != _crc(content):
        claim = f", and it claims format version {version!r}, where this release reads up to {VERSION}"
        raise damaged(folder / MANIFEST, f"its checksum is wrong{claim if version != VERSION else ''}")
    check_version(version, folder)
    checksums = {}
    for name, facts in content["files"].items():
        file = folder / Path(name).name
        if not storage.is_file(file):
            raise damaged(folder, f"{name} is missing")
        if (size := storage.stat(file).st_size) != facts["bytes"]:
            raise damaged(file, f"it has {size:,} bytes and should have {facts['bytes']:,}")
        checksums[name] = Checksum(file, 0, facts["bytes"], facts["crc32"], "its content")
    return checksums
