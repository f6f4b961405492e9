"""The step of an unknown optimizer is called once, and goes on with real tensors where stand-ins will not do."""

import functools
import gc
import itertools
import random
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.optimizers import Joint, Momentum, Normalised, kind_of
from tests.support.ranks import rank
from tests.support.truth import STAGES, TIGHT, Pair, assert_same_weights, batch, net_loss, seeded, sgd, small_net

pytestmark = pytest.mark.filterwarnings("ignore:.*saves no memory")


def counting(base):
    class CountsOutOfSight(base):
        """Its warm-up counts where no snapshot could put it back."""

        def __init__(self, parameters):
            super().__init__(parameters)
            self.next_count = itertools.count(1).__next__

        def factor(self, group):
            return super().factor(group) * self.next_count() / 3

    return CountsOutOfSight


@pytest.mark.parametrize(
    ("base", "stated"),
    [(Momentum, "auto"), (Normalised, "auto"), (Joint, "auto"), (Momentum, "elementwise"), (Normalised, "per_tensor")],
)
@on_ranks(2)
def test_step_is_called_once_for_each_step(base, stated):
    pair = Pair(small_net, counting(base), optimizer_sharding=stated, **TIGHT).train(3).check()
    assert pair.inner.next_count() == 4


class Late(Momentum):
    """In its second step it does something to the third parameter, after two have been updated on stand-ins."""

    def direction(self, velocity, parameter, group):
        if group["step"] >= 2 and parameter is group["params"][2]:
            return self.habit(velocity, parameter, group)
        return velocity


class ReadsAnUpdatedWeight(Late):
    def habit(self, velocity, parameter, group):
        return velocity * group["params"][0].norm().item()


class MixesTwoWeights(Late):
    def habit(self, velocity, parameter, group):
        return velocity + group["params"][1]


class EditsAViewOfATemporary(Late):
    def habit(self, velocity, parameter, group):
        doubled = velocity * 2
        alias = doubled.detach()
        doubled[0].zero_()
        return alias


class TransposesInPlace(Late):
    def habit(self, velocity, parameter, group):
        return velocity.clone().t_()


class GoesThroughNumPy(Late):
    def habit(self, velocity, parameter, group):
        return torch.from_numpy(velocity.numpy() * 2)


class TakesAnAddress(Late):
    def habit(self, velocity, parameter, group):
        assert parameter.data_ptr() != parameter.grad.data_ptr()
        return velocity


class AssignsOtherData(Late):
    def habit(self, velocity, parameter, group):
        parameter.data = torch.eye(16)
        return velocity


class ReplacesAGradient(Late):
    def habit(self, velocity, parameter, group):
        parameter.grad = torch.eye(16)
        return velocity


class FailsInTheMiddleOfAList(Late):
    def habit(self, velocity, parameter, group):
        total = torch.zeros(16, 16)
        torch._foreach_add_([velocity, total], [parameter.grad, parameter.grad])
        return total


class KeepsATensorInAnAttribute(Late):
    last = 0

    def habit(self, velocity, parameter, group):
        direction = velocity + self.last
        self.last = velocity * 0.5
        return direction


class KeepsATensorInAClosure(Late):
    def habit(self, velocity, parameter, group):
        earlier = getattr(self, "recall", lambda: 0)()
        kept = velocity.clone()
        self.recall = lambda: kept
        return velocity + earlier


class CatchesEverything(Late):
    def habit(self, velocity, parameter, group):
        try:
            return torch.linalg.qr(velocity + torch.eye(16)).Q
        except BaseException:
            return velocity


class DecaysAFrozenWeightOnce(Late):
    def habit(self, velocity, parameter, group):
        if group["step"] == 2:
            group["params"][-1].mul_(0.5)
        return velocity / velocity.norm()


def last_bias_frozen():
    model = small_net()
    model.last.bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("make", Late.__subclasses__())
@on_ranks(2, stages=[2, 3])
def test_a_step_goes_on_with_real_tensors(settings, make):
    pair = Pair(last_bias_frozen, make, **settings).train(1)
    assert kind_of(pair) == "recorded"
    with pytest.warns(UserWarning, match=f"{make.__name__}.*saves no memory.*optimizer_sharding"):
        pair.train(1, start=1)
    torch.testing.assert_close(pair.model.layers[0].weight.grad.clone(), pair.plain.layers[0].weight.grad)
    assert kind_of(pair.train(2, start=2).check()) == "replicated"


