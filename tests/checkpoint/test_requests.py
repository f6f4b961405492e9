"""What a save and a resume ask of an S3 server: how often, for how many bytes, and under which keys."""

import collections
import contextlib
import random
import uuid
import zlib

import fsspec
import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint import expected_reads
from ignite_zero._cli import main
from ignite_zero._storage import read_ahead, remote
from ignite_zero._storage.read_ahead import Range, ReadAhead
from ignite_zero._storage.url import Url, location
from tests.support import seaweed
from tests.support.checkpoints import Holder, assert_state, save, snapshot
from tests.support.logs import ignoring, no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import barrier, rank


@pytest.fixture
def s3(s3_port):
    return f"s3://runs/{uuid.uuid4().hex}/run", seaweed.options_for(s3_port)


@contextlib.contextmanager
def requests(options, refuses=lambda operation, arguments: False):
    """Yield the list of this process's requests. Those that ``refuses`` chooses get S3's answer to a missing right."""
    from botocore.exceptions import ClientError

    seen = []

    def note(params, model, **_):
        seen.append((model.name, dict(params)))
        if refuses(model.name, params):
            raise ClientError({"Error": {"Code": "AccessDenied", "Message": "Access Denied"}}, model.name)

    driver = fsspec.filesystem("s3", **options)  # fsspec gives the same instance to the saver.
    driver.connect()
    driver.s3.meta.events.register("provide-client-params.s3", note)
    try:
        yield seen
    finally:
        driver.s3.meta.events.unregister("provide-client-params.s3", note)


def counts(seen):
    return collections.Counter(operation for operation, _ in seen)


def downloaded(seen):
    ranges = [arguments["Range"] for operation, arguments in seen if operation == "GetObject"]
    edges = [text.removeprefix("bytes=").split("-") for text in ranges]
    return sum(int(last) + 1 - int(first) for first, last in edges)


def stored(url, options):
    """Return the size of each object."""
    client = fsspec.filesystem("s3", use_listings_cache=False, **options)
    return {key: facts["size"] for key, facts in client.find(url, detail=True).items()}


def deep(seed, stage=3):
    """Return a model of 80 tensors and its optimizer, 8 MB in all, after one step."""
    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(40)])
    weights = [layer.weight for layer in model]
    biases = [layer.bias for layer in model]
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases}])
    if stage:
        optimizer = zero.ZeroOptimizer(model, optimizer, stage=stage, param_persistence_threshold=0, chunk_size=50_000)
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def checkpoint_at(url, options, objects, **settings):
    return zero.Checkpoint(objects, zero.ShardedSaver(url, storage_options=options), **settings)


def resume_and_count(url, options, stage, window):
    objects = deep(0, stage)
    save(checkpoint_at(url, options, objects), 1)
    fresh = deep(1, stage)
    checkpoint = checkpoint_at(url, options, fresh)
    with pytest.MonkeyPatch.context() as patch, requests(options) as seen:
        patch.setattr(expected_reads, "_WINDOW", window)
        checkpoint.resume()
    assert_state(snapshot(**fresh), snapshot(**objects), exact=True)
    return seen


@pytest.mark.parametrize("window", [64 << 20, 2 << 20], ids=["all fits", "a part fits"])
def test_a_resume_downloads_each_object_once(s3, ranks, window):
    everyone = ranks(2).run(resume_and_count, *s3, 3, window)
    sizes = stored(*s3)
    data = [arguments["Key"] for seen in everyone for operation, arguments in seen if operation == "GetObject"]
    data = [f"runs/{key}" for key in data if key.endswith(".distcp")]
    assert sorted(data) == sorted(key for key in sizes if key.endswith(".distcp"))
    others = [counts(seen) - collections.Counter(GetObject=len(seen)) for seen in everyone]
    assert others == [{"ListObjectsV2": 2}, {}]


def test_ranks_that_hold_all_weights_download_no_other_ranks_optimizer_state(s3, ranks):
    everyone = ranks(2).run(resume_and_count, *s3, 2, 64 << 20)
    sizes = stored(*s3)
    for seen in everyone:  # A third of the bytes are weights.
        assert downloaded(seen) < 0.75 * sum(sizes.values())
        assert len(seen) < len(sizes)


def save_deep(url, options):
    objects = deep(0)
    save(checkpoint_at(url, options, objects), 1)
    return snapshot(**objects)


def resume_deep(url, options):
    objects = deep(1)
    checkpoint = checkpoint_at(url, options, objects)
    with ignoring(".*world size"), requests(options) as seen:
        checkpoint.resume()
    return snapshot(**objects), seen


def test_a_resume_at_another_world_size_makes_few_requests(s3, ranks):
    expected = ranks(2).run(save_deep, *s3)[0]
    for found, seen in ranks(3).run(resume_deep, *s3):
        assert_state(found, expected, exact=True)
        assert len(seen) <= len(stored(*s3)) + 2


