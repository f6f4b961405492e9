"""What is on the disk: torch's tools read it, it reads theirs, and damage and code are refused."""

import errno
import io
import itertools
import json
import math
import os
import pickle
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ignite_zero as zero
from ignite_zero import _tree
from ignite_zero._checkpoint.formats import boxes
from ignite_zero._checkpoint.formats.common import KEY
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from ignite_zero._sharding.lazy import FileTensor, LocalShard
from ignite_zero._storage import local
from tests.checkpoint.stored import by_rank, make
from tests.support.awkward import build, plain_state, state_in, train, trained
from tests.support.checkpoints import Holder, assert_state, flip, save, saver, snapshot
from tests.support.logs import no_warnings
from tests.support.marks import both_savers

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def saved(kind, folder):
    """Return the path of a checkpoint of the plain model and its optimizer after two steps."""
    return save(zero.Checkpoint(trained(2, stage=None), saver(kind, folder)), 2)


@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 3, 2), (1, 5, 1)])
@pytest.mark.parametrize("most", [None, 20])
def test_any_ranges_in_any_memory_order_come_back(shape, most):
    whole = torch.randn(shape)
    count = math.prod(shape)
    for order, split in itertools.product(itertools.permutations(range(len(shape))), range(count + 1)):
        flat = whole.permute(order).flatten()
        pieces = []
        for start, stop in ((0, split), (split, count)):
            pieces += boxes.cut(LocalShard(whole.shape, whole.dtype, order, start, stop, flat[start:stop].clone), most)
        assert all(values.nbytes <= (most or whole.nbytes) for _, values in pieces)
        assert all(values.untyped_storage().nbytes() == values.nbytes for _, values in pieces)
        stored = boxes.join(shape, whole.dtype, [(box, values.clone) for box, values in pieces])
        for start, stop in itertools.combinations(range(count + 1), 2):
            assert torch.equal(stored.read(start, stop), whole.flatten()[start:stop])


@both_savers
def test_awkward_state_comes_back_as_it_was(kind, tmp_path):
    base = torch.randn(20, 30)
    tensors = {"view": base[3:15, 5:20], "transposed": base.t(), "bf16": base.bfloat16(), "flags": base > 0}
    tensors |= {"complex": torch.randn(90, dtype=torch.complex64), "expanded": base[0].expand(5, 30)}
    tensors |= {"nested": [base + 1, {7: (base + 2,)}], "empty": torch.zeros(0, 4), "scalar": torch.tensor(3)}
    plain = {"none": None, "hollow": {}, 3: "three", "pair": (1, 2.5), "naïve.key": [], "rate": numpy.float64(0.25)}
    objects = {"tensors": Holder(tensors), "plain": Holder(plain)}
    with no_warnings():
        path = save(zero.Checkpoint(objects, saver(kind, tmp_path / "ünï code")), 1)
    found = {"tensors": Holder(), "plain": Holder()}
    zero.Checkpoint.load_objects(found, path)
    assert not any(isinstance(leaf, FileTensor) for _, leaf in _tree.leaves(found["tensors"].state))
    torch.testing.assert_close(found["tensors"].state, tensors, rtol=0, atol=0)
    assert found["plain"].state == plain


@both_savers
def test_sparse_tensors_load(kind, tmp_path):
    state = {"sparse": torch.eye(9).to_sparse(), "dense": torch.randn(99)}
    found = Holder()
    zero.Checkpoint.load_objects({"a": found}, save(zero.Checkpoint({"a": Holder(state)}, saver(kind, tmp_path)), 1))
    torch.testing.assert_close(found.state, state)


def test_a_file_is_plain_torch_with_one_reserved_key(tmp_path):
    content = torch.load(saved("disk", tmp_path), weights_only=True)
    assert set(content) == {"model", "optimizer", KEY}
    assert content[KEY]["version"] == 1
    assert_state(content, plain_state(2), exact=True)
    assert_state(state_in(content), plain_state(2), exact=True)


@both_savers
def test_a_lone_model_loads_strictly_in_plain_torch(kind, tmp_path):
    model = build()[0]
    other = build(seed=1)[0]
    path = save(zero.Checkpoint({"net": model}, saver(kind, tmp_path)), 5)
    assert path == tmp_path / "net_5.pt"
    zero.Checkpoint.load_objects({"any name": build()[0]}, path)
    assert open_checkpoint(path).extras["version"] == 1
    if kind == "sharded":
        dcp_to_torch_save(path, tmp_path / "converted.pt")
        path = tmp_path / "converted.pt"
    other.load_state_dict(torch.load(path, weights_only=True), strict=True)
    assert_state(snapshot(model=other), snapshot(model=model), exact=True)


def save_on_ranks(folder):
    model, optimizer = build(stage=3)
    train(model, optimizer, range(2))
    return save(zero.Checkpoint({"model": model, "optimizer": optimizer}, zero.ShardedSaver(folder)), 2)


