"""What a steady step costs, by counts. To record them anew: ``python -m tests.sharding.test_counts``."""

import gc
import json
from pathlib import Path
from unittest import mock

import pytest

import ignite_zero as zero
from ignite_zero._comm.communicator import Communicator
from tests.support import simulated
from tests.support.ranks import Ranks, rank
from tests.support.transports import using
from tests.support.truth import STAGES, Net, adamw, batch, seeded

RECORD = Path(__file__).with_name("counts.json")
OFFLOAD = {"offload_optimizer": "cpu", "offload_params": "cpu"}
CASES = {
    f"{transport}, stage {stage}": (transport, settings)
    for transport in ("shared", "sockets", "sim")
    for stage, settings in STAGES.items()
}
CASES["mapped, stage 3"] = "mapped", STAGES[3]
CASES["sim, bf16"] = "sim", STAGES[3] | {"precision": "bf16"}
CASES["sim, offload"] = "sim", STAGES[3] | OFFLOAD | {"precision": "bf16"}


def _synchronizations(device):
    return simulated.counters()["synchronizations"] if device == "sim" else 0


def steady_step(transport, settings):
    gc.collect()
    launched = []
    launch = Communicator._launch
    launches = mock.patch.object(Communicator, "_launch", lambda *args: launched.append(None) or launch(*args))
    with using("collectives" if transport == "sim" else transport) as choice, launches:
        model = seeded(lambda: Net(depth=8))
        device = "sim" if transport == "sim" else "cpu"
        optimizer = zero.ZeroOptimizer(
            model, adamw(model.parameters()), device=device, max_grad_norm=1.0, **settings, **choice
        )
        for step in range(5):
            before = zero.memory_stats(model)
            inputs = batch(step, rank()).to(device)
            launched.clear()
            waits = -_synchronizations(device)
            optimizer.zero_grad()
            model(inputs).float().square().mean().backward()
            optimizer.step()
            waits += _synchronizations(device)
    after = zero.memory_stats(model)
    optimizer.destroy(keep_weights=False)
    counts = {route: nbytes - before["moved"][route] for route, nbytes in after["moved"].items() if nbytes}
    counts |= {f"{tier} peak": after[tier]["total"]["peak"] for tier in ("device", "host")}
    counts |= {"collectives": len(launched), "host synchronisations": waits} if device == "sim" else {}
    return counts | {"meetings": after["meetings"] - before["meetings"], "live": after["gathered_parameters"]["peak"]}


def count(ranks, name):
    pool = ranks(2, simulated.BACKEND, simulated.install) if CASES[name][0] == "sim" else ranks(2)
    return pool.run(steady_step, *CASES[name])[0]


@pytest.mark.parametrize("name", CASES)
def test_a_step_costs_what_is_recorded(ranks, name):
    assert count(ranks, name) == json.loads(RECORD.read_text())[name]


def record():
    lines = []
    for name in CASES:
        pools = []
        counts = count(lambda *args: pools.append(Ranks(*args)) or pools[0], name)  # noqa: B023
        pools[0].close()
        lines.append(f"  {json.dumps(name)}: {json.dumps(counts)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
