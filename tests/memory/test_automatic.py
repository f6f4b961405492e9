"""``stage="auto"``: a model fits its device by itself, and trains as in plain PyTorch."""

import gc
import json
import logging
import math
import time
from unittest import mock

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._cli import main
from ignite_zero._sharding.planner import Machine, ModelSizes, choose
from tests.support import simulated
from tests.support.ranks import rank
from tests.support.truth import Pair, adamw, assert_same_weights, batch, seeded

GB = 10**9
MIB = 1 << 20
AUTO = zero.ZeroConfig(stage="auto", precision="bf16")
EIGHT_BILLION = ModelSizes(trained=32 * GB, rounded=16 * GB, frozen=0, largest=GB, states=2)


def machine(ranks, card, ranks_in_a_host=8, host=500 * GB):
    return Machine(ranks, min(ranks, ranks_in_a_host), False, card, math.inf, host)


def test_state_that_fits_is_not_offloaded():
    config = choose(AUTO, EIGHT_BILLION, machine(8, 80 * GB)).config
    assert config == zero.ZeroConfig(stage=3, precision="bf16", max_live_parameters="auto")


def test_state_that_does_not_fit_is_offloaded():
    config = choose(AUTO, EIGHT_BILLION, machine(4, 24 * GB)).config
    assert (config.offload_optimizer, config.offload_params) == ("auto", "auto")


@pytest.mark.parametrize(("card", "shard_size"), [(80 * GB, 8), (40 * GB, 16), (24 * GB, None)])
def test_a_sharding_group_has_as_few_hosts_as_leave_room(card, shard_size):
    assert choose(AUTO, EIGHT_BILLION, machine(32, card)).config.shard_size == shard_size


