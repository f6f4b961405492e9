"""The library's own process group: its order of ranks, its set-up, and transfers that do not end."""

import contextlib
import gc
import logging
import threading
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import ignite_zero as zero
from ignite_zero import _torch
from ignite_zero._comm import connection
from ignite_zero._comm.communicator import Communicator
from ignite_zero._comm.group import RankGroup
from tests.support import simulated
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.transports import using
from tests.support.truth import TIGHT, Net, Pair, adamw, assert_same_weights, net_loss, seeded

SIM = "sim:0"

# Several of these tests leave transfers unfinished on purpose. The others look for races themselves.
on_three_devices = on_ranks(3, devices=["sim"], check_races=False)


def own_group(timeout=None):
    """All ranks, on a new connection that a test may break."""
    return RankGroup.of(dist.new_group(), timeout)


def train_on(process_group, members):
    plain = seeded(Net)
    model = seeded(Net)
    truth = adamw(plain.parameters())
    optimizer = zero.ZeroOptimizer(
        model, adamw(model.parameters()), device=SIM, process_group=process_group, timeout=20, **TIGHT
    )
    for step in range(2):
        sum(net_loss(plain, step, of_rank) / len(members) for of_rank in members).backward()
        net_loss(model, step, rank()).backward()
        for side in (truth, optimizer):
            side.step()
            side.zero_grad()
    assert_same_weights(model, plain)
    assert simulated.races() == []


@pytest.mark.skipif("sort_ranks" not in (dist.new_group.__doc__ or ""), reason="this torch always sorts ranks")
@on_three_devices
def test_ranks_need_not_ascend():
    process_group = dist.new_group([2, 1, 0], sort_ranks=False)
    train_on(process_group, [2, 1, 0])


@on_three_devices
def test_a_sub_group_needs_only_its_own_ranks():
    dist.new_group([0])  # from here on, the ranks have made different numbers of groups
    process_group = dist.new_group([0, 1])
    if rank() < 2:
        train_on(process_group, [0, 1])
    dist.barrier()


@on_three_devices
def test_collectives_keep_the_order_of_the_ranks():
    group = RankGroup.of()
    order = [1, 2, 0]
    communicator = Communicator.of(group, order, torch.device(SIM))
    index = order.index(rank())
    assert communicator.one_host
    values = [torch.arange(6.0) + 10 * of_rank for of_rank in order]
    mine = values[index].to(SIM)
    full = torch.zeros(18, dtype=torch.bfloat16, device=SIM)
    full.view(3, 6)[index] = mine
    out = torch.empty(2, device=SIM)
    received = torch.empty(6, dtype=torch.bfloat16, device=SIM)
    transfers = [
        communicator.all_gather(full, full.view(3, 6)[index], group, "a gather"),
        communicator.reduce_scatter(out, mine, group, "a reduce"),
        communicator.all_to_all(received, mine.bfloat16(), group, "an exchange"),
    ]
    with torch.sim.stream(torch.sim.Stream()):
        for transfer in transfers:
            transfer.wait()
        assert full.tolist() == torch.cat(values).tolist()
        assert out.tolist() == sum(values).view(3, 2)[index].tolist()
        assert received.tolist() == torch.cat([sent.view(3, 2)[index] for sent in values]).tolist()
    assert simulated.races() == []


@pytest.mark.parametrize(("machines", "precision"), [("aaa", None), ("aaa", "bf16"), ("aab", "bf16")])
@on_three_devices
def test_set_up_runs_each_collective_that_a_step_will_use_and_no_other(machines, precision):
    """NCCL connects at the first use of each collective and size. Each letter of ``machines`` is a rank's host."""
    calls = set()

    def noting(owner, name):
        collective = getattr(owner, name)

        def note(target, source, **options):
            calls.add((name, max(target.nbytes, source.nbytes).bit_length()))
            return collective(target, source, **options)

        return mock.patch.object(owner, name, note)

    with (
        mock.patch.object(connection, "machine_identity", lambda: machines[rank()]),
        noting(_torch, "all_gather"),
        noting(_torch, "reduce_scatter"),
        noting(dist, "all_to_all_single"),
    ):
        process_group = dist.new_group()
        Communicator.of(RankGroup.of(process_group), [0, 1, 2], torch.device(SIM)).connects_lazily = True
        pair = Pair(device=SIM, process_group=process_group, precision=precision, **TIGHT)
        at_set_up = set(calls)
        calls.clear()
        net_loss(pair.model, 0, rank()).backward()
        pair.optimizer.step()
    assert calls <= at_set_up
    uses_all_to_all = machines == "aaa" and precision == "bf16"
    assert any(name == "all_to_all_single" for name, _ in at_set_up) == uses_all_to_all


