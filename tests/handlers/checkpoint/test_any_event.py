"""A trainer with all of Ignite's stateful handlers at once, saved at each kind of event."""

import contextlib
import time
import warnings

import pytest
import torch
from ignite import handlers
from ignite.engine import Engine, Events
from ignite.metrics import EpochMetric, RunningAverage
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import ignite_zero as zero
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import Crash, crash, listing
from tests.support.logs import no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import rank

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|not defined in the engine.state)")


class Run:
    """The validation never improves, so the rate is cut and the run is stopped early, after epoch 4 of 9."""

    def __init__(self, folder, patience=4):
        torch.manual_seed(0)
        self.model = model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Linear(16, 1))
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        optimizer, other = (torch.optim.SGD([group], 0.01, 0.9) for group in groups)
        optimizer, other = (zero.ZeroOptimizer(model, inner, stage=3, **SHARD_ALL) for inner in (optimizer, other))
        self.trainer = trainer = Engine(lambda engine, x: engine.state.weight * model(x).square().mean())
        for wrapped in (optimizer, other):
            zero.ZeroUpdate(wrapped).attach(trainer)
        restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=2, T_mult=2)
        rate = handlers.create_lr_scheduler_with_warmup(restarts, 0.001, 3)
        trainer.add_event_handler(Events.ITERATION_STARTED, rate)
        trainer.state.weight = 1.0
        weight = handlers.LambdaStateScheduler(lambda count: 0.9**count, "weight")
        weight.attach(trainer, Events.EPOCH_COMPLETED)
        rows = EpochMetric(lambda losses, _: losses.sum().item(), lambda loss: (loss.expand(5000), loss.expand(5000)))
        running = RunningAverage(output_transform=float)
        for name, metric in {"rows": rows, "running": running}.items():
            metric.attach(trainer, name)
        evaluator = Engine(lambda engine, _: engine.state.metrics.update(score=1.0))
        plateau = handlers.ReduceLROnPlateauScheduler(other, "score", patience=1, factor=0.5)
        stopper = handlers.EarlyStopping(patience, lambda engine: engine.state.metrics["score"], trainer)
        for handler in (plateau, stopper):
            evaluator.add_event_handler(Events.COMPLETED, handler)
        trainer.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        self.reports = []
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.reports.append(dict(trainer.state.metrics)))
        small = {"rate": rate, "weight": weight, "rows": rows, "running": running, "plateau": plateau, "stop": stopper}
        to_save = {"model": model, "optimizers": [optimizer, other], "trainer": trainer, **small}
        self.checkpoint = zero.Checkpoint(to_save, folder)
        torch.manual_seed(rank())
        self.loader = DataLoader(torch.randn(6, 4), 2, shuffle=True)

    def finish(self):
        with contextlib.suppress(Crash), no_warnings():
            self.checkpoint.resume()
            self.trainer.run(self.loader, max_epochs=9)
        weights = {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}
        return weights, self.trainer.state.iteration, self.trainer.state.epoch


EVENTS = {
    "started": Events.STARTED,
    "epoch started": Events.EPOCH_STARTED(once=3),
    "batch started": Events.GET_BATCH_STARTED(once=5),
    "batch completed": Events.GET_BATCH_COMPLETED(once=5),
    "iteration started": Events.ITERATION_STARTED(once=7),
    "backward": zero.ZeroEvents.BACKWARD_COMPLETED(once=5),
    "step": zero.ZeroEvents.STEP_COMPLETED(once=6),
    "iteration": Events.ITERATION_COMPLETED(once=11),
    "epoch": Events.EPOCH_COMPLETED(once=3),
    "the epoch that stops": Events.EPOCH_COMPLETED(once=4),
    "completed": Events.COMPLETED,
}


def assert_resumes(folder, event):
    whole = Run(folder / "whole")
    truth = whole.finish()
    assert truth[1:] == (12, 4)
    first = Run(folder / "cut")
    first.trainer.register_events(first.checkpoint.SAVED_CHECKPOINT)
    first.trainer.add_event_handler(event, first.checkpoint)
    first.trainer.add_event_handler(first.checkpoint.SAVED_CHECKPOINT, crash)
    first.finish()
    assert len(listing(folder / "cut")) == 1
    second = Run(folder / "cut")
    assert second.finish() == truth
    assert first.reports + second.reports == whole.reports