@pytest.mark.parametrize(("card", "shard_size"), [(80 * GB, 1), (24 * GB, None)])
def test_a_frozen_base_is_replicated_where_it_fits_with_ease(card, shard_size):
    adapters = ModelSizes(trained=GB // 5, rounded=GB // 10, frozen=16 * GB, largest=GB, states=2)
    assert choose(AUTO, adapters, machine(2, card)).config.shard_size == shard_size


def test_the_users_settings_are_kept():
    given = {"shard_size": 16, "offload_optimizer": "cpu", "max_live_parameters": 10**9}
    config = choose(zero.ZeroConfig(stage="auto", **given), EIGHT_BILLION, machine(32, 80 * GB)).config
    assert config == zero.ZeroConfig(stage=3, **given)


def test_a_model_that_fits_nowhere_is_refused_with_the_shortfall_and_the_cure():
    with pytest.raises(MemoryError, match=r"GiB more than its device and its share of the host .* Set offload_dir"):
        choose(AUTO, EIGHT_BILLION, machine(1, 24 * GB, host=64 * GB))


def test_estimate_prints_the_planners_choice(capsys):
    assert main(["estimate", "8B", "--ranks", "16", "--precision", "bf16", "--device-memory", "80GB", "--json"]) == 0
    expected = {"stage": 3, "shard_size": 8, "max_live_parameters": "auto"}
    assert json.loads(capsys.readouterr().out)["automatic"] == expected


# On the simulated device


class Wide(nn.Module):
    """Few weights and large activations: 1 MiB for 1,024 rows."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 64)
        self.down = nn.Linear(64, 16)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).tanh().sin().cos().tanh()) / 10


def wide():
    return nn.Sequential(*(Wide() for _ in range(20)))


def heavy():
    """3M parameters: with AdamW, 24 MiB on each of two ranks."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(48)))


def loss_on(width, rows):
    """Return a loss whose batch in each step has that step's number of ``rows``."""

    def loss(model, step, of_rank):
        device = next(model.parameters()).device
        return (model(batch(step, of_rank, rows[step], width).to(device)) - 0.3).square().mean()

    return loss


def on_card(mebibytes, build, **settings):
    gc.collect()
    simulated.reset()
    simulated.set_limit(mebibytes * MIB)
    given = {"stage": "auto", "device": "sim", "param_persistence_threshold": 0, "chunk_size": 70_000}
    return Pair(build, **given | settings)


@pytest.fixture
def on_sim(ranks):
    def run(function, *args):
        ranks(2, backend=simulated.BACKEND, prepare=simulated.install).run(_without_races, function, *args)

    return run


def _without_races(function, *args):
    try:
        function(*args)
        assert simulated.races() == []
    finally:
        simulated.reset()


def calls_in_a_step(pair, loss, step):
    before = sum(block.calls for block in pair.model)
    pair.train(1, loss, start=step)
    return sum(block.calls for block in pair.model) - before


def stays_on_the_device():
    loss = loss_on(16, [256] * 4)
    pair = on_card(1000, wide, recompute="auto").train(1, loss)
    assert calls_in_a_step(pair, loss, 1) == 20
    assert zero.memory_stats(pair.model)["host"]["total"]["peak"] == 0
    pair.check()


def test_with_room_for_all_nothing_visits_the_host_and_only_the_first_step_recomputes(on_sim):
    on_sim(stays_on_the_device)


def offloads_state(cards):
    pair = on_card(cards[rank()], heavy).train(4, loss_on(256, [4] * 4)).check()
    held = zero.memory_stats(pair.model)
    assert held["device"]["optimizer"]["current"] > 0
    assert (held["host"]["optimizer"]["current"] > 0) == (cards[rank()] == 20)


@pytest.mark.parametrize("cards", [(20, 20), (1000, 20)], ids=["small cards", "unequal cards"])
def test_state_that_is_larger_than_the_card_uses_the_host_for_the_rest(on_sim, cards):
    on_sim(offloads_state, cards)


def recomputes_some():
    loss = loss_on(16, [1024] * 3)
    pair = on_card(16, wide, recompute="auto").train(2, loss)
    assert 24 < calls_in_a_step(pair, loss, 2) < 36
    pair.check()


def test_activations_that_are_larger_than_the_card_are_recomputed_in_some_blocks(on_sim):
    on_sim(recomputes_some)


def survives_a_longer_batch():
    loss = loss_on(16, [64, 64, 64, 1024, 64])
    pair = on_card(16, wide, recompute="auto").train(3, loss)
    assert calls_in_a_step(pair, loss, 3) > 20
    assert calls_in_a_step(pair, loss, 4) == 20
    pair.check()


def test_a_longer_batch_is_recomputed_in_that_step_alone(on_sim):
    on_sim(survives_a_longer_batch)


def spills_state(precision):
    rows = 400 if precision else 200
    loss = loss_on(256, [4, 4, rows, rows])
    roomy = on_card(1000, heavy, precision=precision).train(4, loss).model.state_dict()
    pair = on_card(32, heavy, precision=precision).train(2, loss)
    assert zero.memory_stats(pair.model)["host"]["total"]["peak"] == 0
    pair.train(2, loss, start=2)
    assert zero.memory_stats(pair.model)["host"]["optimizer"]["peak"] > 0
    torch.testing.assert_close(pair.model.state_dict(), roomy, atol=1e-3 if precision else 2e-5, rtol=1e-4)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_state_leaves_the_device_for_a_batch_that_needs_its_room(on_sim, precision):
    on_sim(spills_state, precision)


def spills_the_state_of_whole_weights():
    loss = loss_on(256, [4, 4, 4, 250, 250])
    roomy = on_card(1000, heavy, param_persistence_threshold=100_000).train(5, loss).optimizer.state_dict()
    pair = on_card(42, heavy, param_persistence_threshold=100_000).train(3, loss)
    assert zero.memory_stats(pair.model)["host"]["total"]["peak"] == 0
    pair.train(2, loss, start=3)
    assert zero.memory_stats(pair.model)["host"]["optimizer"]["peak"] > 0
    torch.testing.assert_close(pair.optimizer.state_dict()["state"], roomy["state"], atol=2e-5, rtol=1e-3)


def test_the_state_of_weights_that_stay_whole_is_still_updated_after_it_has_left_the_device(on_sim):
    on_sim(spills_the_state_of_whole_weights)


def makes_room_for_a_teacher():
    loss = loss_on(256, [4] * 5)
    pair = on_card(32, heavy).train(3, loss)
    plain_teacher = seeded(heavy, 7).requires_grad_(False)
    teacher = zero.shard(seeded(heavy, 7).requires_grad_(False), stage="auto", device="sim", chunk_size=70_000)
    for step in (3, 4):
        torch.testing.assert_close(loss(teacher, step, 0).cpu(), loss(plain_teacher, step, 0))
        pair.train(1, loss, start=step)
    pair.check()


def test_a_second_model_fits_beside_one_that_has_filled_the_card(on_sim):
    on_sim(makes_room_for_a_teacher)


def builds_in_init():
    pair = on_card(20, lambda: nn.Linear(1, 1))
    pair.plain = seeded(heavy)
    pair.plain_optimizer = adamw(pair.plain.parameters())
    with zero.Init(stage="auto", device="sim", chunk_size=70_000):
        pair.model = seeded(heavy)
    pair.optimizer = zero.ZeroOptimizer(pair.model, adamw(pair.model.parameters()))
    assert_same_weights(pair.train(3, loss_on(256, [4] * 3)).model, pair.plain)
    assert "offload_optimizer='auto': chosen" in zero.explain(pair.model)


def test_an_optimizer_inherits_auto_from_init(on_sim):
    on_sim(builds_in_init)


def runs_out(settings, advice):
    pair = on_card(8, wide, **settings)
    with pytest.raises(torch.OutOfMemoryError, match=advice):
        pair.model(batch(0, 0, 1024, 16).to("sim"))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"stage": 2}, "Try stage='auto', recompute='auto'"), ({}, "Try recompute='auto'")],
    ids=["stage 2", "auto"],
)
def test_an_out_of_memory_error_names_the_next_setting(on_sim, settings, advice):
    on_sim(runs_out, settings, advice)


