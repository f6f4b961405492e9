"""What an optimizer adds to torch's base class, and what users do to one, works as in plain PyTorch."""

import collections
import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist

import ignite_zero as zero
from tests.support.checkpoints import resumed, save_pair
from tests.support.marks import both_savers, on_ranks
from tests.support.optimizers import Joint, Momentum, Normalised, kind_for, kind_of, state_bytes
from tests.support.ranks import rank, world
from tests.support.truth import STAGES, TIGHT, Net, Pair, adamw, net_loss, seeded, sgd, small_net

BASES = (Momentum, Normalised, Joint)  # one of each kind

pytestmark = pytest.mark.filterwarnings("ignore:.*saves no memory")
every_base = pytest.mark.parametrize("base", BASES)


def with_habit(habit, base):
    """Return an optimizer class that is ``base`` with the methods of ``habit``."""
    return type(f"{habit.__name__}{base.__name__}", (habit, base), {})


class KeepsMore:
    """A count under a key of its own, another in an attribute, narrow state, and a queue made from the weights."""

    dtype = torch.bfloat16

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state["k"] = torch.tensor([2])
        self.count = 0
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(mask=parameter > 0, queue=collections.deque([parameter.detach().clone()], 2))
            self.state[parameter]["shape"] = parameter.shape

    def factor(self, group):
        self.count += 1
        return super().factor(group) * 3 / (self.count + self.state["k"].add_(1).item())

    def direction(self, velocity, parameter, group):
        state = self.state[parameter]
        state["queue"].append(parameter.grad.clone())
        return super().direction(velocity.float(), parameter, group) * state["mask"] + state["queue"][0]

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.count = saved["count"]
        for state in (self.state[parameter] for parameter in self.param_groups[0]["params"]):
            state.update(velocity=state["velocity"].bfloat16(), mask=state["mask"].bool())
            state["queue"] = collections.deque(state["queue"], 2)


class Narrow(Momentum):
    """It leaves the load to torch, which would widen its state."""

    dtype = torch.bfloat16


class SavesOtherValues(Momentum):
    def state_dict(self):
        packed = super().state_dict()
        return packed | {"state": {key: {"twice": 2 * entry["velocity"]} for key, entry in packed["state"].items()}}

    def load_state_dict(self, saved):
        state = {key: {"velocity": entry["twice"].clone().div_(2)} for key, entry in saved["state"].items()}
        super().load_state_dict(saved | {"state": state})


@pytest.mark.parametrize(("base", "kind"), list(zip(BASES, ["recorded", "per_tensor", "replicated"])))
@on_ranks(2)
def test_state_of_an_optimizers_own_survives_checkpoints(base, kind, tmp_path):
    make = with_habit(KeepsMore, base)
    first = Pair(small_net, make, **kind_for(make), **TIGHT).train(2)
    second = Pair(small_net, make, **kind_for(make), **STAGES[1])
    pair = resumed(first, second, tmp_path / "first", "sharded").train(2, start=2)
    assert kind_of(pair.check(atol=1e-3, state=False)) == kind
    ours = pair.optimizer.state_dict()
    theirs = pair.plain_optimizer.state_dict()
    assert ours["count"] == pair.optimizer.count == 4
    assert ours["state"]["k"] == pair.optimizer.state["k"] == 6
    torch.testing.assert_close(ours["state"], theirs["state"], atol=1e-2, rtol=2e-2)

    model = small_net()
    plain = make(model.parameters())
    zero.Checkpoint.load_objects({"model": model, "optimizer": plain}, save_pair(pair, tmp_path / "second", "sharded"))
    torch.testing.assert_close(plain.state_dict()["state"], ours["state"], atol=0, rtol=0)


@both_savers
@pytest.mark.parametrize(("make", "atol"), [(Narrow, 1e-2), (SavesOtherValues, 2e-5)])
@on_ranks(2)
def test_state_in_another_dtype_or_form_survives_checkpoints(make, atol, kind, tmp_path):
    first = Pair(small_net, make, **TIGHT).train(2)
    resumed(first, Pair(small_net, make, **STAGES[2]), tmp_path, kind).train(2, start=2).check(atol=atol)


