"""Checkpoints on object stores: on a real S3 server, and on a store in memory that fails at each request in turn."""

import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from ignite.handlers import DiskSaver
from torch import nn

import ignite_zero as zero
from ignite_zero._cli import main
from ignite_zero._storage.url import Url
from tests.checkpoint import test_memory
from tests.support import seaweed
from tests.support.awkward import build, plain_state, train, trained
from tests.support.checkpoints import assert_state, engine_at, save, snapshot
from tests.support.logs import ignoring, no_warnings
from tests.support.memory import peak_growth
from tests.support.ranks import CONTEXT, barrier, rank

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def s3(s3_port):
    """A new folder's URL, the options that reach it, and a client of the test's own."""
    options = seaweed.options_for(s3_port)
    return f"s3://runs/{uuid.uuid4().hex}", options, fsspec.filesystem("s3", use_listings_cache=False, **options)


def names(client, url):
    """The folders that have any object, and the hidden objects, which only an unfinished save may have."""
    keys = [key.partition(url.partition("://")[2])[2].split("/")[1:] for key in client.find(url)]
    return sorted({key[0] for key in keys} | {"/".join(key) for key in keys if key[-1].startswith(".partial")})


def wide(value, stage=None):
    """A model whose weight takes several objects, with all elements at ``value``."""
    model = nn.Linear(400, 400)
    model.load_state_dict({"weight": torch.full((400, 400), float(value)), "bias": torch.full((400,), float(value))})
    return zero.shard(model, stage=stage, timeout=30) if stage else model


def resumed_value(url, options=None, **settings):
    model = wide(0)
    with no_warnings(), ignoring(".*world size"):
        checkpoint = zero.Checkpoint(
            {"model": model}, zero.ShardedSaver(url, storage_options=options or {}), **settings
        )
        checkpoint.resume()
    (value,) = torch.cat([model.weight.flatten(), model.bias]).unique().tolist()
    return value, checkpoint


def continue_run(url, options, asynchronous, steps, folder):
    os.chdir(folder)
    model, optimizer = build(stage=3, seed=steps[0])
    saver = zero.ShardedSaver(url, asynchronous=asynchronous, storage_options=options)
    checkpoint = zero.Checkpoint({"model": model, "optimizer": optimizer}, saver, n_saved=2)
    with ignoring(".*world size"):
        found = checkpoint.resume()
    for step in steps:
        train(model, optimizer, [step])
        save(checkpoint, step + 1)
    return found, checkpoint.last_checkpoint


def test_a_run_goes_on_from_a_store_at_another_world_size(s3, ranks, tmp_path):
    url, options, client = s3
    assert ranks(2).run(continue_run, url, options, False, [0, 1], tmp_path)[1] == (None, f"{url}/checkpoint_2.pt")
    found, last = ranks(3).run(continue_run, url, options, True, [2, 3], tmp_path)[1]
    assert found == f"{url}/checkpoint_2.pt"
    assert not os.listdir(tmp_path)
    assert names(client, url) == ["checkpoint_3.pt", "checkpoint_4.pt"]
    objects = trained(0, stage=None, seed=5)
    zero.Checkpoint.load_objects(objects, last, storage_options=options)
    assert_state(snapshot(**objects), plain_state(4))
    client.get(last, str(tmp_path / "copy"), recursive=True)
    state = plain_state(1)
    dcp.load(state, checkpoint_id=tmp_path / "copy")
    assert_state(state, plain_state(4))


def test_a_replaced_checkpoint_opens_on_the_store_and_as_a_copy(s3, tmp_path):
    url, options, client = s3
    model = nn.Linear(400, 400)
    checkpoint = zero.Checkpoint(
        {"model": model}, zero.ShardedSaver(url, storage_options=options), filename_pattern="last.pt"
    )
    for step in range(3):
        model.reset_parameters()
        last = save(checkpoint, step)
    assert len({key.rpartition("/")[0] for key in client.find(url)}) == 1
    assert sum(key.endswith(".distcp") for key in client.find(url)) > 2
    client.get(str(last), str(tmp_path / "copy"), recursive=True)
    for place in (last, tmp_path / "copy"):
        other = wide(0)
        zero.Checkpoint.load_objects({"model": other}, place)
        assert_state(snapshot(model=other), snapshot(model=model), exact=True)


