import itertools
import time
import warnings
from unittest import mock

import ignite.distributed as idist
import pytest
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import LinearCyclicalScheduler
from ignite.metrics import Accuracy, Loss

import ignite_zero as zero
from ignite_zero._comm.group import RankGroup
from tests.support.classifier import (
    Stream,
    all_samples,
    assert_trained_on,
    batches,
    criterion,
    make_model,
    plain_steps,
    sharded,
    singly,
    update_trainer,
    weights,
)
from tests.support.marks import every_stage, on_ranks
from tests.support.ranks import rank

KINDS = {"list": list, "stream": Stream, "mixed": lambda items: Stream(items) if rank() else items}


def joined_evaluator(model):
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(criterion)})
    zero.ZeroJoin(model).attach(evaluator)
    return evaluator


def exact_metrics(counts, model=None):
    """Return the metrics of one process on all ranks' data. ``counts`` has each rank's number of batches."""
    x, y = all_samples(counts)
    logits = (model or make_model())(x).detach()
    metrics = {"accuracy": (logits.argmax(1) == y).float().mean().item(), "loss": criterion(logits, y).item()}
    return pytest.approx(metrics, rel=1e-4)


def _evaluate(stage, kind, runs):
    model, _optimizer = sharded(stage)
    evaluator = joined_evaluator(model)
    results = []
    for counts in runs:
        state = evaluator.run(KINDS[kind](batches(counts[rank()])))
        results.append((state.iteration, dict(state.metrics)))
    return results


@every_stage
@pytest.mark.parametrize("kind", KINDS)
def test_an_evaluator_gives_the_exact_metric_on_uneven_data_run_after_run(ranks, stage, kind):
    runs = [(3, 2, 0), (0, 4, 1), (2, 2, 2), (0, 0, 1)]
    for number, results in enumerate(ranks(3).run(_evaluate, stage, kind, runs)):
        assert results == [(counts[number], exact_metrics(counts)) for counts in runs]


@on_ranks(2)
def test_an_uneven_evaluator_works_under_lockstep():
    model, optimizer = sharded(3, lockstep=True)
    trainer = make_trainer("by hand", model, optimizer)
    evaluator = joined_evaluator(model)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(3 * rank())))
    trainer.run(batches(3), max_epochs=2)
    *_, plain = plain_steps(singly(3) * 2, 2)
    assert evaluator.state.metrics == exact_metrics((0, 3), plain)


@on_ranks(2)
def test_a_rank_may_wait_longer_than_the_timeout_for_one_that_makes_progress():
    model, _optimizer = sharded(2, timeout=3)
    evaluator = joined_evaluator(model)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.25))
    assert evaluator.run(batches(14 * rank())).metrics == exact_metrics((0, 14))


@on_ranks(2)
def test_a_plain_model_can_be_joined():
    state = joined_evaluator(make_model()).run(batches(3 * rank()), max_epochs=2)
    assert state.epoch == 2
    assert state.metrics == exact_metrics((0, 3))


@on_ranks(2)
def test_a_run_without_data_on_any_rank_is_refused_and_the_next_one_works():
    evaluator = joined_evaluator(make_model())
    with pytest.raises(ValueError, match="zero size on every rank"):
        evaluator.run([])
    assert evaluator.run(batches(1 + rank())).metrics == exact_metrics((1, 2))


@on_ranks(2)
def test_max_iters_that_one_rank_cannot_reach_is_refused_on_every_rank():
    with pytest.raises(ValueError, match=r"max_iters cannot be reached on ranks \[0\]"):
        joined_evaluator(make_model()).run(batches(rank()), max_iters=3)
    assert joined_evaluator(make_model()).run(batches(1 + rank())).metrics == exact_metrics((1, 2))