def test_torchs_own_loader_reads_a_sharded_checkpoint(ranks, tmp_path):
    path = ranks(3).run(save_on_ranks, tmp_path)[0]
    assert all((path / f"__{rank}_0.distcp").stat().st_size for rank in range(3))
    state = plain_state(1)
    dcp.load(state, checkpoint_id=path)
    assert_state(state, plain_state(2))


@pytest.mark.parametrize("parameters", ["by index", "by name"])
def test_a_folder_from_torchs_own_saver_loads(parameters, tmp_path):
    objects = trained(2, stage=None)
    if parameters == "by index":
        state = snapshot(**objects)
    else:
        state = dict(zip(objects, get_state_dict(objects["model"], objects["optimizer"])))
    dcp.save(state, checkpoint_id=tmp_path)
    assert_state(state_in(tmp_path), plain_state(2), exact=True)


def save_flattened(folder):
    model, optimizer = build()
    train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 0.02
    states = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save(dict(zip(("model", "optimizer"), states)), checkpoint_id=folder)
    return snapshot(model=model, optimizer=optimizer)


def load_flattened(folder, stage):
    model, optimizer = build(stage, seed=1)
    zero.Checkpoint.load_objects({"optimizer": optimizer, "model": model}, folder)
    return snapshot(model=model, optimizer=optimizer)


@pytest.mark.parametrize("stage", [None, 3])
def test_torchs_flattened_optimizer_state_loads(stage, ranks, tmp_path):
    expected = save_flattened(tmp_path)
    for found in ranks(2).run(load_flattened, tmp_path, stage):
        assert_state(found, expected, exact=True)


def test_flattened_state_of_other_parameters_is_refused_before_anything_is_loaded(tmp_path):
    save_flattened(tmp_path)
    model = build(seed=1)[0]
    optimizer = torch.optim.AdamW(model.mix.parameters())
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict=True, and .* belongs to no parameter"):
        zero.Checkpoint.load_objects({"model": model, "optimizer": optimizer}, tmp_path)
    assert_state(snapshot(model=model), snapshot(model=build(seed=1)[0]), exact=True)


class FlakyFile(io.FileIO):
    """Once ``left`` reads of any such file have succeeded, one fails, as on a network file system."""

    left = math.inf

    def readinto(self, buffer):
        FlakyFile.left -= 1
        if FlakyFile.left == -1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return super().readinto(buffer)


@both_savers
def test_a_failed_read_from_a_disk_is_not_taken_for_damage(kind, tmp_path, monkeypatch):
    model = nn.Linear(9, 9, bias=False)
    checkpoint = zero.Checkpoint({"model": model}, saver(kind, tmp_path), n_saved=2)
    save(checkpoint, 1)
    model.reset_parameters()
    newest = save(checkpoint, 2)
    expected = snapshot(model=model)
    monkeypatch.setattr(local, "open", FlakyFile, raising=False)
    for number in itertools.count(step=3):
        model.reset_parameters()
        FlakyFile.left = number
        try:
            with no_warnings():
                assert checkpoint.resume() == newest
        except (OSError, RuntimeError) as error:  # torch's load_state_dict makes a RuntimeError of any other
            assert os.strerror(errno.EIO) in str(error)
            assert "damaged" not in str(error)
        else:
            assert_state(snapshot(model=model), expected, exact=True)
        if FlakyFile.left >= 0:
            break
    assert number > 20


@pytest.mark.parametrize("way", ["plain", "legacy", "no checksums", "recompressed", "module.", "_orig_mod."])
def test_files_as_people_save_them_load(way, tmp_path):
    state = plain_state(2)
    path = tmp_path / "plain.pth"
    if way.endswith("."):
        state["model"] = {way + name: value for name, value in state["model"].items()}
    torch.serialization.set_crc32_options(way != "no checksums")
    try:
        torch.save(state, path, _use_new_zipfile_serialization=way != "legacy")
    finally:
        torch.serialization.set_crc32_options(True)
    if way == "recompressed":
        original = path
        path = tmp_path / "z.pt"
        with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    assert_state(state_in(path), plain_state(2), exact=True)


def test_numpys_numbers_load(tmp_path):
    state = {"best": numpy.float32(0.5), "grid": numpy.arange(6, dtype=">i4").reshape(2, 3).T, "none": numpy.zeros(0)}
    torch.save({"a": state}, tmp_path / "numbers.pt")
    found = Holder()
    zero.Checkpoint.load_objects({"a": found}, tmp_path / "numbers.pt")
    numpy.testing.assert_equal(found.state, state)


def test_numpys_arrays_of_objects_are_refused(tmp_path):
    torch.save({"a": numpy.array([None])}, tmp_path / "objects.pt")
    with pytest.raises(ValueError, match="running code.*numpy.dtype"):
        zero.Checkpoint.load_objects({"a": Holder()}, tmp_path / "objects.pt")