@on_three_devices
def test_nccl_gets_priority_a_longer_timeout_and_no_split():
    made = []
    group = own_group(timeout=30)
    world = dist.group.WORLD

    class Nccl(dist.ProcessGroupGloo):
        class Options:
            split_from = _timeout = None

            def __init__(self, is_high_priority_stream=False):
                self.is_high_priority_stream = is_high_priority_stream

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size, options._timeout)
            made.append((self, options))

    group.connection.backends["sim"] = "nccl"
    world.bound_device_id = torch.device(SIM)  # as init_process_group(device_id=...) leaves it
    try:
        with (
            mock.patch.multiple(distributed_c10d, create=True, ProcessGroupNCCL=Nccl, is_nccl_available=lambda: True),
            mock.patch.object(distributed_c10d, "_get_split_source", lambda _: mock.Mock()),
            mock.patch.object(dist, "ProcessGroupNCCL", Nccl, create=True),
            mock.patch.dict(dist.Backend.backend_capability, nccl=["cpu", "sim"]),
        ):
            Communicator.of(group, [2, 0, 1], torch.device(SIM))
        assert world.bound_device_id == torch.device(SIM)
    finally:
        world.bound_device_id = None
    ((backend, options),) = made
    assert options.is_high_priority_stream
    assert options.split_from is None
    assert options.global_ranks_in_group == [2, 0, 1]
    assert options._timeout > timedelta(seconds=30)
    Communicator.of(RankGroup(group.coordinator, 1000), [2, 0, 1], torch.device(SIM))
    assert backend.options._timeout > timedelta(seconds=1000)


class Device:
    """Makes gloo behave as NCCL: ``wait`` returns at once, and once ``stuck`` is set, no work or event ends."""

    def __init__(self, reports):
        self.reports = reports
        self.stuck = False
        self.result = None
        self.aborted = threading.Event()
        self.log = []

    def launch(self, real):
        device = self

        class Work:
            def __init__(self, target, source, **options):
                self.target = target
                self.result = torch.futures.Future()
                if not device.stuck:
                    real(target, source, **options).wait()
                    self.result.set_result(0)
                device.result = self.result

            def wait(self):
                pass

            def get_future_result(self):
                if not device.reports:
                    raise RuntimeError("not implemented")
                return self.result

        return Work

    @contextlib.contextmanager
    def connected(self, group):
        group.connection.backends["sim"] = "another backend"
        with (
            mock.patch.object(_torch, "all_gather", self.launch(_torch.all_gather)),
            mock.patch.object(_torch, "reduce_scatter", self.launch(_torch.reduce_scatter)),
            mock.patch.object(simulated.Event, "query", lambda _: not self.stuck),
            mock.patch.object(dist.ProcessGroup, "abort", lambda _: self.abort(group)),
            mock.patch.object(logging.getLogger("ignite_zero"), "handle", lambda x: self.log.append(x.getMessage())),
        ):
            yield Communicator.of(group, [0, 1, 2], torch.device(SIM))

    def abort(self, group):
        self.failure_at_abort = group.connection.failure
        self.aborted.set()

    def item(self):
        assert self.aborted.wait(30), "the rank would block for ever"


def gather(communicator, group):
    full = torch.empty(3, device=SIM)
    communicator.all_gather(full, full[rank() : rank() + 1], group, "the gather of 'x'").wait()
    return weakref.ref(full.untyped_storage())


