"""Two jobs or two process groups in one folder: no checkpoint is mixed, and no group resumes another's."""

import contextlib
import itertools
import shutil
import threading
import uuid

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats import writer
from ignite_zero._storage import storage_at, uploads
from ignite_zero._storage.url import Store, location
from tests.support.checkpoints import listing, save, saver
from tests.support.marks import both_savers, on_ranks
from tests.support.ranks import barrier


def filled(value):
    model = nn.Linear(12, 12)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def value_of(model):
    (value,) = torch.cat([tensor.flatten() for tensor in model.state_dict().values()]).unique().tolist()
    return value


def value_at(path):
    model = filled(0)
    zero.Checkpoint.load_objects({"model": model}, path)
    return value_of(model)


def save_as_a_new_job(folder, value):
    """Do what a job's first save does with the files. Return whether it has succeeded."""
    path = folder / "last.pt"
    draft = None
    try:
        storage_at(folder).sweep(lambda _: True)
        draft = storage_at(path).draft(storage_at(path).begin())
        writer.write(filled(value).state_dict(), draft, 0, True, None)
        if writer.finish(draft, 1):
            return True
    except (OSError, RuntimeError):
        pass
    if draft:
        draft.discard()
    return False


class Turns:
    """Lets two threads take turns at their requests to a store. ``schedule`` says whose each next request is."""

    def __init__(self, schedule):
        self._schedule = schedule
        self._may_go = [threading.Semaphore(0), threading.Semaphore(0)]
        self._has_stopped = threading.Semaphore(0)
        self._results = {}

    def pause(self):
        self._has_stopped.release()
        self._may_go[int(threading.current_thread().name)].acquire()

    def run(self, *works):
        def job(number):
            self._may_go[number].acquire()
            try:
                self._results[number] = works[number]()
            except BaseException as error:
                self._results[number] = error
            self._has_stopped.release()

        for number in (0, 1):
            threading.Thread(target=job, args=(number,), name=str(number), daemon=True).start()
        for number in itertools.chain(self._schedule, itertools.cycle([0, 1])):
            if len(self._results) == 2:
                return self._results[0], self._results[1]
            if number not in self._results:
                self._may_go[number].release()
                assert self._has_stopped.acquire(timeout=60)


@pytest.mark.parametrize("taken", [False, True], ids=["a new name", "a name in use"])
def test_two_jobs_on_a_store_leave_a_whole_checkpoint_however_their_requests_interleave(taken, monkeypatch):
    call = Store.call
    turns = None

    def call_in_turn(*arguments, **options):
        if turns:
            turns.pause()
        return call(*arguments, **options)

    @contextlib.contextmanager
    def uploading(folder):
        yield lambda name, content: (folder / name).write_bytes(content)

    monkeypatch.setattr(Store, "call", call_in_turn)
    monkeypatch.setattr(Store, "at_once", lambda _, work, items: [work(item) for item in items])
    monkeypatch.setattr(uploads, "uploading", uploading)
    outcomes = set()
    for head_start, overtaking in itertools.product(range(1, 26), [1, 4, 7, 10, 15, 100]):
        folder = location(f"memory://{uuid.uuid4().hex}")
        assert not taken or save_as_a_new_job(folder, 3)
        turns = Turns([0] * head_start + [1] * overtaking + [0] * 100)
        saved = turns.run(lambda: save_as_a_new_job(folder, 1), lambda: save_as_a_new_job(folder, 2))  # noqa: B023
        turns = None
        outcomes.add(saved)
        if storage_at(folder).names():
            assert value_at(folder / "last.pt") in ({1, 2} if any(saved) else {1, 2, 3})
        else:
            assert not any(saved)
            assert not taken
        folder.store.driver.store.clear()
    assert {(True, True), (False, True)} <= outcomes <= set(itertools.product([False, True], repeat=2))


def test_a_draft_that_another_job_is_removing_cannot_be_committed(tmp_path, monkeypatch):
    path = tmp_path / "last.pt"
    assert save_as_a_new_job(tmp_path, 3)
    draft = storage_at(path).draft(storage_at(path).begin())
    draft.write("data", b"values")
    draft.write("more data", b"values")

    def remove_half_and_commit(folder):
        (folder / "data").unlink()
        with pytest.raises(FileNotFoundError):
            draft.commit({})

    monkeypatch.setattr(shutil, "rmtree", remove_half_and_commit)
    storage_at(tmp_path).sweep(lambda _: True)
    assert value_at(path) == 3


class SavesWhileLoading(nn.Linear):
    def load_state_dict(self, state, **options):
        save(zero.Checkpoint({"model": filled(2)}, self.saver, filename_pattern="last.pt"), 2)
        return super().load_state_dict(state, **options)


@both_savers
def test_a_checkpoint_that_is_replaced_during_its_load_is_an_error(kind, tmp_path):
    model = SavesWhileLoading(12, 12)
    model.saver = saver(kind, tmp_path)
    path = save(zero.Checkpoint({"model": filled(1)}, model.saver, filename_pattern="last.pt"), 1)
    with pytest.raises(OSError, match="replaced while it was being loaded"):
        zero.Checkpoint.load_objects({"model": model}, path)


def group_of_one():
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    return groups[dist.get_rank()]


def checkpoint_of(group, value, kind, folder):
    model = zero.shard(filled(value), stage=3, process_group=group, param_persistence_threshold=0)
    return model, zero.Checkpoint({"model": model}, folder if kind == "disk" else saver(kind, folder))


def in_turn(order, work):
    for rank in order:
        if dist.get_rank() == rank:
            work()
        barrier()


def share_a_folder(kind, folder):
    group = group_of_one()
    own = 1 + dist.get_rank()
    _, checkpoint = checkpoint_of(group, own, kind, folder / "first")
    in_turn([1, 0], checkpoint.resume)
    save(checkpoint, 1)
    assert listing(folder / "first") == ["model_1.pt", "ranks0-0_model_1.pt"]
    in_turn([0], lambda: shutil.copytree(folder / "first", folder / "restarted"))
    model, checkpoint = checkpoint_of(group, 0, kind, folder / "restarted")
    in_turn([0, 1], checkpoint.resume)
    assert value_of(model) == own
    save(checkpoint, 2)
    assert listing(folder / "restarted") == ["model_2.pt", "ranks0-0_model_2.pt"]


@both_savers
@on_ranks(2)
def test_two_groups_in_one_folder_each_resume_and_delete_their_own(kind, tmp_path):
    share_a_folder(kind, tmp_path)


def own_folders(folder):
    _, checkpoint = checkpoint_of(group_of_one(), 1, "disk", folder / str(dist.get_rank()))
    return save(checkpoint, 1).name


def test_groups_with_folders_of_their_own_keep_ignites_names(ranks, tmp_path):
    assert ranks(2).run(own_folders, tmp_path) == ["model_1.pt"] * 2


def resume_in_other_groups(folder):
    _, checkpoint = checkpoint_of(group_of_one(), 0, "disk", folder)
    if dist.get_rank() == 2:
        with pytest.raises(ValueError, match="Give each process_group its own folder"):
            checkpoint.resume()


def test_a_group_that_cannot_tell_which_checkpoint_is_its_own_is_refused(ranks, tmp_path):
    ranks(2).run(share_a_folder, "disk", tmp_path)
    ranks(3).run(resume_in_other_groups, tmp_path / "first")
