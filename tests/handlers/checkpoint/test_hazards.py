"""The ways in which checkpoints get lost elsewhere, with both savers."""

import contextlib
import os
import resource
import shutil
import signal

import ignite.handlers
import numpy
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler

import ignite_zero as zero
from tests.support.awkward import build, plain_state, state_in, token_batch, train, trained
from tests.support.checkpoints import assert_state, engine_at, flip_weight, listing, save, saver, snapshot
from tests.support.logs import no_warnings
from tests.support.marks import all_savers, both_savers, on_ranks
from tests.support.ranks import barrier, rank, world


@contextlib.contextmanager
def files_limited(active):
    """The system refuses writes past 1,000 bytes, much as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]) if active else before)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def one_rank_cannot_write(kind, folder):
    objects = trained()
    checkpoint = zero.Checkpoint(objects, saver_on_rank(kind, folder, 1))
    save(checkpoint, 1)
    train(*objects.values(), [1])
    with files_limited(dist.get_rank() == 1), pytest.raises(OSError, match="File too large") as caught:
        save(checkpoint, 2)
    assert listing(folder) == ["checkpoint_1.pt"]
    assert_state(state_in(checkpoint.last_checkpoint), plain_state(1))
    assert_state(state_in(save(checkpoint, 3)), plain_state(2))
    assert listing(folder) == ["checkpoint_3.pt"]
    return str(caught.value)


@all_savers
def test_a_failed_write_is_the_same_error_everywhere_and_the_next_save_works(kind, ranks, tmp_path):
    assert len(set(ranks(3).run(one_rank_cannot_write, kind, tmp_path))) == 1


class Fragile:
    def state_dict(self):
        if dist.get_rank() == 1:
            raise KeyError("only here")
        return {}


@both_savers
@on_ranks(2)
def test_an_error_in_one_ranks_state_dict_reaches_all(kind, tmp_path):
    with pytest.raises(KeyError, match="only here"):
        save(zero.Checkpoint({**trained(), "fragile": Fragile()}, saver(kind, tmp_path)), 1)


@both_savers
@on_ranks(2)
def test_the_saving_rank_decides_and_nan_never_ranks(kind, tmp_path):
    checkpoint = zero.Checkpoint(trained(), saver(kind, tmp_path), score_name="acc")
    with pytest.warns(UserWarning, match="score is NaN"):
        assert save(checkpoint, 1, acc=float("nan")) is None
    for ours, theirs in [(0.5, 0.9), (0.4, 1.0), (numpy.float32(0.75), float("nan"))]:
        save(checkpoint, 1, acc=theirs if dist.get_rank() else ours)
    save(checkpoint, 1, **({} if dist.get_rank() else {"acc": 0.6}))
    with pytest.warns(UserWarning, match="score is NaN"):
        save(checkpoint, 1, acc=2.0 if dist.get_rank() else float("nan"))
    assert listing(tmp_path) == [checkpoint.last_checkpoint.name] == ["checkpoint_acc=0.7500.pt"]
    with pytest.raises(ValueError, match="should be a number"):
        save(checkpoint, 1, acc=1.0 if dist.get_rank() else torch.tensor(1.0))


def saver_on_rank(kind, folder, saving_rank):
    """Return a saver. Only a ``DiskSaver`` has a saving rank of its own."""
    return saver(kind, folder, save_on_rank=saving_rank) if kind == "disk" else saver(kind, folder)


@both_savers
@on_ranks(3)
def test_the_buffers_are_those_of_the_rank_that_is_chosen_to_save(kind, tmp_path):
    objects = trained()
    objects["model"].shift.fill_(rank())
    options = {} if kind == "disk" else {"save_on_rank": 2}  # The checkpoint follows a DiskSaver's choice.
    checkpoint = zero.Checkpoint(objects, saver_on_rank(kind, tmp_path, 2), **options)
    expected = plain_state(1)
    expected["model"]["shift"].fill_(2)
    assert_state(state_in(save(checkpoint, 1)), expected)


@pytest.mark.parametrize(("given", "of_the_saver"), [(0, 1), (1, 0)])
@on_ranks(3)
def test_a_saving_rank_that_conflicts_with_the_savers_is_refused(given, of_the_saver, tmp_path):
    objects = trained()
    with pytest.raises(ValueError, match=f"save_on_rank={given} conflicts with the save_on_rank={of_the_saver}"):
        zero.Checkpoint(objects, saver("disk", tmp_path, save_on_rank=of_the_saver), save_on_rank=given)


@both_savers
@pytest.mark.parametrize(
    ("by_rank", "message"), [((0, 1, 2), "differs between the ranks"), ((3, 3, 3), "not among the ranks")]
)
@on_ranks(3)
def test_a_saving_rank_that_cannot_be_is_refused(kind, by_rank, message, tmp_path):
    objects = trained()
    handler = saver_on_rank(kind, tmp_path, by_rank[rank()])
    with pytest.raises(ValueError, match=message):
        save(zero.Checkpoint(objects, handler, save_on_rank=by_rank[rank()]), 2)


@on_ranks(2, fresh=True, deadline=60)
def test_a_handler_on_rank_0_only_is_an_error_and_no_hang(tmp_path):
    for kind in ("disk", "sharded"):
        objects = trained(timeout=10)
        handler = saver(kind, tmp_path)
        trainer = Engine(lambda engine, step, objects=objects: train(*objects.values(), [step]))
        if dist.get_rank() == 0:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, zero.Checkpoint(objects, handler))
        with pytest.raises(RuntimeError, match="rank 0 at the saving of a checkpoint"):
            trainer.run(range(2))
    assert listing(tmp_path) == []


@all_savers
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_ignites_own_checkpoint_is_whole(kind, stage, tmp_path):
    objects = trained(stage=stage)
    checkpoint = ignite.handlers.Checkpoint(objects, saver(kind, tmp_path))
    save(checkpoint, 1)
    train(*objects.values(), [1])
    save(checkpoint, 2)
    assert listing(tmp_path) == ["checkpoint_2.pt"]
    assert_state(state_in(tmp_path / "checkpoint_2.pt"), plain_state(2))
    if kind != "disk":
        with files_limited(True), pytest.raises(OSError):
            save(checkpoint, 3)
        assert listing(tmp_path) == ["checkpoint_2.pt"]


@both_savers
@on_ranks(2)
def test_state_is_never_stale(kind, tmp_path):
    objects = trained()
    checkpoint = zero.Checkpoint(objects, saver(kind, tmp_path))
    objects["optimizer"].consolidate_state_dict(to=0)
    train(*objects.values(), [1])
    assert_state(state_in(save(checkpoint, 2)), plain_state(2))
    train(*objects.values(), [2])
    assert_state(snapshot(**objects), plain_state(3))


def do_damage(path, how, weight):
    if how == "flip":
        flip_weight(path, weight)
    elif how == "cut":
        file = path / "__1_0.distcp" if path.is_dir() else path
        os.truncate(file, file.stat().st_size // 2)
    elif how == "bare":
        shutil.rmtree(path)
        path.mkdir()
    else:
        (path / how).unlink()


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("kind", "how"),
    [("disk", "flip"), ("disk", "cut")]
    + [("sharded", how) for how in ("flip", "cut", "__1_0.distcp", ".metadata", "manifest.json", "bare")],
)
@on_ranks(2)
def test_damage_is_refused_by_name_and_resume_takes_the_one_before(kind, how, tmp_path):
    objects = trained()
    checkpoint = zero.Checkpoint(objects, saver(kind, tmp_path), n_saved=2)
    save(checkpoint, 1)
    train(*objects.values(), [1])
    path = save(checkpoint, 2)
    weight = objects["model"].state_dict()["mix.weight"]
    if dist.get_rank() == 0:
        do_damage(path, how, weight)
    barrier()
    fresh = trained(0, seed=1)
    before = snapshot(**fresh)
    with pytest.raises(ValueError, match=r"checkpoint_2\.pt\S* is damaged"):
        zero.Checkpoint.load_objects(fresh, path)
    assert_state(snapshot(**fresh), before, exact=True)
    checkpoint = zero.Checkpoint(fresh, saver(kind, tmp_path), n_saved=2)
    with pytest.warns(UserWarning, match="passes over checkpoint_2.pt"):
        assert checkpoint.resume() == tmp_path / "checkpoint_1.pt"
    assert_state(snapshot(**fresh), plain_state(1))
    train(*fresh.values(), [1])
    assert_state(state_in(save(checkpoint, 2)), plain_state(2))


@both_savers
@pytest.mark.parametrize("stage", [None, 1, 3])
@on_ranks(2)
def test_nan_weights_do_not_replace_the_good_checkpoint(kind, stage, tmp_path):
    objects = trained(stage=stage)
    with torch.no_grad():
        objects["model"].mix.bias.fill_(float("nan"))  # It is frozen, and NaN before there is a handler.
    checkpoint = zero.Checkpoint(objects, saver(kind, tmp_path))
    save(checkpoint, 1)
    state = objects["model"].state_dict()
    state["unused.bias"][-1] = float("nan")
    objects["model"].load_state_dict(state)
    with pytest.warns(UserWarning, match="checkpoint_2.pt was not saved, because model.unused.bias holds NaN"):
        save(checkpoint, 2)
    assert listing(tmp_path) == [checkpoint.last_checkpoint.name] == ["checkpoint_1.pt"]


@all_savers
@on_ranks(2)
def test_a_save_waits_for_the_windows_end_or_warns(kind, tmp_path):
    model, optimizer = build(stage=2)
    trainer = Engine(lambda engine, step: model(token_batch(step, rank(), world())))
    zero.ZeroUpdate(optimizer, accumulation_steps=4).attach(trainer)
    checkpoint = zero.Checkpoint({"model": model, "optimizer": optimizer}, saver(kind, tmp_path), n_saved=None)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=[2, 3, 9, 11]), checkpoint)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=13), lambda: trainer.terminate())
    with no_warnings():
        trainer.run(range(10), max_epochs=2)
    assert listing(tmp_path) == ["checkpoint_10.pt", "checkpoint_13.pt", "checkpoint_4.pt"]
    assert_state(state_in(tmp_path / "checkpoint_13.pt"), snapshot(model=model, optimizer=optimizer), exact=True)
    model(token_batch(0)).backward()
    with pytest.warns(UserWarning, match="between a backward and its step"):
        assert save(checkpoint, 20).exists()


@all_savers
@on_ranks(2)
def test_ranks_that_share_no_folder_are_told_so(kind, tmp_path):
    objects = trained()
    own = tmp_path / str(dist.get_rank())
    checkpoint = zero.Checkpoint(objects, saver(kind, own))
    if kind == "disk":
        save(checkpoint, 1)
        with pytest.raises(FileNotFoundError, match="do not share a folder: rank 1"):
            checkpoint.resume()
    else:
        with pytest.raises(RuntimeError, match="do not share the folder .* rank 1"):
            save(checkpoint, 1)
        assert listing(own) == []


@all_savers
@pytest.mark.parametrize(
    "options",
    [
        {"n_saved": 2, "filename_prefix": "run"},
        {"n_saved": None, "global_step_transform": lambda engine, event: engine.state.iteration * 10},
        {"n_saved": 2, "score_name": "acc", "global_step_transform": lambda engine, event: engine.state.iteration},
        {"score_function": lambda engine: engine.state.metrics["acc"], "greater_or_equal": True},
        {"filename_pattern": "last.{ext}", "include_self": True},
        {"filename_pattern": "{name}-{global_step:04d}.ckpt", "n_saved": 3, "include_self": True},
    ],
)
def test_names_and_choices_are_ignites_also_across_restarts(kind, options, tmp_path):
    objects = trained(0, stage=None)
    stock = ignite.handlers.Checkpoint(objects, DiskSaver(tmp_path / "stock"), **options)
    for iteration, acc in enumerate([0.3, -0.5, 0.7, 0.7, 0.1, 2], 8):
        ours = zero.Checkpoint(objects, saver(kind, tmp_path / "ours"), **options)
        assert (ours.resume() is None) == (iteration == 8)
        assert save(ours, iteration, acc=acc).name == save(stock, iteration, acc=acc).name
        assert listing(tmp_path / "ours") == listing(tmp_path / "stock")
        assert ours.state_dict() == stock.state_dict()
    if options.get("include_self"):
        fresh = zero.Checkpoint(objects, saver(kind, tmp_path / "ours"), **options)
        fresh.load_objects({"checkpointer": fresh}, ours.last_checkpoint)
        assert fresh.state_dict() == stock.state_dict()


@both_savers
def test_reload_objects_restores_a_lone_model_and_the_handlers_own_state(kind, tmp_path):
    model = build()[0]
    other = build(seed=1)[0]
    checkpoint = zero.Checkpoint({"model": model}, saver(kind, tmp_path), include_self=True)
    save(checkpoint, 7)
    checkpoint.reset()
    checkpoint.reload_objects({"model": other, "checkpointer": checkpoint}, global_step=7)
    assert_state(snapshot(model=other), snapshot(model=model), exact=True)
    assert checkpoint.last_checkpoint.name == "model_7.pt"


@both_savers
def test_resume_takes_the_last_written_of_its_own(kind, tmp_path):
    objects = trained(0, stage=None)
    save(zero.Checkpoint(objects, saver(kind, tmp_path / "a")), 100)
    save(zero.Checkpoint(objects, saver(kind, tmp_path / "a")), 9)
    save(zero.Checkpoint(objects, saver(kind, tmp_path / "a"), score_name="acc"), 200, acc=1.0)
    save(zero.Checkpoint(objects, saver(kind, tmp_path / "a"), "other"), 300)
    assert zero.Checkpoint(objects, saver(kind, tmp_path / "a")).resume().name == "checkpoint_9.pt"


def test_resume_finds_a_step_that_is_no_whole_number_and_does_not_take_a_score_for_one(tmp_path):
    objects = {"model": build()[0]}
    checkpoint = zero.Checkpoint(objects, tmp_path, global_step_transform=lambda engine, event: 0.5)
    with no_warnings():
        save(checkpoint, 1)
    save(zero.Checkpoint(objects, tmp_path, score_function=lambda engine: 0.9125), 2)
    assert listing(tmp_path) == ["model_0.5.pt", "model_0.9125.pt"]
    assert checkpoint.resume().name == "model_0.5.pt"


def test_resume_refuses_a_pattern_whose_names_it_would_not_find(tmp_path):
    checkpoint = zero.Checkpoint({"model": build()[0]}, tmp_path, filename_pattern="{global_step:,}.pt")
    with pytest.raises(ValueError, match="cannot find checkpoints with names such as '123,456.pt'"):
        checkpoint.resume()


@pytest.mark.parametrize("pattern", [None, "last.pt"])
def test_a_run_may_change_its_saver(pattern, tmp_path):
    objects = trained(0, stage=None)
    for iteration, kind in enumerate(["disk", "sharded", "disk"], 1):
        checkpoint = zero.Checkpoint(objects, saver(kind, tmp_path), filename_pattern=pattern)
        checkpoint.resume()
        assert save(checkpoint, iteration).is_dir() == (kind == "sharded")
        assert listing(tmp_path) == [pattern or f"checkpoint_{iteration}.pt"]


def other_handlers(folder):
    calls = []

    class Uploading(DiskSaver):
        def __call__(self, checkpoint, filename, metadata=None):
            super().__call__(checkpoint, filename, metadata)
            calls.append((filename, (self.dirname / filename).exists(), metadata["basename"]))

    class Remote(BaseSaveHandler):
        def __call__(self, checkpoint, filename, metadata=None):
            assert_state(checkpoint, plain_state(1))
            calls.append(filename)

        def remove(self, filename):
            calls.append(f"remove {filename}")

    def faulty(checkpoint, filename, metadata):
        calls.append("faulty")
        raise TypeError("its own fault")

    objects = trained()
    for handler in (Uploading(folder), Remote(), lambda checkpoint, filename: calls.append(f"two {filename}")):
        checkpoint = zero.Checkpoint(objects, handler)
        save(checkpoint, 1)
        save(checkpoint, 2)
    with pytest.raises(TypeError, match="its own fault"):
        save(zero.Checkpoint(objects, faulty), 1)
    with pytest.raises(TypeError, match="load_objects"):
        checkpoint.resume()
    return calls


def test_other_save_handlers_are_called_once_and_on_the_saving_rank(ranks, tmp_path):
    one = "checkpoint_1.pt"
    two = "checkpoint_2.pt"
    expected = [(one, True, "checkpoint"), (two, True, "checkpoint"), one, f"remove {one}", two, f"two {one}"]
    assert ranks(2).run(other_handlers, tmp_path) == [[*expected, f"two {two}", "faulty"], []]


def test_disk_savers_options_and_the_saved_event_work(tmp_path):
    objects = trained(stage=None)
    engine = engine_at(1)
    seen = []
    checkpoint = zero.Checkpoint(objects, DiskSaver(tmp_path, atomic=False, _use_new_zipfile_serialization=False))
    engine.register_events(checkpoint.SAVED_CHECKPOINT)
    engine.add_event_handler(checkpoint.SAVED_CHECKPOINT, lambda: seen.append(state_in(checkpoint.last_checkpoint)))
    checkpoint(engine)
    assert not checkpoint.last_checkpoint.read_bytes().startswith(b"PK")
    assert_state(seen[0], plain_state(1))


def test_a_disk_saver_that_writes_nothing_is_an_error(tmp_path):
    checkpoint = zero.Checkpoint({"model": build()[0]}, tmp_path)
    save(checkpoint, 1)
    checkpoint.save_handler.save_on_rank = 1
    with pytest.raises(RuntimeError, match="DiskSaver wrote nothing"):
        save(checkpoint, 2)
    assert listing(tmp_path) == ["model_1.pt"]


# Each takes a folder that has a file named "file".
BAD_ARGUMENTS = {
    "protocol": (lambda folder: zero.ShardedSaver("nothing://bucket/run"), "Protocol not known"),
    "a file for a folder": (lambda folder: zero.ShardedSaver(folder / "file"), "is a file"),
    "asynchronous": (lambda folder: zero.ShardedSaver(folder, asynchronous="yes"), "True or False"),
    "save_on_rank": (
        lambda folder: zero.Checkpoint({"model": build()[0]}, folder, save_on_rank=-1),
        "number of a rank",
    ),
    "filename_pattern": (
        lambda folder: zero.Checkpoint({"model": build()[0]}, folder, filename_pattern="{epoch}.pt"),
        "Use the fields",
    ),
}


@pytest.mark.parametrize("argument", BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_at_once(argument, tmp_path):
    (tmp_path / "file").touch()
    make, message = BAD_ARGUMENTS[argument]
    with pytest.raises(ValueError, match=message):
        make(tmp_path)
