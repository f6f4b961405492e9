"""Large chunks, which CPU ranks on one host map from each other instead of copying."""

import contextlib
import gc
import os
import resource
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._cpu.shared_memory import SharedMemory
from tests.support.marks import on_ranks
from tests.support.memory import collector_off
from tests.support.ranks import rank
from tests.support.truth import Net, Pair, batch, seeded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps")
WIDTH = 1100  # a layer is 4.6 MiB: two huge pages and a rest, with no shard starting at a page
NAME = "memfd:ignite_zero"


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-4, momentum=0.9, weight_decay=10)


def large(build=lambda: Net(depth=4, width=WIDTH), **settings):
    gc.collect()  # an earlier test's model may have regions, or a budget
    return Pair(build, sgd, stage=3, chunk_size=WIDTH**2, max_live_parameters=2 * WIDTH**2, **settings)


def open_files():
    """The regions that this process has open, as the system tells it."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if NAME in os.readlink(path):
                found.add(path.stat().st_ino)
    return found


def mapping_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line


def copies(action):
    with mock.patch.object(SharedMemory, "gather", autospec=True, side_effect=SharedMemory.gather) as gather:
        action()
    return sum(call.args[2] is not None and call.args[2].nbytes > 4e6 for call in gather.call_args_list)


def assert_steady_steps_copy_nothing(**settings):
    with collector_off():
        pair = large(**settings).train(2)
        files = open_files()
        assert len(files) == 4
        assert copies(lambda: pair.train(3, start=2)) == 0
        with torch.inference_mode():
            pair.model(batch(0, 0))
        assert copies(lambda: pair.step()) == 0
        assert open_files() == files
        pair.train(1).check()
        pair = None
        assert not open_files()
        assert NAME not in Path("/proc/self/maps").read_text()


@on_ranks(2, 3)
def test_a_steady_step_copies_no_weights_and_a_dropped_model_leaves_nothing():
    assert_steady_steps_copy_nothing()


@on_ranks(2)
def test_a_steady_step_under_lockstep_copies_no_weights():
    assert_steady_steps_copy_nothing(lockstep=True)


@on_ranks(4)
def test_a_steady_step_in_groups_of_shards_copies_no_weights():
    assert_steady_steps_copy_nothing(shard_size=2)


class Shrinking(nn.Linear):
    """It edits its weights during one call, and rank 1 is late with that."""

    due = False

    def forward(self, x):
        if self.due:
            time.sleep(0.3 * rank())
            self.weight.data.mul_(0.5)
            self.due = False
        return super().forward(x)


@on_ranks(2)
def test_an_edit_does_not_reach_a_rank_that_is_still_reading():
    def build():
        model = Net(depth=4, width=WIDTH)
        model.layers[1] = Shrinking(WIDTH, WIDTH)
        return model

    pair = large(build).train(2)
    pair.both(lambda model, _: setattr(model.layers[1], "due", True))
    pair.train(1).check()
    assert copies(lambda: pair.train(1)) == 2
    with torch.no_grad():
        for _ in range(32):
            pair.model(batch(0, 0))
    assert copies(lambda: pair.train(2)) == 0, "the chunk is mapped again once it is left alone"
    pair.check().optimizer.destroy()
    assert not open_files()


def pair_and_mapped_view():
    """Return a trained pair, and on rank 1 a tensor in the mapping of a weight. Other ranks get ``None``."""
    pair = large().train(2)
    with torch.no_grad():
        pair.model(batch(0, 0))  # The chunk is then cached as a mapping when ``gathered`` takes it.
    with zero.gathered(pair.model.layers[3]):
        view = pair.model.layers[3].weight.detach()[::2] if rank() == 1 else None
    if rank() != 1:
        return pair, None
    assert NAME in mapping_of(view)
    return pair, torch.from_numpy(view.numpy())  # Unlike a tensor, an array cannot follow the weight.


@on_ranks(2)
def test_a_view_that_one_rank_keeps_is_not_changed_by_later_steps():
    pair, view = pair_and_mapped_view()
    before = view.clone() if rank() == 1 else None
    pair.train(2).check()
    if rank() == 1:
        assert torch.equal(view, before)
    pair.optimizer.destroy()


@on_ranks(2)
def test_a_view_that_the_child_of_a_rank_keeps_is_not_changed_by_later_steps():
    pair, view = pair_and_mapped_view()
    if rank() == 1:
        before = view.clone()
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
            os.read(reader, 1)
            os._exit(0 if torch.equal(view, before) else 1)
        del view
    pair.train(2).check()
    if rank() == 1:
        os.write(writer, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(reader)
        os.close(writer)
    pair.optimizer.destroy()


@on_ranks(2)
def test_writing_under_gathered_moves_no_shard_and_keeps_no_buffer():
    pair = large().train(2)
    files = open_files()
    before = zero.memory_stats(pair.model)["device"]["total"]["current"]
    with zero.gathered(pair.model, write=True), torch.no_grad():
        pair.both(lambda model, _: [parameter.mul_(0.5) for parameter in model.parameters()])
    assert zero.memory_stats(pair.model)["device"]["total"]["current"] == before
    assert copies(lambda: pair.train(1)) == 0
    assert open_files() == files
    pair.check().optimizer.destroy()


@on_ranks(2)
def test_a_budget_on_one_rank_and_another_model_is_kept():
    """A budget holds for all of a rank's models, and ranks need not have the same one."""
    budget = 48 << 20
    teacher = zero.shard(seeded(lambda: Net(depth=8, width=WIDTH)), chunk_size=WIDTH**2, max_live_parameters=10**8)
    student = zero.shard(Net(), host_memory=budget if rank() else None)
    for step in range(3):
        with torch.no_grad():
            torch.testing.assert_close(teacher(batch(step, 0)), seeded(lambda: Net(8, WIDTH))(batch(step, 0)))
        with zero.join(teacher):  # its end empties the cache
            pass
    assert not rank() or zero.memory_stats(teacher)["device"]["total"]["peak"] <= budget
    for model in (teacher, student):
        zero.unshard(model, keep_weights=False)
    large(host_memory="1GiB" if rank() else None).train(3).check().optimizer.destroy()


@pytest.mark.parametrize("failing_rank", [0, 1])
@on_ranks(2)
def test_weights_are_copied_if_one_rank_cannot_make_a_region(failing_rank):
    pair = large()
    broken = mock.patch.object(os, "posix_fallocate", side_effect=OSError)
    with broken if rank() == failing_rank else contextlib.nullcontext():
        pair.train(3).check()
    assert not open_files()


@pytest.mark.parametrize(
    "setting", [{"host_memory": "1GiB"}, {"offload_params": "cpu"}, {"shared_memory": False}], ids=str
)
@on_ranks(2)
def test_weights_are_copied_under_a_setting_that_rules_mapping_out(setting):
    pair = large(**setting).train(2)
    assert not open_files()
    pair.optimizer.destroy()


@on_ranks(2)
def test_regions_take_a_quarter_of_the_lowest_limit_of_open_files():
    gc.collect()  # An earlier test's model may have regions, or a budget.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200 if rank() else limits[0], limits[1]))
    try:
        with mock.patch("ignite_zero._cpu.mapped._SMALLEST_BYTES", 0):
            pair = Pair(lambda: Net(depth=220, width=4), sgd, stage=3, chunk_size=20, param_persistence_threshold=0)
        pair.train(3).check()
        assert len(open_files()) == 50
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    pair.optimizer.destroy()
    dist.barrier()
