"""Any checkpoint loads anywhere, and training goes on as plain PyTorch's would."""

import ignite.distributed as idist
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import ignite_zero as zero
from tests.support.awkward import SHARD_ALL, build, plain_state, train, trained
from tests.support.checkpoints import assert_state, save, saver, snapshot
from tests.support.logs import no_warnings
from tests.support.marks import both_savers, on_ranks
from tests.support.ranks import rank, world


def with_folder(settings, folder):
    return {**settings, "offload_dir": folder} if "disk" in settings.values() else settings


def first_half(kind, folder, settings):
    model, optimizer = build(**with_folder(settings, folder))
    train(model, optimizer, range(2))
    with no_warnings():
        return save(zero.Checkpoint({"model": model, "optimizer": optimizer}, saver(kind, folder / "saved")), 2)


def second_half(path, settings, steps=2):
    model, optimizer = build(seed=1, **with_folder(settings, path.parent.parent))
    zero.Checkpoint.load_objects({"optimizer": optimizer, "model": model}, path)
    train(model, optimizer, range(2, 2 + steps))
    return snapshot(model=model, optimizer=optimizer)


ON_DISK = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk"}


@both_savers
@pytest.mark.parametrize(
    ("size", "settings"),
    [(1, {"stage": 3}), (2, {"stage": 1}), (2, ON_DISK), (3, {"stage": 2}), (2, {"stage": 3, "shard_size": 1})],
    ids=["one rank", "stage 1", "on disk", "three ranks", "replicated"],
)
def test_training_goes_on_at_another_world_size_stage_and_placement(kind, size, settings, ranks, tmp_path):
    path = ranks(size).run(first_half, kind, tmp_path, settings)[0]
    expected = plain_state(4)
    assert_state(second_half(path, {}), expected)
    for other_size, other in [(1, {"stage": 1}), (2, {"stage": 2, "offload_optimizer": "cpu"}), (3, ON_DISK)]:
        for state in ranks(other_size).run(second_half, path, other):
            assert_state(state, expected)


