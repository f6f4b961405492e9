"""Ignite's subclass hook, savers and ``ModelCheckpoint``, and what must never replace the best or last good file."""

import ignite.handlers
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats.common import KEY
from tests.support.awkward import SHARD_ALL, build, plain_state, trained
from tests.support.checkpoints import assert_state, engine_at, listing, save, saver
from tests.support.marks import both_savers, on_ranks
from tests.support.ranks import rank, world


def model_checkpoints(kind, folder, objects, options):
    handler = kind(folder, "best", **options)
    for iteration, acc in enumerate([0.2, 0.9, 0.5, 0.1]):
        handler(engine_at(iteration, acc=acc), objects)
    assert isinstance(handler, ignite.handlers.ModelCheckpoint)
    return handler.last_checkpoint.name, listing(folder)


def sharded_model_checkpoints(folder, options):
    return model_checkpoints(zero.ModelCheckpoint, folder, trained(), options)


@pytest.mark.parametrize(
    "options",
    [{"n_saved": 2, "score_name": "acc"}, {"atomic": False, "include_self": True, "filename_pattern": "{name}.{ext}"}],
)
def test_model_checkpoint_leaves_ignites_files(options, ranks, tmp_path):
    stock = model_checkpoints(ignite.handlers.ModelCheckpoint, tmp_path / "stock", trained(stage=None), options)
    assert ranks(2).run(sharded_model_checkpoints, tmp_path / "ours", options) == [stock] * 2
    ours, theirs = (torch.load(tmp_path / side / stock[0]) for side in ("ours", "stock"))
    assert ours.keys() - {KEY} == theirs.keys()
    assert_state(ours, theirs)
    with pytest.raises(ValueError, match="require_empty=False"):
        zero.ModelCheckpoint(tmp_path / "ours")


class Annotated(zero.Checkpoint):
    def _setup_checkpoint(self):
        ranks = [None] * world()
        torch.distributed.all_gather_object(ranks, rank())
        return super()._setup_checkpoint() | {"ranks": ranks}


class Halved(zero.Checkpoint):
    def _setup_checkpoint(self):
        return {"model": {name: tensor.half() for name, tensor in super()._setup_checkpoint()["model"].items()}}


def subclasses(kind, folder):
    assert save(Annotated({"model": trained()["model"]}, saver(kind, folder)), 1).name == "checkpoint_1.pt"
    fresh = {"model": trained(0)["model"]}
    assert Annotated(fresh, saver(kind, folder)).resume().name == "checkpoint_1.pt"
    assert_state({"model": fresh["model"].state_dict()}, plain_state(1))
    save(Halved(trained(), folder), 2)


@both_savers
def test_a_subclass_adds_to_the_checkpoint_or_changes_it(kind, ranks, tmp_path):
    ranks(2).run(subclasses, kind, tmp_path)
    assert {tensor.dtype for tensor in torch.load(tmp_path / "model_2.pt").values()} == {torch.float16}
    if kind == "disk":
        assert torch.load(tmp_path / "checkpoint_1.pt")["ranks"] == [0, 1]


def test_a_save_handler_of_ones_own_gets_ignites_keys_and_loses_nothing(tmp_path):
    objects = trained()
    save(zero.Checkpoint(objects, lambda checkpoint, name: torch.save(checkpoint, tmp_path / name)), 1)
    assert list(torch.load(tmp_path / "checkpoint_1.pt")) == ["model", "optimizer"]
    fresh = trained(0)
    zero.Checkpoint.load_objects(fresh, tmp_path / "checkpoint_1.pt")
    assert_state({name: loaded.state_dict() for name, loaded in fresh.items()}, plain_state(1))


class OneName(DiskSaver):
    def __call__(self, checkpoint, filename, metadata=None):
        super().__call__(checkpoint, "best.pt", metadata)

    def remove(self, filename):
        super().remove("best.pt" if filename else filename)


class OwnWay(OneName):
    def __call__(self, checkpoint, filename, metadata=None):
        torch.save(checkpoint, self.dirname / "best.pt")


class Elsewhere(BaseSaveHandler):
    def __init__(self, folder):
        self.path = folder / "best.pt"

    def __call__(self, checkpoint, filename, metadata=None):
        torch.save(checkpoint, self.path)

    def remove(self, filename):
        self.path.unlink()


class LoggingSlot(Elsewhere):
    def remove(self, filename):
        print("removing", filename)
        self.path.unlink()