def make_trainer(style, model, optimizer):
    if style == "update":
        return update_trainer(model, optimizer)

    def step(engine, batch):
        criterion(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    trainer = Engine(step) if style == "by hand" else create_supervised_trainer(model, optimizer, criterion)
    zero.ZeroJoin(model).attach(trainer)
    return trainer


def _train(stage, style, kind, counts, **arguments):
    model, optimizer = sharded(stage)
    trainer = make_trainer(style, model, optimizer)
    ends = []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: ends.append(idist.all_gather(trainer.state.iteration)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run(KINDS.get(kind, iter)(batches(counts[rank()])), **arguments)
    ours = [warning for warning in caught if "different numbers of training batches" in str(warning.message)]
    return [list(end) for end in ends], len(ours), weights(model)


@pytest.mark.sweep(14)
@every_stage
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["update", "stock", "by hand"])
def test_a_training_epoch_ends_when_the_first_rank_runs_out(ranks, stage, style, kind):
    for ends, warned, found in ranks(3).run(_train, stage, style, kind, (5, 2, 3), max_epochs=3):
        assert (ends, warned) == ([[2] * 3, [4] * 3, [6] * 3], 1)
        assert_trained_on(found, singly(2) * 3, 3)


@pytest.mark.parametrize("style", ["update", "stock", "by hand"])
@pytest.mark.parametrize(
    ("kind", "counts", "arguments", "order", "warnings"),
    [
        ("list", (3, 3), {"max_epochs": 2}, [0, 1, 2, 0, 1, 2], 0),
        ("stream", (3, 3), {"max_epochs": 2}, [0, 1, 2, 0, 1, 2], 0),
        ("stream", (1, 3), {"max_epochs": 2}, [0, 0], 1),
        ("list", (4, 2), {"max_iters": 5}, [0, 1, 0, 1, 0], 1),
        ("stream", (4, 2), {"max_iters": 5}, [0, 1, 0, 1, 0], 1),
        ("list", (5, 7), {"max_epochs": 2, "epoch_length": 2}, [0, 1, 2, 3], 0),
        ("iterator", (3, 9), {"max_epochs": 3, "epoch_length": 2}, [0, 1, 2], 1),
        ("iterator", (9, 3), {"max_iters": 8, "epoch_length": 2}, [0, 1, 2], 1),
    ],
)
def test_every_way_to_bound_a_run_trains_on_the_batches_that_all_ranks_have(
    ranks, style, kind, counts, arguments, order, warnings
):
    for _, warned, found in ranks(2).run(_train, 3, style, kind, counts, **arguments):
        assert warned == warnings
        assert_trained_on(found, [[index] for index in order], 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["update", "stock"])
def test_a_trainer_with_an_empty_rank_warns_and_does_nothing(ranks, style, kind):
    for ends, warned, found in ranks(2).run(_train, 3, style, kind, (0, 3), max_epochs=2):
        assert (ends, warned) == ([[0, 0]] * 2, 1)
        assert_trained_on(found, [], 2)


@on_ranks(2)
def test_a_trainer_can_run_on_and_run_anew():
    model, optimizer = sharded(3)
    trainer = update_trainer(model, optimizer)
    data = batches(2 + rank())
    with pytest.warns(UserWarning, match="different numbers"):
        trainer.run(data, max_epochs=1, epoch_length=len(data))
        trainer.run(data, max_epochs=3, epoch_length=len(data))
    trainer.run(batches(4))
    assert_trained_on(weights(model), singly(2) * 3 + singly(4), 2)


# (event, which of its firings), method, its argument
# An event, and the firing of it at which the stop is asked for.
MOMENTS = [
    ("STARTED", 1),
    ("EPOCH_STARTED", 2),
    ("GET_BATCH_STARTED", 2),
    ("GET_BATCH_COMPLETED", 2),
    ("ITERATION_STARTED", 2),
    ("ITERATION_COMPLETED", 2),
    ("ITERATION_COMPLETED", 3),
    ("EPOCH_COMPLETED", 1),
]
WAYS_TO_STOP = {
    "terminate": lambda engine: engine.terminate(),
    "terminate, skipping": lambda engine: engine.terminate(True),
    "terminate_epoch": lambda engine: engine.terminate_epoch(),
    "terminate_epoch, skipping": lambda engine: engine.terminate_epoch(True),
    "interrupt": lambda engine: engine.interrupt(),
}
STOPS = [
    (event, firing, way)
    for (event, firing), way in itertools.product(MOMENTS, WAYS_TO_STOP)
    if not (way.startswith("terminate_epoch") and event in ("STARTED", "EPOCH_STARTED"))  # Ignite refuses these.
]


def events_around_a_stop(engine, data, event, firing, way, asks):
    """Return every event of a run with a stop in it. They are listened to without handlers, which would add votes."""
    seen = []
    fire = engine._fire_event
    firings = itertools.count(1)

    def fire_and_note(name, **more):
        fire(name, **more)
        seen.append((name.name, engine.state.iteration))

    def stop_if_due():
        if next(firings) == firing:
            WAYS_TO_STOP[way](engine)

    engine._fire_event = fire_and_note
    if asks:
        engine.add_event_handler(Events[event], stop_if_due)
    engine.run(data, max_epochs=2)
    if way == "interrupt":
        engine.run(data, max_epochs=2)
    return [(name, iteration) for name, iteration in seen if name in Events.__members__]


@pytest.mark.sweep(24)
@pytest.mark.parametrize(("event", "firing", "way"), STOPS)
@pytest.mark.parametrize(("style", "kind"), [("update", "list"), ("by hand", "stream"), ("evaluator", "list")])
@on_ranks(2)
def test_a_stop_on_one_rank_gives_every_rank_the_events_of_a_plain_engine(style, kind, event, firing, way):
    model, optimizer = sharded(3)
    engine = joined_evaluator(model) if style == "evaluator" else make_trainer(style, model, optimizer)
    data = KINDS[kind](batches(3))
    found = events_around_a_stop(engine, data, event, firing, way, asks=rank() == 1)
    assert found == events_around_a_stop(Engine(lambda *_: None), data, event, firing, way, asks=True)
    assert joined_evaluator(model).run(batches(1)).iteration == 1  # The ranks are still in step.


@on_ranks(2)
def test_a_stop_at_an_event_that_fires_on_one_rank_only_stops_all():
    trainer = update_trainer(*sharded(3))
    trainer.add_event_handler(Events.DATALOADER_STOP_ITERATION, lambda: trainer.terminate())
    assert trainer.run(batches(2 + 3 * rank()), epoch_length=10).iteration == 2


@pytest.mark.parametrize(
    ("way", "computed"), [("terminate", False), ("terminate_epoch", True), ("terminate_epoch, skipping", False)]
)
@on_ranks(2)
def test_a_stop_reaches_a_rank_that_has_run_out(way, computed):
    model, _optimizer = sharded(3)
    evaluator = joined_evaluator(model)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=3), WAYS_TO_STOP[way])
    metrics = evaluator.run(batches(1 + 4 * rank())).metrics
    assert metrics == (exact_metrics((1, 3)) if computed else {})


@on_ranks(2)
def test_a_run_ends_with_the_first_rank_that_is_done():
    assert update_trainer(*sharded(2)).run(batches(2), max_epochs=1 + 2 * rank()).iteration == 2


@on_ranks(2)
def test_an_iteration_costs_one_vote():
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    trainer.add_event_handler(Events.ITERATION_STARTED, LinearCyclicalScheduler(optimizer, "lr", 0.1, 0.01, 10))
    with mock.patch.object(RankGroup, "vote", autospec=True, side_effect=RankGroup.vote) as vote:
        trainer.run(batches(10))
    labels = [call.args[1] for call in vote.call_args_list]
    assert labels.count("the end of an iteration") == 10 + 1  # The last ends the epoch.


@on_ranks(2)
def test_a_joined_engine_that_runs_on_one_rank_is_an_error_on_all():
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    evaluator = joined_evaluator(model)
    if rank() == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(2)))
    with pytest.raises(RuntimeError, match="rank 0 at the start of a run; rank 1 at the end of an epoch"):
        trainer.run(batches(2))


def test_an_optimizer_in_place_of_the_model_is_refused():
    with pytest.raises(TypeError, match="needs the model"):
        zero.ZeroJoin(sharded(2)[1])