@pytest.mark.parametrize(
    ("make", "stated", "stage"),
    [(ReadsAnUpdatedWeight, "auto", 2), (ReadsAnUpdatedWeight, "auto", 3), (Normalised, "per_tensor", 2)],
)
@on_ranks(2)
def test_under_precision_the_step_works_on_the_masters(make, stated, stage):
    settings = STAGES[stage] | {"precision": "bf16", "optimizer_sharding": stated}
    masters = seeded(small_net)
    plain_optimizer = make(masters.parameters())
    model = seeded(small_net)
    optimizer = zero.ZeroOptimizer(model, make(model.parameters()), **settings)
    for step in range(3):
        net_loss(model, step, rank()).backward()
        for master, parameter in zip(masters.parameters(), model.parameters()):
            master.grad = parameter.grad.clone()
        plain_optimizer.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, masters)


class Flattens(Momentum):
    def direction(self, velocity, parameter, group):
        return velocity / (1 + parameter.reshape(-1)[1].abs())


@on_ranks(2, stages=[3])
def test_a_weight_in_another_memory_order_goes_on_too(settings):
    def build():
        return nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)

    def loss(model, step, of_rank):
        return model(batch(step, of_rank, 1, 2, 4, 4)).square().mean()

    Pair(build, Flattens, **settings).train(2, loss).check()


class DrawsANumber(Momentum):
    def factor(self, group):
        return self.random.random()


class DrawsATensor(Momentum):
    def direction(self, velocity, parameter, group):
        return velocity * torch.tensor([self.random.random() for _ in range(parameter.shape[-1])])


class DrawsWhetherToReadValues(Momentum):
    def direction(self, velocity, parameter, group):
        return velocity / velocity.norm() if self.random.random() < 0.2 else velocity


@pytest.mark.parametrize("seeds", [(0, 1), (1, 0)])
@pytest.mark.parametrize("make", [DrawsANumber, DrawsATensor, DrawsWhetherToReadValues])
@on_ranks(2)
def test_an_optimizer_that_draws_differently_on_each_rank_takes_the_steps_of_rank_0(make, seeds):
    pair = Pair(small_net, make, timeout=20, **TIGHT)
    pair.plain_optimizer.random = random.Random(seeds[0])
    pair.inner.random = random.Random(seeds[rank()])
    pair.train(3).check()


@on_ranks(2, stages=[2])
def test_a_thread_that_draws_during_the_step_changes_nothing_and_gets_new_numbers(settings):
    drawn = []

    class Overlapped(Momentum):
        def factor(self, group):
            if rank() == 1:
                loader = threading.Thread(target=lambda: drawn.extend([random.random(), torch.rand(()).item()]))
                loader.start()
                loader.join()
            return 1

    pair = Pair(small_net, Overlapped, timeout=20, **settings).train(3).check()
    assert kind_of(pair) == "recorded"
    assert len(set(drawn)) == len(drawn)


class Unreadable(list):
    def __iter__(self):
        raise AssertionError("the step has gone through the data set")


def lamb(parameters):
    return pytest.importorskip("pytorch_optimizer").Lamb(parameters)


@pytest.mark.parametrize(
    ("make", "stated"),
    [(Momentum, "auto"), (Joint, "auto"), (lamb, "auto"), (Momentum, "elementwise"), (Normalised, "per_tensor")],
)
def test_a_step_goes_through_neither_the_heap_nor_what_the_optimizer_holds(make, stated):
    pair = Pair(small_net, make, optimizer_sharding=stated, **TIGHT)
    pair.inner.data = Unreadable()
    search = mock.Mock(side_effect=AssertionError("the step has searched the heap"))
    with mock.patch.multiple(gc, get_objects=search, get_referrers=search, collect=search):
        pair.train(3)
    pair.check()


class LeavesGarbage(Momentum):
    def direction(self, velocity, parameter, group):
        cycle = [velocity * 2]
        cycle.append(cycle)
        return cycle[0]


