"""Saving, loading and exporting hold about one tensor, by the system's count of resident memory."""

import contextlib
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._cli import main
from tests.support.checkpoints import save, saver
from tests.support.memory import peak_growth
from tests.support.ranks import barrier, rank

LAYERS = 40
WIDTH = 512
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


def on_disk(folder, layers=LAYERS):
    model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)])
    placement = {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": folder}
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3, chunk_size=2**18, **placement)
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def save_and_load(folder):
    small = zero.Checkpoint(on_disk(folder, 1), saver("sharded", folder / "imports"))
    zero.Checkpoint.load_objects(small.to_save, save(small, 1))
    objects = on_disk(folder)
    checkpoint = zero.Checkpoint(objects, saver("sharded", folder / "sharded"))
    found = {"save": peak_growth(lambda: save(checkpoint, 1)), "resume": peak_growth(checkpoint.resume)}
    path = save(zero.Checkpoint(objects, folder / "disk"), 1)
    return found | {"file": peak_growth(lambda: zero.Checkpoint.load_objects(objects, path))}


def export(source, target):
    with contextlib.redirect_stderr(io.StringIO()):
        return peak_growth(lambda: main(["export", str(source), str(target)]))


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's counters")
def test_no_step_holds_more_than_a_sliver_of_the_state(ranks, tmp_path):
    for found in ranks(2).run(save_and_load, tmp_path):
        assert max(found.values()) < 3 * WEIGHTS / 2 / 4, found  # A quarter of one rank's share.
    for kind, name in [("disk", "a.safetensors"), ("sharded", "b.pt")]:
        assert ranks(1).run(export, tmp_path / kind / "checkpoint_1.pt", tmp_path / name)[0] < WEIGHTS / 4
        assert (tmp_path / name).stat().st_size > WEIGHTS


def save_only_the_optimizer(folder):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]).requires_grad_(False)
    weight = model[0].weight.detach().clone()
    bias = model[-1].bias.requires_grad_()
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW([bias]), stage=3, chunk_size=2**18, timeout=30)
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    checkpoint = zero.Checkpoint({"optimizer": optimizer}, folder)
    grown = peak_growth(lambda: save(checkpoint, 1))
    optimizer.consolidate_state_dict()  # A call by the user still collects the weights.
    if rank() == 0:
        assert torch.equal(model.state_dict()["0.weight"], weight)
    barrier()
    return grown


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's counters")
def test_saving_only_the_optimizer_collects_no_weights(ranks, tmp_path):
    assert max(ranks(2).run(save_only_the_optimizer, tmp_path)) < WEIGHTS / 4
    bias = nn.Parameter(torch.zeros(WIDTH))
    plain = torch.optim.AdamW([bias])
    bias.sum().backward()
    plain.step()
    torch.testing.assert_close(torch.load(tmp_path / "optimizer_1.pt")["state"], plain.state_dict()["state"])