@both_savers
def test_no_flipped_bit_changes_what_is_loaded(kind, tmp_path):
    model = nn.Linear(20, 20)
    other = nn.Linear(20, 20)
    path = save(zero.Checkpoint({"model": model}, saver(kind, tmp_path)), 1)
    accepted = 0
    tried = 0
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    for file in files:
        for position in range(0, file.stat().st_size, 37):
            flip(file, position)
            nn.init.zeros_(other.weight)
            try:
                zero.Checkpoint.load_objects({"model": other}, path)
            except ValueError as error:
                assert "damaged" in str(error)
                assert path.name in str(error)
                assert not other.weight.any()
            else:  # A zip file has padding and dates that no checksum covers, and that nothing reads.
                accepted += 1
                assert_state(snapshot(model=other), snapshot(model=model), exact=True)
            flip(file, position)
            tried += 1
    assert tried > 100
    assert accepted <= (0 if kind == "sharded" else tried // 10)


@both_savers
def test_checksums_are_written_even_if_torch_is_told_not_to(kind, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(kind, tmp_path)
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert open_checkpoint(path).checksums


@both_savers
def test_a_newer_format_is_refused_by_name_and_not_passed_over(kind, tmp_path):
    path = saved(kind, tmp_path)
    if kind == "disk":
        content = torch.load(path)
        torch.save({**content, KEY: {"version": 3}}, path)
    else:
        content = {"version": 3, "anything": "else"}
        crc = zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
        (path / "manifest.json").write_text(json.dumps({**content, "crc32": crc}))
    model, optimizer = build()
    with pytest.raises(ValueError, match=r"checkpoint_2.pt has format version 3.*up to version 2"):
        zero.Checkpoint({"model": model, "optimizer": optimizer}, saver(kind, tmp_path)).resume()


@pytest.mark.parametrize("place", ["file", "legacy file", "item of a folder", "metadata of a folder"])
def test_loading_runs_no_code(place, tmp_path):
    trap = Trap(tmp_path / "sprung")
    path = tmp_path / "trap.pt"
    if place == "item of a folder":
        dcp.save({"model": {"value": trap}}, checkpoint_id=path)
    elif place == "metadata of a folder":
        path.mkdir()
        (path / ".metadata").write_bytes(pickle.dumps(trap))
    else:
        torch.save({"model": trap}, path, _use_new_zipfile_serialization=place == "file")
    with pytest.raises(ValueError, match=r"code.*mkdir|mkdir.*code"):
        zero.Checkpoint.load_objects({"model": Holder()}, path)
    assert not (tmp_path / "sprung").exists()


def test_metadata_may_not_point_outside_its_folder(tmp_path):
    dcp.save({"a": torch.ones(3)}, checkpoint_id=tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ValueError, match="outside its own folder"):
        open_checkpoint(tmp_path)


@both_savers
def test_state_that_will_not_load_is_announced_at_the_save(kind, tmp_path):
    objects = {"a": Holder({"value": Holder(3)})}
    found = Holder()
    with pytest.warns(UserWarning, match=r"will not load.*Holder.*add_safe_globals"):
        path = save(zero.Checkpoint(objects, saver(kind, tmp_path)), 1)
    with pytest.raises(ValueError, match="add_safe_globals"):
        zero.Checkpoint(objects, saver(kind, tmp_path)).resume()
    with torch.serialization.safe_globals([Holder]):
        zero.Checkpoint.load_objects({"a": found}, path)
    assert found.state["value"].state == 3


@pytest.mark.parametrize("text", ["", "version https://git-lfs.github.com/spec/v1\n"], ids=["empty", "text"])
def test_a_file_that_torch_did_not_write_is_refused(text, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match="torch.save did not write it"):
        state_in(tmp_path / "file")


def test_a_missing_checkpoint_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        state_in(tmp_path / "missing.pt")


def test_a_folder_of_checkpoints_is_refused_with_their_names(tmp_path):
    saved("disk", tmp_path)
    with pytest.raises(ValueError, match=r"folder of checkpoints.*checkpoint_2.pt"):
        state_in(tmp_path)


def test_a_missing_key_is_refused_before_anything_is_loaded(tmp_path):
    path = saved("disk", tmp_path)
    model = build(seed=1)[0]
    with pytest.raises(ValueError, match=r"nothing under 'ema': it has 'model', 'optimizer'"):
        zero.Checkpoint.load_objects({"model": model, "ema": build()[0]}, path)
    assert_state(snapshot(model=model), snapshot(model=build(seed=1)[0]), exact=True)


STORED = Path(__file__).parent / "stored"


@both_savers
def test_the_stored_checkpoints_of_version_1_still_resume(kind, ranks, tmp_path):
    shutil.copytree(STORED / "version-1" / kind, tmp_path / kind)
    for iterations, weights in ranks(2).run(make.run, kind, tmp_path / kind, stop=None):
        assert iterations == [4, 5, 6, 7, 8]
        torch.testing.assert_close(weights, make.expected())


@both_savers
@pytest.mark.parametrize("version", ["version-1-by-rank", "version-2"])
def test_stored_state_that_differs_by_rank_still_comes_back(kind, version, ranks, tmp_path):
    shutil.copytree(STORED / version / kind, tmp_path / kind)
    ranks(2).run(by_rank.assert_resumes, kind, tmp_path / kind)