def test_a_state_without_the_additions_loads_with_a_warning():
    pair = Pair(small_net, with_habit(KeepsMore, Momentum)).train(2)
    state = {key: value for key, value in pair.optimizer.state_dict().items() if key != "count"}
    with pytest.warns(UserWarning, match="lacks .'count'"):
        pair.optimizer.load_state_dict(state)
    pair.train(1).check(atol=1e-3, state=False)


def test_narrow_state_from_before_the_wrapping_stays_narrow():
    model = small_net()
    optimizer = Narrow(model.parameters())
    net_loss(model, 0, 0).backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    torch.testing.assert_close(zero.ZeroOptimizer(model, optimizer, **TIGHT).state_dict()["state"], before["state"])


def test_a_file_cannot_name_any_class():
    pair = Pair(small_net, Momentum).train(1)
    state = pair.optimizer.state_dict()
    state["state"][0]["velocity"] = {"__ignite_zero_type__": "torch.nn.parameter.UninitializedParameter", "parts": {}}
    with pytest.raises(ValueError, match="UninitializedParameter.*add_safe_globals"):
        pair.optimizer.load_state_dict(state)
    pair.train(1).check()


class LooksAhead:
    """Is trained at one point and evaluated at another."""

    ahead = False

    @torch.no_grad()
    def look(self, ahead):
        if ahead == self.ahead:
            return
        for parameter in self.param_groups[0]["params"]:
            for name in self.state[parameter].keys() & {"velocity", "exp_avg"}:
                parameter.add_(self.state[parameter][name], alpha=0.5 if ahead else -0.5)
        self.ahead = ahead

    def rate(self):
        return self.param_groups[0]["lr"]

    def total(self):
        return sum(tensor.norm() for state in self.state.values() for tensor in state.values()).item()


@pytest.mark.parametrize("base", [*BASES, torch.optim.AdamW])
@on_ranks(2, stages=[2, 3])
def test_methods_of_an_optimizers_own_work_on_its_tensors(settings, base):
    make = with_habit(LooksAhead, base)
    if base is torch.optim.AdamW:
        make = functools.partial(make, eps=1e-4)
    pair = Pair(small_net, make, **kind_for(make), **settings).train(2)
    kind = kind_of(pair)
    if rank() == 0:  # It uses no tensors, so it needs no other rank.
        assert pair.optimizer.rate() == pair.plain_optimizer.rate()
    pair.both(lambda _, optimizer: optimizer.look(True))
    pair.check()
    torch.testing.assert_close(*pair.both(lambda _, optimizer: optimizer.total()), rtol=1e-4, atol=0)
    pair.inner.look(False)
    pair.plain_optimizer.look(ahead=False)
    assert kind_of(pair.train(1).check()) == kind
    pair.optimizer.destroy()
    assert "look" not in vars(pair.inner)


class UsesTheLoss:
    def step(self, closure):
        self.loss = float(closure())
        super().step()

    def factor(self, group):
        return super().factor(group) * self.loss


class Probes(Momentum):
    def step(self, closure=None):
        self.param_groups[0]["params"][0].data.mul_(0.5)
        if closure:
            closure()
        super().step()


def step_with_closure(model, optimizer):
    """Take a step whose closure has this rank's loss, or for a plain optimizer the mean over all ranks."""
    of_ranks = [rank()] if isinstance(optimizer, zero.ZeroOptimizer) else range(world())

    def closure():
        optimizer.zero_grad()
        loss = sum(net_loss(model, 0, of_rank) for of_rank in of_ranks) / len(of_ranks)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)


@every_base
@on_ranks(2, stages=[3])
def test_a_closure_gives_the_mean_loss(settings, base):
    make = with_habit(UsesTheLoss, base)
    pair = Pair(small_net, make, **kind_for(make), **settings)
    for _ in range(2):
        pair.both(step_with_closure)
    pair.check()


@on_ranks(2, stages=[3])
def test_a_closure_at_other_weights_is_refused_and_changes_nothing(settings):
    pair = Pair(small_net, Probes, **settings)
    with pytest.raises(ValueError, match="Probes calls its closure again, or at other weights"):
        step_with_closure(pair.model, pair.optimizer)
    pair.train(2).check()


def two_groups(model):
    return [{"params": model.first.parameters(), "lr": 0.01}, {"params": model.layers.parameters()}]