def test_damage_on_a_store_is_passed_over(s3):
    url, options, client = s3
    model = wide(1)
    checkpoint = zero.Checkpoint({"model": model}, zero.ShardedSaver(url, storage_options=options), n_saved=None)
    for step in (1, 2, 3):
        model.load_state_dict(wide(step).state_dict())
        save(checkpoint, step)
    client.rm_file(f"{url}/model_3.pt/manifest.json")
    part = f"{url}/model_2.pt/__0_1.distcp"
    content = bytearray(client.cat_file(part))
    content[len(content) // 2] ^= 1
    client.pipe_file(part, bytes(content))
    with pytest.warns(UserWarning, match="passes over") as caught:
        assert checkpoint.resume() == f"{url}/model_1.pt"
    assert len(caught) == 2
    assert model.weight.unique() == 1


def die_while_saving(url, options, victim):
    model = wide(1, stage=3)
    checkpoint = zero.Checkpoint({"model": model}, zero.ShardedSaver(url, storage_options=options))
    save(checkpoint, 1)
    model.load_state_dict(wide(2).state_dict())
    upload = Url.write_bytes

    def upload_and_die(place, content):
        upload(place, content)
        if place.suffix == ".distcp":
            os.kill(os.getpid(), signal.SIGKILL)

    if rank() == victim:
        Url.write_bytes = upload_and_die
    with pytest.raises(RuntimeError):
        save(checkpoint, 2)


def test_a_killed_rank_leaves_the_last_checkpoint_and_the_next_run_clears_up(s3, ranks):
    url, options, client = s3
    ranks(2).run(die_while_saving, url, options, 1, dying=[1])
    prefix = url.removeprefix("s3://runs/")
    for key in (f"{prefix}/model_2.pt/structure.pt", f"{prefix}/of someone else"):
        client.call_s3("create_multipart_upload", Bucket="runs", Key=key)
    client.pipe_file(f"{url}/notes/a.txt", b"kept")
    assert "model_2.pt" in names(client, url)
    value, checkpoint = resumed_value(url, options)
    save(checkpoint, 3)
    assert value == 1
    assert names(client, url) == ["model_3.pt", "notes"]
    assert [upload["Key"] for upload in client.list_multipart_uploads("runs")] == [f"{prefix}/of someone else"]


class Relay:
    """Passes connections on to a port until ``budget`` bytes have gone up. After that it ends them, or stalls."""

    def __init__(self, port, stalls=False):
        self.stalls = stalls
        self.ends = []
        self.budget = float("inf")
        self.target = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for end in (self.listener, *self.ends):
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = socket.create_connection(("127.0.0.1", self.target))
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target, counted):
        self.ends.append(source)
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.budget > 0:
                if counted:
                    self.budget -= len(data)
                target.sendall(data)
        if self.stalls:
            return
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def lose_the_store(url, port, asynchronous):
    relay = Relay(port)
    saver = zero.ShardedSaver(url, asynchronous, seaweed.options_for(relay.port))
    saver.dirname.store.driver.retries = 1
    model = wide(1, stage=3)
    checkpoint = zero.Checkpoint({"model": model}, saver)
    save(checkpoint, 1)
    model.load_state_dict(wide(2).state_dict())
    relay.budget = 200_000
    for attempt in (lambda: save(checkpoint, 2), checkpoint.resume):
        with pytest.raises(OSError, match="The store failed at s3://runs/"):
            attempt()
    barrier()
    relay.budget = float("inf")
    assert resumed_value(url, seaweed.options_for(port))[0] == 1
    save(checkpoint, 3)
    relay.close()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_store_that_goes_away_raises_and_works_once_it_is_back(s3, s3_port, ranks, asynchronous):
    url, options, client = s3
    ranks(2).run(lose_the_store, url, s3_port, asynchronous)
    assert names(client, url) == ["model_3.pt"]
    assert resumed_value(url, options)[0] == 2