class SlotInMemory(BaseSaveHandler):
    slot = None

    def __call__(self, checkpoint, filename, metadata=None):
        self.slot = checkpoint["bias"].item()

    def remove(self, filename):
        print("removing", filename)
        self.slot = None


class ByName(BaseSaveHandler):
    def __init__(self, folder):
        self.folder = folder
        self.fails = False

    def __call__(self, checkpoint, filename, metadata=None):
        if self.fails:
            raise OSError("the disk is full")
        torch.save(checkpoint, self.folder / filename)

    def remove(self, filename):
        (self.folder / filename).unlink()


def test_a_handler_with_one_slot_in_memory_holds_the_best():
    handler = SlotInMemory()
    score(zero.Checkpoint({"model": nn.Linear(1, 1)}, handler, score_name="acc"), 2, 9, 5)
    assert handler.slot == 9


def test_a_handler_that_keeps_files_by_name_deletes_only_after_it_has_written(tmp_path):
    handler = ByName(tmp_path)
    checkpoint = zero.Checkpoint({"model": nn.Linear(1, 1)}, handler)
    save(checkpoint, 1)
    save(checkpoint, 2)
    handler.fails = True
    with pytest.raises(OSError, match="full"):
        save(checkpoint, 3)
    assert listing(tmp_path) == ["model_2.pt"]


def score(checkpoint, *scores):
    for value in scores:
        nn.init.constant_(checkpoint.to_save["model"].bias, value)
        save(checkpoint, 1, acc=value)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(OneName, {}, id="a DiskSaver with one name"),
        pytest.param(OneName, {"n_saved": 2}, id="a DiskSaver with one name, two kept"),
        pytest.param(OwnWay, {}, id="a DiskSaver that writes by itself"),
        pytest.param(Elsewhere, {}, id="a handler with one file"),
        pytest.param(LoggingSlot, {}, id="a handler that logs the names"),
        pytest.param(str, {"filename_pattern": "best.pt", "n_saved": 2}, id="a pattern, two kept"),
        pytest.param(str, {"filename_pattern": "best.pt", "n_saved": None}, id="a pattern, all kept"),
    ],
)
def test_a_fixed_name_holds_the_best(make, options, tmp_path):
    score(zero.Checkpoint({"model": nn.Linear(1, 1)}, make(tmp_path), score_name="acc", **options), 2, 9, 5, 7)
    assert (listing(tmp_path), torch.load(tmp_path / "best.pt")["bias"].item()) == (["best.pt"], 9)


@pytest.mark.parametrize("fixed_by", ["pattern", "saver"])
def test_the_best_survives_a_resume_that_does_not_list_its_handler_but_not_a_new_run(fixed_by, tmp_path):
    def run(resume, *scores):
        model = nn.Linear(1, 1)
        where = OneName(tmp_path / "best", require_empty=False) if fixed_by == "saver" else tmp_path / "best"
        pattern = "best.pt" if fixed_by == "pattern" else None
        best = zero.Checkpoint({"model": model}, where, score_name="acc", filename_pattern=pattern)
        last = zero.Checkpoint({"model": model}, tmp_path)
        assert not resume or last.resume()
        score(best, *scores)
        save(last, 1)
        return torch.load(tmp_path / "best" / "best.pt")["bias"].item()

    assert [run(False, 2, 9), run(True, 5, 6), run(True, 10), run(False, 1)] == [9, 9, 10, 1]


def test_a_second_save_at_one_step_replaces_the_first(tmp_path):
    checkpoint = zero.Checkpoint({"model": nn.Linear(1, 1)}, tmp_path)
    score(checkpoint, 1, 2)
    assert torch.load(checkpoint.last_checkpoint)["bias"].item() == 2


@pytest.mark.parametrize(("kind", "stage"), [("disk", None), ("disk", 1), ("sharded", 3)])
@on_ranks(2)
def test_buffers_and_optimizer_state_that_are_spoiled_replace_nothing(kind, stage, tmp_path):
    model = nn.Sequential(nn.Linear(3, 30), nn.BatchNorm1d(30))
    for name, value in {"mask": -torch.inf, "unset": torch.nan, "codes": 0.0}.items():
        model.register_buffer(name, torch.full((2,), value))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=stage, **SHARD_ALL) if stage else optimizer
    checkpoint = zero.Checkpoint({"model": model, "optimizer": optimizer}, saver(kind, tmp_path))
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    save(checkpoint, 1)
    for name, value in {"1.running_var": torch.inf, "codes": torch.nan}.items():
        if rank() == 0:
            model.get_buffer(name)[0] = value
        with pytest.warns(UserWarning, match=f"model.{name} holds NaN or infinity"):
            save(checkpoint, 2)
        model.get_buffer(name)[0] = 1
    (1e28 * model(torch.randn(4, 3)).sum()).backward()
    optimizer.step()
    with pytest.warns(UserWarning, match=r"optimizer.state.\d.exp_avg_sq holds NaN or infinity"):
        save(checkpoint, 2)
    assert listing(tmp_path) == ["checkpoint_1.pt"]