@pytest.mark.parametrize("make", [sgd, Normalised])
@on_ranks(2, stages=[1, 3])
def test_the_groups_may_be_edited_and_the_state_reset_between_steps(settings, make):
    def members(optimizer, index):
        return optimizer.param_groups[index]["params"]

    def replace_the_groups(model, optimizer):
        optimizer.param_groups = [group | {"lr": 0.02} for group in optimizer.param_groups]

    def drop_the_first_weight(model, optimizer):
        members(optimizer, 0).pop(0)

    edits_in_turn = [
        replace_the_groups,
        lambda model, optimizer: members(optimizer, 0).append(members(optimizer, 1).pop(0)),
        lambda model, optimizer: members(optimizer, 1).extend(model.last.parameters()),
        drop_the_first_weight,
        lambda model, optimizer: members(optimizer, 1).insert(0, model.first.weight),
        lambda model, optimizer: optimizer.state.__delitem__(model.last.bias),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: setattr(optimizer, "state", collections.defaultdict(dict)),
    ]
    pair = Pair(small_net, make, two_groups, **kind_for(make), **settings).train(2)
    for edit in edits_in_turn:
        pair.both(edit)
        pair.both(lambda model, _: model.zero_grad())
        pair.train(1).check(state=edit is not drop_the_first_weight)


@on_ranks(2, stages=[1, 3])
def test_a_new_parameter_that_is_appended_to_a_group_is_refused(settings):
    pair = Pair(small_net, Normalised, two_groups, **kind_for(Normalised), **settings).train(1)
    pair.optimizer.param_groups[0]["params"].append(torch.nn.Parameter(torch.ones(2)))
    with pytest.raises(ValueError, match="add_param_group"):
        pair.optimizer.step()


@on_ranks(2, stages=[3])
def test_a_group_that_is_added_gets_its_own_set_up(settings):
    class Marks(Momentum):
        def add_param_group(self, group):
            super().add_param_group(group)
            for parameter in self.param_groups[-1]["params"]:
                self.state[parameter]["velocity"] = parameter.detach() / 2

    pair = Pair(small_net, Marks, lambda model: model.first.parameters(), **settings).train(1)
    pair.both(lambda model, optimizer: optimizer.add_param_group({"params": model.last.parameters()}))
    pair.train(2).check()


CHANGES = {
    "a load": lambda pair: pair.optimizer.load_state_dict(pair.plain_optimizer.state_dict()),
    "a reset": lambda pair: pair.optimizer.state.clear(),
    "a parameter fewer": lambda pair: pair.optimizer.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(2, stages=[2])
def test_a_change_on_one_rank_raises(settings, change):
    pair = Pair(small_net, **settings).train(1)
    if rank() == 0:
        CHANGES[change](pair)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        pair.optimizer.state_dict()
    with pytest.raises(ValueError, match="load_state_dict"):
        pair.optimizer.step()


@on_ranks(2, stages=[3])
def test_other_ranks_get_a_consolidated_state_from_a_rank_that_is_busy(settings):
    pair = Pair(small_net, **settings).train(1)
    pair.optimizer.consolidate_state_dict(to=1)
    if rank() == 0:
        pair.check()
    dist.barrier()
    pair.train(1).check()


class ChecksFirst(Momentum):
    def step(self, closure=None):
        if not all(
            parameter.grad.isfinite().all()
            for parameter in self.param_groups[0]["params"]
            if parameter.grad is not None
        ):
            raise FloatingPointError
        super().step()


class MustBeStarted(Momentum):
    started = False

    def step(self, closure=None):
        assert self.started
        super().step()


@on_ranks(1, 2, stages=[3])
def test_a_step_that_raises_on_its_gradients_changes_nothing(settings):
    pair = Pair(small_net, ChecksFirst, **settings)
    net_loss(pair.model, 0, 0).backward()
    pair.model.last.weight.grad.fill_(torch.inf)
    with pytest.raises(FloatingPointError):
        pair.optimizer.step()
    pair.train(2).check()


@on_ranks(1, 2, stages=[3])
def test_a_first_step_that_raises_at_once_does_not_cost_the_sharding(settings):
    pair = Pair(small_net, MustBeStarted, **settings)
    with pytest.raises(AssertionError):
        pair.optimizer.step()
    pair.both(lambda _, optimizer: setattr(optimizer, "started", True))
    assert kind_of(pair.train(2).check()) == "recorded"


def test_a_replicated_optimizer_is_called_once_for_each_step():
    calls = []
    pair = Pair(
        small_net, type("Logs", (Probes,), {"factor": lambda *_: calls.append(1) or 1}), optimizer_sharding="replicated"
    )
    pair.train(2).check()
    assert len(calls) == 4  # on both sides
    with pytest.raises(ValueError, match="Logs calls its closure again, or at other weights"):
        pair.optimizer.step(lambda: 1.0)


def test_a_half_taken_step_is_named_until_a_load():
    pair = Pair(small_net, ChecksFirst, optimizer_sharding="per_tensor", **TIGHT).train(1)
    pair.model.first.weight.grad.fill_(torch.inf)
    with pytest.raises(FloatingPointError):
        pair.optimizer.step()
    for use in (pair.optimizer.step, pair.optimizer.state_dict):
        with pytest.raises(RuntimeError, match="half taken: FloatingPointError.*load_state_dict"):
            use()
    pair.model.load_state_dict(pair.plain.state_dict())
    pair.optimizer.load_state_dict(pair.plain_optimizer.state_dict())
    pair.train(1).check()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("clear", [False, True])
def test_a_gradient_cannot_be_differentiated(stage, clear):
    pair = Pair(small_net, **STAGES[stage] | {"max_live_parameters": None})
    pair.both(lambda model, _: net_loss(model, 0, 0).backward(create_graph=True))
    pair.both(lambda model, optimizer: (torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()))
    pair.check()
    penalty = pair.model.last.weight.grad.square().sum()
    if clear:
        pair.optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="create_graph"):
        penalty.backward()