def test_a_store_that_stalls_ends_the_save_in_an_error(s3, s3_port):
    with contextlib.closing(Relay(s3_port, stalls=True)) as relay:
        saver = zero.ShardedSaver(s3[0], storage_options=seaweed.options_for(relay.port))
        relay.budget = 100_000
        with pytest.raises(TimeoutError, match="did not answer"):
            save(zero.Checkpoint({"model": zero.shard(wide(1), timeout=1)}, saver), 1)


def save_and_leave(url, options):
    upload = Url.write_bytes
    saver = zero.ShardedSaver(url, True, options)
    Url.write_bytes = lambda *arguments: time.sleep(0.1) or upload(*arguments)
    zero.Checkpoint({"model": wide(1)}, saver)(engine_at(1))


def test_a_process_does_not_exit_before_its_upload_ends(s3):
    url, options, _ = s3
    process = CONTEXT.Process(target=save_and_leave, args=(url, options))
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert resumed_value(url, options)[0] == 1


def save_and_resume(url, options, folder):
    small = zero.Checkpoint(
        test_memory.on_disk(folder, 2), zero.ShardedSaver(f"{url}/imports", storage_options=options)
    )
    save(small, 1)
    small.resume()
    checkpoint = zero.Checkpoint(test_memory.on_disk(folder), zero.ShardedSaver(url, storage_options=options))
    return peak_growth(lambda: save(checkpoint, 1)), peak_growth(checkpoint.resume)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's counters")
def test_a_rank_streams_its_share(s3, ranks, tmp_path):
    for found in ranks(2).run(save_and_resume, *s3[:2], tmp_path):
        assert max(found) < 3 * test_memory.WEIGHTS / 2 / 3, found  # A third of one rank's share.


def test_the_command_line_reads_and_writes_urls(s3, monkeypatch, capsys, tmp_path):
    url, options, client = s3
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fsspec.config.conf, "s3", options)  # as FSSPEC_S3 or fsspec's own files would
    model = nn.Linear(400, 400)
    save(zero.Checkpoint({"model": model}, url), 1)
    assert main(["inspect", url]) == 0
    assert "1 of 1 checkpoints can be loaded" in capsys.readouterr().out
    assert main(["export", f"{url}/model_1.pt", f"{url}/plain.pt"]) == 0
    assert not os.listdir()
    assert main(["export", f"{url}/plain.pt", "out.safetensors"]) == 0
    with client.open(f"{url}/plain.pt") as file:
        for state in (torch.load(file), safetensors.torch.load_file("out.safetensors")):
            assert_state({"model": state}, snapshot(model=model), exact=True)
    for arguments, problem in [
        (["inspect", f"{url}/absent.pt"], "There is no checkpoint"),
        (["export", f"{url}/model_1.pt", f"{url}/plain.pt"], "exists already"),
        (["export", f"{url}/model_1.pt", f"{url}/model_1.pt/out/"], "would change the checkpoint itself"),
    ]:
        assert main(arguments) == 1
        assert problem in capsys.readouterr().err


def test_credentials_reach_no_checkpoint_log_or_message(s3, caplog):
    url, options, client = s3
    caplog.set_level(logging.INFO)
    saver = zero.ShardedSaver(url, storage_options=options)
    last = save(zero.Checkpoint({"model": wide(1)}, saver, include_self=True), 1)
    seen = [*client.cat(url, recursive=True, on_error="omit").values(), pickle.dumps(last), repr(last).encode()]
    assert pickle.loads(pickle.dumps(saver)).dirname.is_dir()
    for attempt in (
        lambda: zero.ShardedSaver(url, storage_options=options | {"secret": f"{seaweed.SECRET}-wrong"}),
        lambda: zero.ShardedSaver(url, storage_options=options | {"key": f"{seaweed.SECRET}\nwrong"}),
        lambda: zero.ShardedSaver(url.replace("//", f"//{seaweed.KEY}:{seaweed.SECRET}@"), storage_options=options),
        lambda: zero.ShardedSaver(f"unknown://host/run?signature={seaweed.SECRET}"),
        lambda: zero.ShardedSaver(url, options),
        lambda: zero.ShardedSaver(url, storage_options=seaweed.SECRET),
    ):
        with pytest.raises((OSError, ValueError)) as caught:
            attempt()
        seen.append("".join(traceback.format_exception(caught.value)).encode())
    for text in (*seen, caplog.text.encode()):
        assert not any(part.encode() in text for part in seaweed.SECRET.split("/")), text[-600:]


