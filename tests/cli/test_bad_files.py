"""A file that asks for far more than its size gets a one-line error, and the command's own process stays small."""

import json
import os
import pickle
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats.common import KEY
from ignite_zero._cli import main
from tests.support.checkpoints import save
from tests.support.memory import peak_growth

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="the limits hold on Linux"),
]
WEIGHTS = {"weight": torch.ones(3)}


def saved(state):
    return lambda path: torch.save(state, path)


def with_pickle(content, compression=zipfile.ZIP_STORED):
    """torch's archive around a pickle of our own."""

    def make(path):
        plain = path.with_name("plain")
        torch.save(WEIGHTS, plain)
        with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", compression, compresslevel=1) as new:
            for name in old.namelist():
                new.writestr(name, content() if name.endswith("data.pkl") else old.read(name))

    return make


def sharded(spoil, name="manifest.json"):
    def make(path):
        save(zero.Checkpoint({"model": nn.Linear(9, 9)}, zero.ShardedSaver(path.parent), filename_pattern=path.name), 1)
        spoil(path / name)

    return make


def signed(change):
    """An edit of the manifest's list of files, with the checksum to match."""

    def spoil(path):
        content = {"version": 1, "files": change(json.loads(path.read_text())["files"])}
        crc = zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
        path.write_text(json.dumps({**content, "crc32": crc}))

    return spoil


def foreign(change):
    def make(path):
        dcp.save({"model": WEIGHTS}, checkpoint_id=path)
        metadata = dcp.FileSystemReader(path).read_metadata()
        content = change(metadata.state_dict_metadata["model.weight"])
        (path / ".metadata").write_bytes(content or pickle.dumps(metadata))

    return make


def claim_a_terabyte(tensor):
    tensor.size = tensor.chunks[0].sizes = torch.Size([2**38])


def doubled(times):
    """Return a small list that has ``2**times`` leaves if its shared parts are visited each time."""
    if not times:
        return [0.5]
    inner = doubled(times - 1)
    return [inner, inner]


def containing_itself():
    history = []
    history.append(history)
    return history


def pipe_in_place_of(path):
    path.unlink()
    os.mkfifo(path)


SHARED_KEY = b"\x80\x02}K\x01\x85q\x00" + b"h\x00\x86q\x00" * 60 + b"K\x01s."  # hashing it takes 2**60 steps
CASES = {
    "shared list": (saved({"model": WEIGHTS, "history": doubled(40)}), "shared so often"),
    "cycle": (saved({"model": WEIGHTS, "history": containing_itself()}), "contains itself"),
    "deep list": (with_pickle(lambda: b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b"."), "more than 100 levels"),
    "shared key": (with_pickle(lambda: SHARED_KEY), "--no-limits"),
    "huge bytearray": (with_pickle(lambda: b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R."), "--no-limits"),
    "long names": (saved({"model": WEIGHTS, "a": {"k" * 10**6: [torch.ones(1)] * 10**4}}), "--no-limits"),
    "compressed": (with_pickle(lambda: bytes(100 << 20), zipfile.ZIP_DEFLATED), "unpack to 100.00 MiB"),
    "no pickle": (with_pickle(lambda: b"\x80\x02a"), "damaged"),
    "wrong extras": (saved({"model": WEIGHTS, KEY: {"version": 1, "ranks": 5}}), "not laid out as a checkpoint"),
    "pipe": (os.mkfifo, "no ordinary file"),
    "deep manifest": (sharded(lambda path: path.write_text("[" * 10**5 + "]" * 10**5)), "more than 8 levels"),
    "huge manifest": (sharded(lambda path: os.truncate(path, 4 << 30)), "may have 16.00 MiB"),
    "crowded manifest": (sharded(lambda path: path.write_text(f"[{'[],' * 4 * 10**6}0]")), "more values"),
    "manifest is a pipe": (sharded(pipe_in_place_of), "manifest.json is missing"),
    "manifest without files": (sharded(signed(lambda files: [1])), "does not list"),
    "manifest points outside": (sharded(signed(lambda files: files | {"../a": files[".metadata"]})), "does not list"),
    "unlisted part": (sharded(signed(lambda files: {k: v for k, v in files.items() if "_0" not in k})), "not cover"),
    "huge memo": (foreign(lambda _: b"\x80\x02]r" + struct.pack("<I", 2**29) + b"."), "--no-limits"),
    "huge shape": (foreign(claim_a_terabyte), "larger than its place"),
}
WITHOUT_VALUES = {
    "meta": (saved({"bias": torch.ones(3), "weight": torch.empty(3, 3, device="meta")}), "no values for 'weight'"),
    "expanded": (saved({"weight": torch.ones(1).expand(2**40)}), "repeat values"),
    "tied": (saved(dict.fromkeys(map(str, range(2000)), torch.ones(2**17))), "repeat values"),
}


def refusal(capfd, *arguments):
    status = []
    assert peak_growth(lambda: status.append(main(list(map(str, arguments))))) < 100 << 20
    output = capfd.readouterr()
    assert status == [1]
    assert output.err.count("\n") == 1
    assert len(output.err) < 2000
    assert not output.out
    return output.err


@pytest.mark.parametrize("case", CASES)
def test_inspect_refuses_in_one_line(case, capfd, tmp_path):
    make, problem = CASES[case]
    path = tmp_path / "bad.pt"
    make(path)
    message = refusal(capfd, "inspect", path)
    assert problem in message
    assert str(path) in message


@pytest.mark.parametrize("case", [*WITHOUT_VALUES, "huge bytearray"])
@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_export_refuses_in_one_line_and_writes_nothing(case, output, capfd, tmp_path):
    make, problem = (WITHOUT_VALUES | CASES)[case]
    path = tmp_path / "bad.pt"
    make(path)
    before = os.listdir(tmp_path)
    assert problem in refusal(capfd, "export", path, tmp_path / output)
    assert os.listdir(tmp_path) == before


def test_a_trusted_file_opens_without_the_limits(capfd, tmp_path):
    path = tmp_path / "a"
    with_pickle(lambda: b"\x80\x02}K\x01cbuiltins\nbytearray\nJ\x00\x00\x00\x0a\x85RsK\x01K\x02s.")(path)
    assert "--no-limits" in refusal(capfd, "inspect", path)
    assert main(["inspect", str(path), "--no-limits"]) == 0


def test_loading_in_a_script_refuses_an_endless_structure_too(tmp_path):
    CASES["shared list"][0](tmp_path / "bad.pt")
    with pytest.raises(ValueError, match="shared so often"):
        zero.Checkpoint.load_objects({"model": nn.Linear(1, 3)}, tmp_path / "bad.pt")