def spoil(url, options, name):
    client = fsspec.filesystem("s3", use_listings_cache=False, **options)
    content = bytearray(client.cat_file(f"{url}/{name}"))
    content[len(content) // 2] ^= 1
    client.pipe_file(f"{url}/{name}", bytes(content))


@on_ranks(2)
def test_damage_that_is_found_during_the_load_is_never_trained_on(s3):
    url, options = s3
    older = deep(0)
    save(checkpoint_at(url, options, older), 1)
    save(checkpoint_at(url, options, deep(1)), 2)
    if rank() == 0:
        spoil(url, options, "checkpoint_2.pt/__1_3.distcp")
    barrier()
    fresh = deep(2)
    before = snapshot(**fresh)
    with pytest.raises(ValueError, match="__1_3.distcp is damaged"):
        zero.Checkpoint.load_objects(fresh, f"{url}/checkpoint_2.pt", storage_options=options)
    assert_state(snapshot(**fresh), before, exact=True)
    with pytest.warns(UserWarning, match="passes over checkpoint_2.pt"):
        assert checkpoint_at(url, options, fresh).resume() == f"{url}/checkpoint_1.pt"
    assert_state(snapshot(**fresh), snapshot(**older), exact=True)
    if rank() == 0:
        spoil(url, options, "checkpoint_1.pt/__0_3.distcp")
    barrier()
    with pytest.warns(UserWarning, match="passes over"), pytest.raises(ValueError, match="hold a part of it"):
        checkpoint_at(url, options, fresh).resume()


def test_credentials_for_the_runs_prefix_are_enough(s3, monkeypatch):
    url, options = s3
    prefix = f"{url.removeprefix('s3://runs/')}/"
    monkeypatch.setitem(fsspec.config.conf, "s3", options)

    def refuses(operation, arguments):
        if operation == "DeleteObjects":
            return not all(item["Key"].startswith(prefix) for item in arguments["Delete"]["Objects"])
        if operation == "HeadObject" and arguments["Key"].startswith(prefix):  # S3 hides whether a key is missing.
            return f"runs/{arguments['Key']}" not in written()
        return not arguments.get("Key", arguments.get("Prefix", "")).startswith(prefix)

    def written():
        return {f"runs/{arguments['Key']}" for operation, arguments in seen if operation == "PutObject"}

    objects = deep(0, stage=None)
    fresh = deep(1, stage=None)
    with requests(options, refuses) as seen, no_warnings():
        checkpoint = checkpoint_at(url, options, objects)
        assert checkpoint.resume() is None
        for step in (1, 2, 2):
            save(checkpoint, step)
        assert checkpoint_at(url, options, fresh).resume() == f"{url}/checkpoint_2.pt"
        assert main(["inspect", url]) == 0
    assert_state(snapshot(**fresh), snapshot(**objects), exact=True)
    assert all("/checkpoint_2.pt/" in key for key in stored(url, options))


def test_an_old_checkpoint_is_deleted_in_bulk(s3):
    checkpoint = checkpoint_at(*s3, deep(0, stage=None))
    save(checkpoint, 1)
    assert len(stored(*s3)) > 20
    with requests(s3[1]) as seen:
        save(checkpoint, 2)
    assert counts(seen)["DeleteObjects"] == 1
    assert counts(seen)["DeleteObject"] <= 4
    assert all("/checkpoint_2.pt/" in key for key in stored(*s3))


def test_a_server_without_bulk_deletion_is_asked_for_each_object(s3):
    checkpoint = checkpoint_at(*s3, deep(0, stage=None))
    with requests(s3[1], lambda operation, _: operation == "DeleteObjects"), no_warnings():
        save(checkpoint, 1)
        save(checkpoint, 2)
    assert all("/checkpoint_2.pt/" in key for key in stored(*s3))


@pytest.mark.parametrize("aligned", [True, False], ids=["as written", "as an earlier release wrote it"])
def test_awkward_tensors_come_back_from_a_store_in_memory_of_their_own(aligned, monkeypatch):
    monkeypatch.setattr(remote, "_ALIGNMENT", 16 if aligned else 1)
    base = torch.randn(20, 30)
    state = {"a": base, "tied": base, "transposed": base.t(), "bf16": base.bfloat16(), "flags": base > 0}
    state |= {"complex": torch.randn(90, dtype=torch.complex128), "in several objects": torch.randn(300, 500)}
    path = save(zero.Checkpoint({"state": Holder(state)}, f"memory://{uuid.uuid4().hex}"), 1)
    found = Holder()
    with no_warnings():
        zero.Checkpoint.load_objects({"state": found}, path)
    found.state["tied"].zero_()
    torch.testing.assert_close(found.state, state | {"tied": torch.zeros_like(base)}, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_reads_and_checksums_are_right_whatever_was_predicted(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(read_ahead, "_LARGEST_BLOCK", 64)
    monkeypatch.setattr(read_ahead, "_LARGEST_GAP", 8)
    folder = location(f"memory://{uuid.uuid4().hex}")
    files = {name: draw.randbytes(draw.randrange(2, 400)) for name in "abcd"}
    for name, content in files.items():
        Url.write_bytes(folder / name, content)

    def some_range():
        name = draw.choice("abcd")
        return Range(name, *sorted(draw.sample(range(len(files[name]) + 1), 2)))

    predicted = [some_range() for _ in range(8)]
    actual = draw.sample([*predicted, *predicted, some_range(), some_range()], 10)
    window = draw.choice([1, 150, 10_000])
    ahead = ReadAhead(folder, predicted, {name: len(files[name]) for name in "ab"}, window)
    verifies_at = draw.choice([0, 5, 9])
    for number, wanted in enumerate(actual):
        if number == verifies_at:
            assert ahead.checksums() == {name: zlib.crc32(files[name]) for name in "ab"}
        assert ahead.read(wanted) == files[wanted.file][wanted.start : wanted.stop]
        assert sum(block.size for block in ahead._held) <= max(window, 64)
    ahead.close()
    folder.call("rm", recursive=True)
