"""Schedulers, reports and best-model handlers around a save and a resume."""

import contextlib

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EMAHandler, ExpStateScheduler, LRScheduler, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseHandler
from ignite.handlers.ema_handler import EMAWarmUp
from ignite.metrics import Average, EpochMetric, Precision, RunningAverage

import ignite_zero as zero
from tests.support.awkward import build, token_batch
from tests.support.checkpoints import Crash, engine_at, listing, save
from tests.support.logs import no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|not defined in the engine.state)")


def training(accumulation_steps=1):
    model, optimizer = build(stage=3)
    trainer = Engine(lambda engine, step: model(token_batch(step, rank(), world())))
    zero.ZeroUpdate(optimizer, accumulation_steps).attach(trainer)
    return trainer, optimizer, {"model": model, "optimizer": optimizer, "trainer": trainer}


def run(trainer, to_save, folder, crash_at):
    """Three epochs of four batches, or as far as the one save at ``crash_at``."""

    def save_and_crash():
        checkpoint(trainer)
        raise Crash

    checkpoint = zero.Checkpoint(to_save, folder)
    if crash_at:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=crash_at), save_and_crash)
    checkpoint.resume()
    with contextlib.suppress(Crash):
        trainer.run(range(4), max_epochs=3)


def with_handlers_at_the_epochs_start(folder, crash_at=None):
    trainer, optimizer, to_save = training()
    rate = LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    other = ExpStateScheduler(1.0, 0.1, "alpha")
    mean = Average()
    seen = []
    trainer.add_event_handler(Events.EPOCH_STARTED, rate)
    other.attach(trainer, Events.EPOCH_STARTED)
    mean.attach(trainer, "loss")
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED,
        lambda: seen.append((optimizer.param_groups[0]["lr"], trainer.state.alpha, trainer.state.metrics["loss"])),
    )
    run(trainer, to_save | {"rate": rate, "other": other, "mean": mean}, folder, crash_at)
    return seen


@on_ranks(1, 2)
def test_a_resume_in_mid_epoch_does_not_step_or_reset_twice(tmp_path):
    first = with_handlers_at_the_epochs_start(tmp_path / "cut", crash_at=6)
    assert first + with_handlers_at_the_epochs_start(tmp_path / "cut") == with_handlers_at_the_epochs_start(
        tmp_path / "b"
    )


def with_running_state(folder, crash_at=None):
    trainer, _, to_save = training()
    running = RunningAverage(output_transform=float)
    ema = EMAHandler(to_save["model"], 0.1, 0.9, warmup_iters=5)
    running.attach(trainer, "loss", usage="running_batch_wise")
    ema.attach(trainer)
    trainer.state_dict_user_keys.append("heat")
    trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer.state, "heat", 1.0))
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(trainer.state, "heat", trainer.state.heat / 2))
    with torch.serialization.safe_globals([EMAWarmUp]):
        more = {"running": running, "ema": ema.ema_model, "warm-up": ema.momentum_scheduler}
        run(trainer, to_save | more, folder, crash_at)
    return trainer.state.metrics["loss"], trainer.state.heat, ema.ema_model.state_dict()["mix.weight"].tolist()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("crash_at", [6, 8])
def test_running_metrics_user_keys_and_an_average_go_on(crash_at, tmp_path):
    with_running_state(tmp_path / "cut", crash_at)
    assert with_running_state(tmp_path / "cut") == with_running_state(tmp_path / "whole")


def with_metrics_that_are_not_listed(folder, crash_at=None):
    trainer, _, to_save = training()
    seen = []

    def classes(_):
        labels = token_batch(trainer.state.iteration, rank(), world()).flatten() % 2
        return labels.roll(1), labels

    metrics = {
        "mean": Average(),
        "running": RunningAverage(output_transform=float),
        "rows": EpochMetric(lambda guesses, labels: (guesses * labels).sum().item(), classes),
        "twice the precision": 2 * Precision(classes),
    }
    for name, metric in metrics.items():
        metric.attach(trainer, name)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(dict(trainer.state.metrics)))
    with no_warnings():
        run(trainer, to_save, folder, crash_at)
    return seen