def test_a_compiled_step_gives_the_plain_result():
    pair = Pair(small_net, **TIGHT)
    pair.optimizer.step = torch.compile(pair.optimizer.step, backend="eager")
    pair.train().check()


def test_two_optimizers_that_clip_apart_are_warned_of():
    model = seeded(small_net)
    first = zero.ZeroOptimizer(model, adamw(model.first.parameters()), max_grad_norm=1.0)
    with pytest.warns(UserWarning, match="max_grad_norm.*clip_grad_norm_"):
        zero.ZeroOptimizer(model, adamw(model.last.parameters()), max_grad_norm=1.0)
    assert first.grad_norm is None


def wide():
    return Net(4, 128)


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@on_ranks(2)
def test_8_bit_state_stays_8_bit_and_is_sharded(tmp_path, library):
    import bitsandbytes
    import torchao.optim

    make = functools.partial({"bitsandbytes": bitsandbytes, "torchao": torchao}[library].optim.AdamW8bit, eps=1e-4)
    settings = {"chunk_size": 20_000, "param_persistence_threshold": 0}
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():  # torchao would compile for a minute
        warnings.filterwarnings("error", ".*AdamW8bit")
        pair = Pair(wide, make, stage=3, **settings).train(2)
        for stage, kind in ((3, "sharded"), (2, "disk")):
            pair = resumed(pair, Pair(wide, make, stage=stage, **settings), tmp_path / kind, kind)
            pair.train(1, start=stage).check(state=False)
            per_parameter = state_bytes(pair.model) / sum(parameter.numel() for parameter in pair.plain.parameters())
            assert 0.95 < per_parameter < 1.25, per_parameter
        model = wide()
        plain = make(model.parameters())
        zero.Checkpoint.load_objects(
            {"model": model, "optimizer": plain}, save_pair(pair, tmp_path / "plain", "sharded")
        )
        pair.plain = model
        pair.plain_optimizer = plain
        pair.train(1).check(state=False)


@pytest.mark.parametrize("make", [adamw, *BASES])
def test_a_quantised_weight_may_stay_in_the_groups(make):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        model = small_net()
        quantize_(model.layers, Int8WeightOnlyConfig())
        return model

    pair = Pair(build, make, **kind_for(make), **TIGHT).train(2)
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.train(1)
    torch.testing.assert_close(pair.optimizer.state_dict()["state"], pair.plain_optimizer.state_dict()["state"])