@pytest.mark.parametrize("name", EVENTS)
def test_a_save_at_any_event_resumes_exactly(name, tmp_path):
    assert_resumes(tmp_path, EVENTS[name])


@pytest.mark.parametrize("name", ["iteration started", "step", "epoch", "the epoch that stops"])
@on_ranks(2)
def test_a_save_at_any_event_resumes_exactly_on_two_ranks(name, tmp_path):
    assert_resumes(tmp_path, EVENTS[name])


def test_a_checkpoint_at_the_events_that_fire_again_saves_what_was_loaded(tmp_path):
    for stop in (5, 8, None):
        run = Run(tmp_path / "cut")
        saves = Events.STARTED | Events.EPOCH_STARTED | Events.ITERATION_COMPLETED(once=5)
        run.trainer.add_event_handler(saves, run.checkpoint)
        if stop:
            run.trainer.add_event_handler(Events.ITERATION_STARTED(once=[stop + 1, 6]), crash)
        result = run.finish()
    assert result == Run(tmp_path / "whole").finish()


def test_more_patience_lets_a_stopped_run_go_on(tmp_path):
    run = Run(tmp_path / "cut")
    run.checkpoint.attach(run.trainer)
    run.finish()
    assert Run(tmp_path / "cut", patience=5).finish() == Run(tmp_path / "whole", patience=5).finish()


@pytest.mark.parametrize("attached", [False, True])
def test_handlers_after_the_checkpoint_are_in_it(attached, tmp_path):
    model = nn.Linear(1, 1)
    trainer = Engine(lambda *_: None)
    saves = []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    checkpoint = zero.Checkpoint({"optimizer": optimizer, "trainer": trainer}, lambda state, _: saves.append(state))
    if attached:
        checkpoint.attach(trainer)
    else:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run([0])
    assert [state["optimizer"]["param_groups"][0]["lr"] for state in saves] == ([0.5] if attached else [1.0, 0.5])
    assert (
        any("'optimizer', so the checkpoint is written again" in str(warning.message) for warning in caught) != attached
    )


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


LATER_HANDLERS = {
    "a validation that draws a seed": lambda trainer, counter: Engine(lambda *_: None).run(DataLoader(range(2))),
    "a key of the trainer": lambda trainer, counter: setattr(trainer.state, "heat", trainer.state.heat / 2),
    "an object of the user's": lambda trainer, counter: setattr(counter, "count", counter.count + 1),
}


@pytest.mark.filterwarnings("ignore:.*written again")
@pytest.mark.parametrize("name", LATER_HANDLERS)
def test_a_run_resumes_exactly_whatever_a_handler_after_the_checkpoint_changes(name, tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        seen = []
        counter = Counter()
        trainer = Engine(lambda engine, batch: seen.append((batch.tolist(), engine.state.heat, counter.count)))
        trainer.state.heat = 1.0
        trainer.state_dict_user_keys.append("heat")
        checkpoint = zero.Checkpoint({"trainer": trainer, "counter": counter}, folder)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, LATER_HANDLERS[name], counter)
        checkpoint.resume()
        trainer.run(DataLoader(range(8), 2, shuffle=True), max_epochs=epochs)
        return seen

    assert run(tmp_path / "cut", 1) + run(tmp_path / "cut", 2) == run(tmp_path / "whole", 2)


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.ITERATION_STARTED(once=2)], ids=["last", "postponed"])
def test_ignites_profilers_count_a_save_that_runs_after_the_handlers(event, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def save_slowly(state, filename):
        clock[0] += 1000

    trainer = Engine(lambda *_: None)
    zero.Checkpoint({"trainer": trainer}, save_slowly).attach(trainer, event)
    by_handler = handlers.HandlersTimeProfiler()
    by_event = handlers.BasicTimeProfiler()
    by_handler.attach(trainer)
    by_event.attach(trainer)
    trainer.run(range(3))
    assert [round(row[2], -3) for row in by_handler.get_results() if row[0] == "Total"] == [1000]
    assert round(by_event.get_results()["event_handlers_stats"]["total_time"].item(), -3) == 1000