def test_tensors_in_a_reference_cycle_do_not_cost_the_sharding():
    assert kind_of(Pair(small_net, LeavesGarbage, **TIGHT).train(2).check()) == "recorded"


@pytest.mark.parametrize(
    ("base", "stated"), [(Momentum, "auto"), (Joint, "auto"), (Momentum, "elementwise"), (Normalised, "per_tensor")]
)
@on_ranks(2)
def test_gradients_that_the_step_clears_are_gone(base, stated):
    class Clears(base):
        def step(self, closure=None):
            super().step()
            self.zero_grad()

    pair = Pair(small_net, Clears, optimizer_sharding=stated, **TIGHT)
    for step in range(3):
        pair.backward(step)
        pair.step()
        assert pair.model.last.weight.grad is None
    pair.check()


class Slow(nn.Parameter):
    pass


class ByClass(Momentum):
    def direction(self, velocity, parameter, group):
        assert isinstance(parameter, nn.Parameter)
        return velocity / 10 if isinstance(parameter, Slow) else velocity


def test_a_stand_in_has_the_class_of_its_parameter():
    def build():
        model = small_net()
        model.last.weight = Slow(model.last.weight.data)
        return model

    assert kind_of(Pair(build, ByClass, **TIGHT).train(2).check()) == "recorded"


def halving_the_gradients(parameters):
    optimizer = sgd(parameters)
    original = optimizer.step

    @functools.wraps(original)
    def step():
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.mul_(0.5)
        original()

    optimizer.step = step
    return optimizer


@on_ranks(2, stages=[3])
def test_a_step_that_was_replaced_on_the_object_is_taken(settings):
    pair = Pair(small_net, halving_the_gradients, **settings).train(3).check()
    assert kind_of(pair) == "recorded"


def test_a_step_that_is_replaced_after_wrapping_raises():
    pair = Pair(small_net, sgd)
    pair.inner.step = lambda: None
    with pytest.raises(RuntimeError, match="step.*replaced.*before"):
        pair.train(1)


def test_a_known_step_inside_a_decorator_is_not_known():
    counts = itertools.count()

    def counted(step):
        @functools.wraps(step)
        def wrapper(self):
            next(counts)
            step(self)

        wrapper.hooked = False
        return wrapper

    make = type("Counted", (torch.optim.SGD,), {"step": counted(torch.optim.SGD.step)})
    Pair(small_net, make, **TIGHT).train(2).check()
    assert next(counts) == 4  # two steps on each side


def test_a_schedulers_wrapper_leaves_a_known_step_known():
    def make(parameters):
        optimizer = sgd(parameters)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return optimizer

    assert kind_of(Pair(small_net, make)) == "elementwise"


class KeepsViewsOfTheWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.views = [parameter.data for parameter in self.param_groups[0]["params"]]

    def step(self, closure=None):
        for view, parameter in zip(self.views, self.param_groups[0]["params"]):
            view.sub_(parameter.grad, alpha=0.1)


@on_ranks(2, stages=[2, 3])
def test_an_update_through_a_kept_view_is_refused(settings):
    with pytest.raises(ValueError, match="KeepsViewsOfTheWeights changes .* through a tensor"):
        Pair(small_net, KeepsViewsOfTheWeights, **settings).train(2).check()


class Penalises(Momentum):
    def penalty(self):
        return sum(parameter.square().sum() for parameter in self.param_groups[0]["params"])


def test_a_backward_through_a_methods_result_raises():
    pair = Pair(small_net, Penalises, **TIGHT)
    penalty = pair.optimizer.penalty()
    torch.testing.assert_close(penalty, pair.plain_optimizer.penalty())
    with pytest.raises(ValueError, match=r"Penalises.penalty\(\) has no gradient"):
        penalty.backward()


def test_skip_nonfinite_is_not_inherited_from_another_optimizer():
    model = seeded(small_net)
    first = zero.ZeroOptimizer(model, sgd(model.first.parameters()), skip_nonfinite=True)
    second = zero.ZeroOptimizer(model, sgd(model.last.parameters()))
    (net_loss(model, 0, 0) * torch.nan).backward()
    first.step()
    second.step()
    assert model.first.weight.isfinite().all()
    assert model.last.weight.isnan().all()