def test_one_file_for_several_models_is_held_to_host_memory_as_a_whole(tmp_path):
    to_save = {}
    limit = 20 << 20
    disk = {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": tmp_path / "state"}
    for name in "ab":  # Each has 12 MiB of weights and state.
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        plain = torch.optim.Adam(model.parameters())
        optimizer = zero.ZeroOptimizer(
            model, plain, stage=3, chunk_size=1 << 16, host_memory=limit, **disk, param_persistence_threshold=0
        )
        model(torch.ones(256)).sum().backward()
        optimizer.step()
        to_save[name] = [model, optimizer]
    assert save(zero.Checkpoint({"a": to_save["a"]}, tmp_path), 1).exists()
    with pytest.raises(MemoryError, match="host_memory=20"):
        save(zero.Checkpoint(to_save, tmp_path), 1)


def test_a_model_checkpoint_has_no_objects_to_resume(tmp_path):
    with pytest.raises(ValueError, match="no objects to load into"):
        zero.ModelCheckpoint(tmp_path).resume()


def test_a_model_checkpoint_from_the_middle_of_the_first_epoch_goes_on_in_the_same_shuffle(tmp_path):
    def build_run(seed):
        torch.manual_seed(seed)
        seen = []
        loader = torch.utils.data.DataLoader(range(12), batch_size=2, shuffle=True, collate_fn=list)
        return Engine(lambda _, batch: seen.append(batch)), loader, seen

    trainer, loader, unbroken = build_run(0)
    handler = zero.ModelCheckpoint(tmp_path)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), handler, {"trainer": trainer})
    trainer.run(loader, max_epochs=2)
    trainer, loader, resumed = build_run(1)
    handler.load_objects({"trainer": trainer}, handler.last_checkpoint)
    trainer.run(loader, max_epochs=2)
    assert resumed == unbroken[2:]


def save_twice_in_one_window(folder, first_keys, second_keys):
    """Attach one handler with two sets of objects, and return the files with the keys of those that have several."""
    model = nn.Linear(2, 1)
    model.register_buffer("unset", torch.tensor([torch.nan]))
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), 0.1))
    trainer = Engine(lambda *_: model(torch.ones(2)).sum())
    zero.ZeroUpdate(optimizer, accumulation_steps=4).attach(trainer)
    objects = {"model": model, "optimizer": optimizer, "trainer": trainer, "other": nn.Linear(1, 1)}
    handler = zero.ModelCheckpoint(folder, n_saved=None)
    for iteration, keys in ((1, first_keys), (2, second_keys)):
        to_save = {key: objects[key] for key in keys}
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), handler, to_save)
    trainer.run(range(4))
    return {name: set(torch.load(folder / name)) & objects.keys() for name in listing(folder)}


@pytest.mark.parametrize(
    ("first", "second", "files"),
    [
        (["optimizer"], ["model"], {"optimizer_4.pt": set(), "model_2.pt": set()}),
        (["trainer"], ["model", "optimizer"], {"trainer_4.pt": set(), "checkpoint_4.pt": {"model", "optimizer"}}),
        (
            ["trainer", "other"],
            ["model", "optimizer"],
            {"checkpoint_4.pt": {"trainer", "other", "model", "optimizer"}},
        ),
    ],
    ids=["one waits", "both wait", "both get one name"],
)
def test_a_model_checkpoint_that_is_attached_twice_loses_no_save(first, second, files, tmp_path):
    assert save_twice_in_one_window(tmp_path, first, second) == files


def test_a_handler_that_has_not_seen_the_epoch_begin_warns_that_the_shuffle_is_lost(tmp_path):
    trainer = Engine(lambda *_: None)
    handler = zero.ModelCheckpoint(tmp_path)
    objects = {"trainer": trainer, "model": build()[0]}
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: handler(trainer, objects))
    trainer.run(range(4))
    with pytest.warns(UserWarning, match="had not seen the epoch begin"):
        handler.load_objects(objects, handler.last_checkpoint)