class Failing(MemoryFileSystem):
    """It cannot rename, and once ``left`` requests have been served, it refuses ``outage`` more."""

    protocol = "failing"
    store = {}
    pseudo_dirs = [""]
    left = outage = 0
    counted = ()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("failing://"))

    def __getattribute__(self, name):
        if name in Failing.counted:
            Failing.left -= 1
            if -Failing.outage <= Failing.left < 0:
                raise ConnectionError("no route")
        return super().__getattribute__(name)

    mv = cp_file = None


@contextlib.contextmanager
def outage(after, length, *requests):
    Failing.left = after
    Failing.outage = length
    Failing.counted = requests
    try:
        yield
    finally:
        Failing.counted = ()


@pytest.fixture
def failing():
    fsspec.register_implementation("failing", Failing, clobber=True)
    yield Failing()
    Failing.store.clear()


@pytest.mark.parametrize("pattern", [None, "last.pt"])
@pytest.mark.parametrize("length", [1, float("inf")], ids=["one request", "as in a kill"])
def test_a_failure_at_any_change_of_the_store_leaves_a_whole_checkpoint(failing, pattern, length):
    outcomes = []
    for number in itertools.count():
        url = f"failing://{number}"
        model = wide(1)
        checkpoint = zero.Checkpoint({"model": model}, url, filename_pattern=pattern)
        save(checkpoint, 1)
        model.load_state_dict(wide(2).state_dict())
        saved = False
        with (
            outage(number, length, "pipe_file", "rm_file"),
            contextlib.suppress(OSError),
            ignoring(".*could not be deleted"),
        ):
            saved = bool(save(checkpoint, 2))
        value, again = resumed_value(url, filename_pattern=pattern)
        outcomes.append((saved, value))
        save(again, 3)
        assert names(failing, url) == [pattern or "model_3.pt"]
        assert len({key.rpartition("/")[0] for key in failing.find(url)}) == 1
        if Failing.left >= 0:
            break
    assert set(outcomes) == {(False, 1), (True, 2)}
    assert len(outcomes) > 15


def test_a_failed_read_is_not_taken_for_damage_or_absence(failing):
    model = nn.Linear(9, 9)
    checkpoint = zero.Checkpoint({"model": model}, "failing://run", n_saved=2)
    save(checkpoint, 1)
    save(checkpoint, 2)
    expected = snapshot(model=model)
    for number in itertools.count():
        model.reset_parameters()
        try:
            with no_warnings(), outage(number, 1, "cat_file", "ls", "info"):
                assert checkpoint.resume() == "failing://run/model_2.pt"
        except (OSError, RuntimeError) as error:  # torch's load_state_dict makes a RuntimeError of any other
            assert "The store failed" in str(error)
        else:
            assert_state(snapshot(model=model), expected, exact=True)
        if Failing.left >= 0:
            break
    assert number > 5


def test_a_file_url_is_the_local_folder_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert save(zero.Checkpoint({"model": wide(1)}, f"file://{tmp_path}/run"), 1) == tmp_path / "run" / "model_1.pt"
    assert os.listdir() == ["run"]


@pytest.mark.parametrize(
    ("place", "options", "problem"),
    [
        pytest.param("gs://bucket/run", {}, "pip install gcsfs", id="no driver"),
        pytest.param("nothing://run", {}, "Protocol not known", id="unknown protocol"),
        pytest.param(Path("s3://bucket/run"), {}, "Give the URL as a str", id="a URL in a Path"),
        pytest.param("run", {"storage_options": {"key": "a"}}, "local path", id="options for a local path"),
    ],
)
def test_a_url_never_becomes_a_local_folder(place, options, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ValueError, match=problem):
        zero.ShardedSaver(place, **options)
    assert os.listdir() == []


def test_a_disk_saver_with_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # DiskSaver makes a local folder of that name.
    with pytest.raises(ValueError, match="Give the URL as a str"):
        zero.Checkpoint({"model": wide(1)}, DiskSaver("s3://bucket/run"))