@both_savers
@pytest.mark.parametrize(("before", "after"), [(None, "bf16"), ("bf16", "fp16"), ("fp16", None)])
def test_another_precision_keeps_the_fp32_masters(kind, before, after, ranks, tmp_path):
    scale = {"loss_scale": 8.0} if before == "fp16" else {}
    path = ranks(2).run(first_half, kind, tmp_path, {"stage": 2, "precision": before, **scale})[0]
    plain = second_half(path, {}, steps=0)
    weight = plain["model"]["mix.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())
    assert not torch.equal(weight, weight.half().float())
    for state in ranks(3).run(second_half, path, {"stage": 3, "precision": after}, steps=0):
        assert_state(state, plain, exact=True)


@both_savers
@on_ranks(2)
def test_the_loss_scale_is_restored(kind, tmp_path):
    old = trained(0, stage=2, precision="fp16")
    new = trained(0, stage=2, precision="fp16")
    for _ in range(4):
        old["optimizer"].zero_grad()
        old["optimizer"].backward(old["model"](torch.zeros(2, 2, 2, dtype=torch.long)) * 1e30)
        old["optimizer"].step()
    assert old["optimizer"]._core.loss_scale < new["optimizer"]._core.loss_scale
    save(zero.Checkpoint(old, saver(kind, tmp_path)), 1)
    zero.Checkpoint(new, saver(kind, tmp_path)).resume()
    assert new["optimizer"]._core.scaler.state_dict() == old["optimizer"]._core.scaler.state_dict()


@both_savers
@on_ranks(2)
def test_nested_objects_and_a_model_without_an_optimizer_come_back(kind, tmp_path):
    def objects(seed):
        (model, optimizer) = build(stage=3, seed=seed)
        teacher = build(seed=seed + 1)[0]
        return {"models": [model, zero.shard(teacher, **SHARD_ALL)], "optimizers": {"main": optimizer}}

    old = objects(0)
    new = objects(5)
    train(old["models"][0], old["optimizers"]["main"], range(2))
    zero.Checkpoint.load_objects(new, save(zero.Checkpoint(old, saver(kind, tmp_path)), 1))
    assert_state(snapshot(model=new["models"][0], optimizer=new["optimizers"]["main"]), plain_state(2))
    assert_state(snapshot(model=new["models"][1]), snapshot(model=build(seed=1)[0]), exact=True)


def in_a_subgroup(kind, folder):
    idist.get_rank()  # DiskSaver asks for this, and the first call needs every rank.
    group = dist.new_group([1, 2])
    if dist.get_rank():
        model, optimizer = build(stage=3, process_group=group)
        train(model, optimizer, range(2), alone=True)
        handler = saver(kind, folder) if kind == "sharded" else folder
        return save(zero.Checkpoint({"model": model, "optimizer": optimizer}, handler), 2)


@both_savers
def test_a_process_group_without_rank_0_saves_a_whole_checkpoint(kind, ranks, tmp_path):
    assert_state(second_half(ranks(3).run(in_a_subgroup, kind, tmp_path)[1], {}), plain_state(4))


def other_system(system, seed):
    """Return a model and its optimizer, as the named way of training in parallel has them."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 1))
    if system in ("fsdp2", "fsdp2 replicas", "fsdp2 columns"):
        size = dist.get_world_size()
        mesh = init_device_mesh("cpu", (size, 1) if "replicas" in system else (1, size), mesh_dim_names=("r", "s"))
        columns = (lambda p: Shard(1) if p.shape[1:] == (6,) else None) if "columns" in system else None
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh if "replicas" in system else mesh["s"], shard_placement_fn=columns)
    if system in ("ddp", "torch zero"):
        model = DistributedDataParallel(model)
    if system == "torch zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, zero.ZeroOptimizer(model, optimizer, stage=3, **SHARD_ALL) if system == "ours" else optimizer


def leg(system, kind, folder, steps):
    model, optimizer = other_system(system, seed=steps.start)
    handler = saver(kind, folder, **({"save_on_rank": world() - 1} if kind == "disk" else {}))
    checkpoint = zero.Checkpoint({"optimizer": optimizer, "model": model}, handler)
    if steps.start == 0:
        save(checkpoint, 0)  # Saving an optimizer that has no state yet must not give it any.
    else:
        assert checkpoint.resume().name == f"checkpoint_{steps.start}.pt"
    for step in steps:
        optimizer.zero_grad()
        samples = torch.randn(6, 6, generator=torch.Generator().manual_seed(step))
        model(samples[rank() :: world()]).square().mean().backward()
        optimizer.step()
    return save(checkpoint, steps.stop)


@both_savers
@pytest.mark.filterwarnings("ignore:.*world size")
def test_one_run_passes_through_fsdp2_ddp_and_torchs_zero(kind, ranks, tmp_path):
    legs = [(3, "fsdp2"), (2, "torch zero"), (3, "torch zero"), (2, "fsdp2 columns"), (3, "ours")]
    legs += [(2, "fsdp2 replicas"), (2, "ddp"), (3, "fsdp2")]
    for number, (size, system) in enumerate(legs):
        path = ranks(size).run(leg, system, kind, tmp_path / "relay", range(2 * number, 2 * number + 2))[0]
    expected = torch.load(leg("plain", "disk", tmp_path / "plain", range(2 * len(legs))))
    model, optimizer = other_system("plain", seed=9)
    zero.Checkpoint.load_objects({"model": model, "optimizer": optimizer}, path)
    torch.testing.assert_close(model.state_dict(), expected["model"])
    torch.testing.assert_close(optimizer.state_dict()["state"], expected["optimizer"]["state"])


def test_a_file_from_plain_torch_loads_into_shards(ranks, tmp_path):
    state = plain_state(2)
    state["model"] = {f"module.{name}": value for name, value in state["model"].items()}
    torch.save(state, tmp_path / "plain.pt")
    for found in ranks(3).run(second_half, tmp_path / "plain.pt", {"stage": 3}):
        assert_state(found, plain_state(4))