# On CPU ranks


def logs_once():
    with mock.patch.object(logging.getLogger("ignite_zero"), "warning") as warning:
        with zero.Init(stage="auto"):
            model = heavy()
        zero.ZeroOptimizer(model, adamw(model.parameters()))
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_rank_0_logs_the_choice_in_one_line(ranks):
    (line,), others = ranks(2).run(logs_once)
    assert "stage=3" in line and "\n" not in line
    assert others == []


def explains_a_slow_rank():
    pair = Pair(stage="auto", param_persistence_threshold=0)
    pair.model.register_forward_pre_hook(lambda *_: time.sleep(0.3 * rank()))
    pair.train(4).check()
    return zero.explain(pair.model)


def test_explain_gives_reasons_traffic_and_the_rank_that_was_waited_for(ranks):
    waiting, slow = ranks(2).run(explains_a_slow_rank)
    assert "stage=3: chosen." in waiting and "param_persistence_threshold=0: given." in waiting
    assert "gathered from other ranks" in waiting
    assert "waited most for rank 1" in waiting
    assert "waited most for" not in slow


def profiles_a_step():
    pair = Pair(wide, stage="auto", recompute=True, param_persistence_threshold=0, chunk_size=2200)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pair.train(1, loss_on(16, [4]))
    names = {event.name for event in profile.events()}
    assert {f"ignite_zero::{verb} 7" for verb in ("gather", "reduce", "recompute")} <= names
    assert "ignite_zero::wait at optimizer.step()" in names


def test_profiler_ranges_name_the_block_and_tell_waiting_from_transfers(ranks):
    ranks(2).run(profiles_a_step)


def counts_a_lasting_allocation_once():
    """cuBLAS allocates its workspaces in the first step, and keeps them."""
    loss = loss_on(16, [1024] * 3)
    pair = on_card(24, wide, recompute="auto")
    workspaces = []

    def allocate_once(*_):
        if not workspaces:
            workspaces.append(torch.empty(8 * MIB, dtype=torch.uint8, device="sim"))

    pair.model[0].register_forward_hook(allocate_once)
    pair.train(2, loss)
    assert calls_in_a_step(pair, loss, 2) < 34


def test_what_the_first_step_allocates_for_good_is_counted_once(on_sim):
    on_sim(counts_a_lasting_allocation_once)