@pytest.mark.parametrize(("reports", "cause"), [(True, "timeout"), (True, "error"), (False, "timeout")])
@on_three_devices
def test_a_rank_that_is_blocked_on_the_device_names_the_missing_one(reports, cause):
    """Rank 2 is missing. Rank 1 has so long a timeout that only rank 0's question can end its wait."""
    group = own_group(timeout=20)
    device = Device(reports)
    with device.connected(group) as communicator:
        group.timeout = 3 if rank() == 0 and cause == "timeout" else 1000
        device.stuck = True
        if rank() < 2:
            Communicator.of(RankGroup(group.coordinator, 3), [0, 1, 2], torch.device(SIM))
            assert gather(communicator, group)() is None, "the tensor outlives the wait"
            if rank() == 0 and cause == "error":
                device.result.set_result(2)
            device.item()
            expected = "Missing at the gather of 'x': rank 2 died"
            assert expected in device.failure_at_abort
            assert expected in device.log[0]
            for action in (lambda: group.vote("step()"), lambda: gather(communicator, group)):
                with pytest.raises(RuntimeError, match=expected):
                    action()
    dist.barrier()
    with pytest.raises(RuntimeError):
        group.vote("step()")


@on_three_devices
def test_a_stuck_transfer_blames_no_rank_that_is_present():
    group = own_group(timeout=3)
    device = Device(reports=True)
    with device.connected(group) as communicator:
        gather(communicator, group)
        time.sleep(3)  # a transfer that has ended has no timeout
        group.vote("step()")
        device.stuck = True
        full = torch.empty(3, device=SIM)
        transfer = communicator.all_gather(full, full[:1], group, "a prefetch")
        device.item()
        with pytest.raises(RuntimeError, match="No rank is missing, but a prefetch failed"):
            transfer.wait()


@pytest.mark.parametrize("where", ["set-up", "the gather of 'x'"])
@on_three_devices
def test_a_rank_that_gloo_waits_for_is_named(where):
    group = own_group(timeout=3)
    real = _torch.reduce_scatter
    if rank() == 2:  # it neither gives up nor answers, like a process that has been stopped
        group.timeout = 1000
        group.connection.has_failed = lambda: False

    def late(*args, **options):
        if rank() == 2 and where == "set-up":
            dist.barrier()
        return real(*args, **options)

    with mock.patch.object(_torch, "reduce_scatter", late), pytest.raises(RuntimeError) as error:
        communicator = Communicator.of(group, [0, 1, 2], torch.device(SIM))
        if rank() == 2:
            dist.barrier()
        gather(communicator, group)
    if rank() < 2:
        dist.barrier()
        assert f"Missing at {where}: rank 2 died, or did not come within timeout=3 s" in str(error.value)


@on_three_devices
def test_the_watchdog_ends_with_the_connection():
    before = set(threading.enumerate())
    process_group = dist.new_group()
    Communicator.of(RankGroup.of(process_group), [0, 1, 2], torch.device(SIM))
    (thread,) = (started for started in set(threading.enumerate()) - before if "watchdog" in started.name)
    assert thread.daemon
    dist.destroy_process_group(process_group)
    del process_group
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize(("transport", "meshes"), [("shared", 1), ("sockets", 2)])
@on_ranks(2)
def test_only_sockets_make_a_second_mesh(transport, meshes):
    process_group = dist.new_group()
    with using(transport) as choice, mock.patch.object(dist, "ProcessGroupGloo", wraps=dist.ProcessGroupGloo) as gloo:
        Pair(process_group=process_group, **TIGHT, **choice).train(1).check()
    assert gloo.call_count == meshes


@on_ranks(2)
def test_the_backend_holds_no_view_of_a_finished_gather():
    group = own_group()
    communicator = Communicator.of(group, [0, 1], torch.device("cpu"))
    full = torch.zeros(10)
    users = _torch.storage_users(full)
    for step in range(500):
        communicator.all_gather(full[2:], torch.full((4,), step + rank() / 2), group, "a gather").wait()
        assert _torch.storage_users(full) == users
        assert full.tolist() == [0] * 2 + [step] * 4 + [step + 0.5] * 4