@pytest.mark.parametrize("crash_at", [6, 8], ids=["mid-epoch", "last iteration"])
@on_ranks(2)
def test_the_trainers_metrics_go_on_though_they_are_not_in_to_save(crash_at, tmp_path):
    first = with_metrics_that_are_not_listed(tmp_path / "cut", crash_at)
    assert first + with_metrics_that_are_not_listed(tmp_path / "cut") == with_metrics_that_are_not_listed(
        tmp_path / "b"
    )


def test_a_metric_starts_afresh_at_another_world_size(ranks, tmp_path):
    ranks(2).run(with_handlers_at_the_epochs_start, tmp_path, crash_at=6)
    with pytest.warns(UserWarning, match="its metrics"):
        assert [rate for rate, *_ in with_handlers_at_the_epochs_start(tmp_path)] == [0.005, 0.0025]


class LogsLastItem(BaseHandler):
    def __init__(self, items):
        self.items = items

    def __call__(self, engine):
        engine.logger.info(self.items[-1])


def with_handlers_at_the_epochs_end(folder, crash_at=None):
    trainer, optimizer, to_save = training()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    reports = []
    sizes = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: sizes.append(1))
    if rank() == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, LogsLastItem(sizes))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: reports.append(f"{trainer.state.output:.6f}"))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    run(trainer, to_save | {"scheduler": scheduler}, folder, crash_at)
    return reports, optimizer.param_groups[0]["lr"]


@on_ranks(2)
def test_a_logger_that_misses_the_epochs_results_stops_no_other_handler(tmp_path):
    with_handlers_at_the_epochs_end(tmp_path / "cut", crash_at=4)
    with pytest.warns(UserWarning, match="IndexError") if rank() == 0 else contextlib.nullcontext():
        resumed = with_handlers_at_the_epochs_end(tmp_path / "cut")
    assert resumed == with_handlers_at_the_epochs_end(tmp_path / "whole")


@pytest.mark.parametrize("event", [Events.INTERRUPT, Events.ITERATION_COMPLETED(once=1)])
def test_a_run_that_is_interrupted_inside_a_window_is_saved(event, tmp_path):
    trainer, _, to_save = training(accumulation_steps=4)
    trainer.add_event_handler(event, zero.Checkpoint(to_save, tmp_path))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.interrupt())
    with no_warnings():
        trainer.run(range(8))
    assert listing(tmp_path) == ["checkpoint_2.pt"]


def test_an_evaluators_score_goes_with_the_weights_that_earned_it(tmp_path):
    trainer, _, to_save = training(accumulation_steps=4)
    evaluator = Engine(lambda engine, step: to_save["model"](token_batch(step)).item())
    best = zero.Checkpoint(to_save, tmp_path, score_function=lambda engine: engine.state.output)
    evaluator.add_event_handler(Events.COMPLETED, best)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=6), lambda: evaluator.run([0]))
    with no_warnings():
        trainer.run(range(8))
    score = evaluator.state.output
    zero.Checkpoint.load_objects({"model": to_save["model"]}, best.last_checkpoint)
    assert evaluator.run([0]).output == score


def test_a_best_model_from_after_the_last_checkpoint_is_remembered(tmp_path):
    def handlers():
        model = build()[0]
        best = zero.Checkpoint({"model": model}, tmp_path, score_name="score", filename_pattern="best.pt")
        return best, zero.Checkpoint({"model": model, "best": best}, tmp_path)

    best, last = handlers()
    save(best, 1, score=0.5)
    save(last, 1)
    save(best, 2, score=0.9)
    kept = (tmp_path / "best.pt").read_bytes()
    best, last = handlers()
    last.resume()
    save(best, 2, score=0.6)
    assert (tmp_path / "best.pt").read_bytes() == kept


def test_ignites_plateau_scheduler_is_saved_without_its_method(tmp_path):
    def objects():
        optimizer = build(stage=2)[1]
        return {"optimizer": optimizer, "plateau": ReduceLROnPlateauScheduler(optimizer, "loss", patience=1)}

    first = objects()
    second = objects()
    for _ in range(2):
        first["plateau"](engine_at(1, loss=1.0))
    with no_warnings():
        zero.Checkpoint.load_objects(second, save(zero.Checkpoint(first, tmp_path), 1))
    second["plateau"](engine_at(2, loss=1.0))
    assert second["optimizer"].param_groups[0]["lr"] == pytest.approx(0.001)
