"""The test device must accept what a GPU accepts, and expose what would go wrong on one."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ignite_zero import _torch
from tests.support import simulated


def checked(function, *args):
    simulated.reset()
    function(torch.get_device_module("sim"), *args)
    return simulated.races()


@pytest.fixture
def races_of(ranks):
    """Runs ``function(torch.sim, *args)`` and returns the races that it caused on any rank."""

    def run(function, *args, size=1):
        pool = ranks(size, backend=simulated.BACKEND, prepare=simulated.install)
        return sum(pool.run(checked, function, *args), [])

    return run


def pinned(value):
    return torch.full((8,), value).pin_memory()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def poisoned(tensor):
    return bool(tensor.cpu().isnan().all())


def train_beside_the_cpu(sim, dtype, options):
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 8), nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 9)]
    ids = torch.randint(9, (4, 5))
    start = nn.Sequential(*layers).to(dtype)
    results = []
    for device in ("cpu", "sim"):
        model = copy.deepcopy(start).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            logits = checkpoint(model, ids.to(device), use_reentrant=False)
            nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.to(device).flatten()).backward()
            optimizer.step()
        assert all(parameter.grad.device.type == device for parameter in model.parameters())
        results.append(model.cpu().state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_training_equals_the_cpu(races_of, dtype, kind):
    assert not races_of(train_beside_the_cpu, dtype, {kind: True, "eps": 1e-3})


def mixing_devices_raises(sim):
    ones = torch.ones(3, device="sim")
    for mixed in (lambda: ones + torch.ones(3), lambda: torch.ones(3).add_(ones), lambda: torch.ones(()).add_(ones[0])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    assert holds(ones * torch.tensor(2.0), 2)
    assert holds(ones[torch.tensor([0, 2])], 1)


def memory_is_counted_and_limited(sim):
    before = sim.memory_allocated()
    simulated.set_limit(before + 1000)
    held = torch.empty(200, device="sim")
    assert poisoned(held)
    assert sim.memory_allocated() == sim.memory_reserved() == before + 800
    assert sim.mem_get_info() == (200, before + 1000)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    held.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        held.sum()
    assert (sim.memory_allocated(), sim.max_memory_allocated()) == (before, before + 800)
    sim.reset_peak_memory_stats()
    assert sim.max_memory_allocated() == before


def traffic_is_counted(sim):
    before = simulated.pinned_bytes()
    host = torch.zeros(8, pin_memory=True)
    assert host[2:].is_pinned()
    assert not torch.zeros(8).is_pinned()
    assert simulated.pinned_bytes() == before + 32
    device = host.to("sim", non_blocking=True)
    assert simulated.counters()["synchronizations"] == 0
    device[:2].cpu()
    device[0].item()
    expected = {"host_to_device": 32, "device_to_host": 8, "pageable_copies": 1, "synchronizations": 2}
    assert simulated.counters() == expected | {"allocations": 1, "pinned_allocations": 1}
    del host
    assert simulated.pinned_bytes() == before


def views_share_storage_as_on_the_cpu(sim):
    counts = []
    for device in ("cpu", "sim"):
        buffer = torch.zeros(64, dtype=torch.uint8, device=device)
        first, second = buffer.view(torch.float32).split_with_sizes([8, 8])
        parameter = nn.Parameter(torch.empty(0))
        parameter.data = second.as_strided((2, 4), (1, 2))
        second.copy_(pinned(3.0), non_blocking=True)
        assert _torch.storage_id(parameter) == _torch.storage_id(buffer)
        counts.append(_torch.storage_users(buffer))
        assert holds(parameter, 3)
        assert holds(first, 0)
        del first, second, parameter
        counts.append(_torch.storage_users(buffer))
    assert counts[:2] == counts[2:]


class Sevens(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*_torch.tree_map_only(cls, lambda x: torch.full(x.shape, 7.0, device=x.device), args))


def wrapper_subclasses_work(sim):
    sevens = _torch.without_storage(Sevens, (3,), None, 0, torch.float32, torch.device("sim", 0))
    assert sevens.device.type == "sim"
    assert holds(sevens + torch.ones(3, device="sim"), 8)


def autocast_and_the_scaler_work(sim):
    model = nn.Linear(4, 4).to("sim")
    scaler = torch.amp.GradScaler("sim", init_scale=2.0**30)
    with torch.autocast("sim", dtype=torch.float16):
        output = model(torch.ones(4, device="sim"))
    assert output.dtype == torch.float16
    scaler.scale(output.float().sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2.0**29


def saving_and_loading_work(sim):
    file = io.BytesIO()
    torch.save(torch.ones(3, device="sim"), file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded.device.type == "sim"
    assert holds(loaded, 1)


def an_error_in_backward_reaches_the_caller(sim):
    weight = torch.ones(2, device="sim", requires_grad=True)
    weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weight.sum().backward()


def backward_follows_the_stream_of_forward(sim):
    side = sim.Stream()
    seen = []
    with sim.stream(side):
        weight = torch.ones(2, device="sim", requires_grad=True)
        weight.register_hook(lambda gradient: seen.append(sim.current_stream().stream_id))
        (weight * 2).sum().backward()
        assert holds(weight.grad, 2)
    assert seen == [side.stream_id]
    assert sim.current_stream() == sim.default_stream()


def a_download_lands_when_the_host_waits(sim):
    host = pinned(0.0)
    device = torch.ones(8, device="sim")
    event = sim.Event()
    host.copy_(device, non_blocking=True)
    event.record(sim.current_stream())
    device.add_(1)
    sim.Stream().wait_event(event)
    assert poisoned(host)
    assert not event.query()
    event.synchronize()
    assert holds(host, 1)
    assert event.query()


def polling_ends(sim):
    host = torch.ones(8, device="sim").to("cpu", non_blocking=True)
    event = sim.current_stream().record_event()
    while not event.query():
        assert poisoned(host)
    assert holds(host, 1)
    assert simulated.counters()["synchronizations"] == 0


def one_stream_keeps_its_order(sim):
    host = pinned(1.0)
    first = torch.empty(8, device="sim")
    second = torch.empty(8, device="sim")
    first.copy_(host, non_blocking=True)
    host.copy_(first * 2, non_blocking=True)
    second.copy_(host, non_blocking=True)
    assert holds(first, 1)
    assert holds(second, 2)
    assert holds(host, 2)


@pytest.mark.parametrize(
    "case",
    [
        mixing_devices_raises,
        memory_is_counted_and_limited,
        traffic_is_counted,
        views_share_storage_as_on_the_cpu,
        wrapper_subclasses_work,
        autocast_and_the_scaler_work,
        saving_and_loading_work,
        an_error_in_backward_reaches_the_caller,
        backward_follows_the_stream_of_forward,
        a_download_lands_when_the_host_waits,
        polling_ends,
        one_stream_keeps_its_order,
    ],
)
def test_it_behaves_like_a_gpu(races_of, case):
    assert not races_of(case)


def use_an_upload(sim, side, device, wait):
    with sim.stream(side):
        device.copy_(pinned(1.0), non_blocking=True)
    if wait:
        sim.current_stream().wait_stream(side)
    return device.clone()


def reuse_the_source_of_an_upload(sim, side, device, wait):
    host = pinned(1.0)
    device.copy_(host, non_blocking=True)
    if wait:
        sim.current_stream().synchronize()
    host.zero_()
    return device.clone()


def download_a_result(sim, side, device, wait):
    device.fill_(1)
    if wait:
        side.wait_event(sim.current_stream().record_event())
    with sim.stream(side):
        return device.to("cpu", non_blocking=True)


def reuse_the_source_of_a_download(sim, side, device, wait):
    host = download_a_result(sim, side, device, True)
    if wait:
        sim.current_stream().wait_stream(side)
    device.zero_()
    return host


def upload_over_a_buffer_in_use(sim, side, device, wait):
    device.sum()
    if wait:
        side.wait_stream(sim.current_stream())
    return use_an_upload(sim, side, device, True)


def upload_into_recycled_memory(sim, side, device, wait):
    device.clone()
    fresh = torch.empty(8, device="sim")
    if wait:
        side.wait_stream(sim.current_stream())
    return use_an_upload(sim, side, fresh, True)


def free_the_source_of_a_download(sim, side, device, wait):
    source = device.clone()
    host = download_a_result(sim, side, source, True)
    if wait:
        source.record_stream(side)
    del source
    device.clone()
    return host


def with_or_without_waiting(sim, case, wait):
    device = torch.zeros(8, device="sim")
    sim.synchronize()
    result = case(sim, sim.Stream(), device, wait)
    sim.synchronize()
    assert holds(result, 1) if wait else poisoned(result)


@pytest.mark.parametrize(
    "case",
    [
        use_an_upload,
        reuse_the_source_of_an_upload,
        download_a_result,
        reuse_the_source_of_a_download,
        upload_over_a_buffer_in_use,
        upload_into_recycled_memory,
        free_the_source_of_a_download,
    ],
)
def test_a_missing_wait_gives_a_wrong_result(races_of, case):
    assert not races_of(with_or_without_waiting, case, True)
    assert races_of(with_or_without_waiting, case, False)


def run_collectives(sim, dtype):
    rank = dist.get_rank()
    whole = torch.zeros(4, dtype=dtype, device="sim")
    mine = whole[2 * rank : 2 * rank + 2].fill_(rank + 1)
    users = _torch.storage_users(whole)
    work = _torch.all_gather(whole, mine, async_op=True)
    work.wait()
    assert _torch.storage_users(whole) == users
    total = torch.empty_like(mine)
    side = sim.Stream()
    side.wait_stream(sim.current_stream())
    with sim.stream(side):
        _torch.reduce_scatter(total, whole, async_op=True).wait()
    sim.current_stream().wait_stream(side)
    dist.all_reduce(total)
    dist.broadcast(total, 0)
    assert simulated.counters()["synchronizations"] == 0
    dist.barrier()
    assert whole.tolist() == [1, 1, 2, 2]
    assert holds(total, 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_collectives_give_their_results_without_a_wait_on_the_host(races_of, dtype):
    assert not races_of(run_collectives, dtype, size=2)


def read_a_collective_early(sim):
    values = torch.ones(8, device="sim")
    work = dist.all_reduce(values, async_op=True)
    while not work.is_completed():
        pass
    assert poisoned(values)
    work.wait()
    assert holds(values, 2)


def test_a_collective_must_be_waited_for(races_of):
    assert "without waiting for c10d::allreduce_" in races_of(read_a_collective_early, size=2)[0]
