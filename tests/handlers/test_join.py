import time
import warnings

import ignite.distributed as idist
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import LinearCyclicalScheduler
from ignite.metrics import Accuracy, Loss

import ignite_zero as zero
from ignite_zero._comm.group import RankGroup
from tests.support.classifier import (
    Stream,
    assert_trained_on,
    batches,
    criterion,
    labelled_batch,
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
    x, y = map(
        torch.cat,
        zip(*(labelled_batch(of_rank, index) for of_rank, count in enumerate(counts) for index in range(count))),
    )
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


def _evaluate_in_lockstep():
    model, optimizer = sharded(3, lockstep=True)
    trainer = make_trainer("by hand", model, optimizer)
    evaluator = joined_evaluator(model)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(3 * rank())))
    trainer.run(batches(3), max_epochs=2)
    return evaluator.state.metrics


def test_an_uneven_evaluator_works_under_lockstep(ranks):
    *_, trained = plain_steps(singly(3) * 2, 2)
    assert ranks(2).run(_evaluate_in_lockstep) == [exact_metrics((0, 3), trained)] * 2


def _evaluate_slowly():
    model, _optimizer = sharded(2, timeout=3)
    evaluator = joined_evaluator(model)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.25))
    return evaluator.run(batches(14 * rank())).metrics


def test_a_rank_may_wait_longer_than_the_timeout_for_one_that_makes_progress(ranks):
    assert ranks(2).run(_evaluate_slowly) == [exact_metrics((0, 14))] * 2


def _evaluate_plain_model_twice_over():
    state = joined_evaluator(make_model()).run(batches(3 * rank()), max_epochs=2)
    return state.epoch, state.metrics


def test_a_plain_model_can_be_joined(ranks):
    assert ranks(2).run(_evaluate_plain_model_twice_over) == [(2, exact_metrics((0, 3)))] * 2


@on_ranks(2)
def test_runs_that_cannot_start_are_refused_on_every_rank():
    evaluator = joined_evaluator(make_model())
    with pytest.raises(ValueError, match="zero size on every rank"):
        evaluator.run([])
    with pytest.raises(ValueError, match=r"max_iters cannot be reached on ranks \[0\]"):
        joined_evaluator(make_model()).run(batches(rank()), max_iters=3)
    assert evaluator.run(batches(1 + rank())).metrics == exact_metrics((1, 2))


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
def test_ways_to_bound_a_run(ranks, style, kind, counts, arguments, order, warnings):
    for _, warned, found in ranks(2).run(_train, 3, style, kind, counts, **arguments):
        assert warned == warnings
        assert_trained_on(found, [[index] for index in order], 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["update", "stock"])
def test_a_trainer_with_an_empty_rank_warns_and_does_nothing(ranks, style, kind):
    for ends, warned, found in ranks(2).run(_train, 3, style, kind, (0, 3), max_epochs=2):
        assert (ends, warned) == ([[0, 0]] * 2, 1)
        assert_trained_on(found, [], 2)


def _train_on():
    model, optimizer = sharded(3)
    trainer = update_trainer(model, optimizer)
    data = batches(2 + rank())
    with pytest.warns(UserWarning, match="different numbers"):
        trainer.run(data, max_epochs=1, epoch_length=len(data))
        trainer.run(data, max_epochs=3, epoch_length=len(data))
    trainer.run(batches(4))
    return weights(model)


def test_a_trainer_can_run_on_and_run_anew(ranks):
    for found in ranks(2).run(_train_on):
        assert_trained_on(found, singly(2) * 3 + singly(4), 2)


# (event, which of its firings), method, its argument
STOPS = [
    ((event, count), method, argument)
    for event, count in [
        ("STARTED", 1),
        ("EPOCH_STARTED", 2),
        ("GET_BATCH_STARTED", 2),
        ("GET_BATCH_COMPLETED", 2),
        ("ITERATION_STARTED", 2),
        ("ITERATION_COMPLETED", 2),
        ("ITERATION_COMPLETED", 3),
        ("EPOCH_COMPLETED", 1),
    ]
    for method, argument in [
        ("terminate", ()),
        ("terminate", (True,)),
        ("terminate_epoch", ()),
        ("terminate_epoch", (True,)),
        ("interrupt", ()),
    ]
    if not (method == "terminate_epoch" and event in ("STARTED", "EPOCH_STARTED"))  # Ignite refuses these.
]


def _events_around(engine, data, stop, asks):
    """Every event of a run with a stop in it. They are listened to without handlers, which would add votes."""
    (event, count), method, argument = stop
    seen = []
    firings = iter(range(1, 99))
    fire = engine._fire_event
    engine._fire_event = lambda name, **more: (fire(name, **more), seen.append((name.name, engine.state.iteration)))
    if asks:
        engine.add_event_handler(Events[event], lambda: next(firings) == count and getattr(engine, method)(*argument))
    engine.run(data, max_epochs=2)
    if method == "interrupt":
        engine.run(data, max_epochs=2)
    return [(name, iteration) for name, iteration in seen if name in Events.__members__]


@pytest.mark.parametrize(("style", "kind"), [("update", "list"), ("by hand", "stream"), ("evaluator", "list")])
@on_ranks(2)
def test_a_stop_on_one_rank_gives_every_rank_the_events_of_a_plain_engine(style, kind):
    model, optimizer = sharded(3)
    for stop in STOPS:
        engine = joined_evaluator(model) if style == "evaluator" else make_trainer(style, model, optimizer)
        found = _events_around(engine, KINDS[kind](batches(3)), stop, asks=rank() == 1)
        assert found == _events_around(Engine(lambda *_: None), KINDS[kind](batches(3)), stop, asks=True), stop


def _stop_when_the_data_restarts():
    trainer = update_trainer(*sharded(3))
    trainer.add_event_handler(Events.DATALOADER_STOP_ITERATION, lambda: trainer.terminate())
    return trainer.run(batches(2 + 3 * rank()), epoch_length=10).iteration


def test_a_stop_at_an_event_that_fires_on_one_rank_only(ranks):
    assert ranks(2).run(_stop_when_the_data_restarts) == [2, 2]


def _stop_an_uneven_evaluator(method, argument):
    model, _optimizer = sharded(3)
    evaluator = joined_evaluator(model)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: getattr(evaluator, method)(*argument))
    return evaluator.run(batches(1 + 4 * rank())).metrics


@pytest.mark.parametrize(
    ("method", "argument", "computed"),
    [("terminate", (), False), ("terminate_epoch", (), True), ("terminate_epoch", (True,), False)],
)
def test_a_stop_reaches_a_rank_that_has_run_out(ranks, method, argument, computed):
    expected = exact_metrics((1, 3)) if computed else {}
    assert ranks(2).run(_stop_an_uneven_evaluator, method, argument) == [expected] * 2


def _different_numbers_of_epochs():
    return update_trainer(*sharded(2)).run(batches(2), max_epochs=1 + 2 * rank()).iteration


def test_a_run_ends_with_the_first_rank_that_is_done(ranks):
    assert ranks(2).run(_different_numbers_of_epochs) == [2, 2]


def _votes_per_iteration():
    labels = []
    vote = RankGroup.vote
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    trainer.add_event_handler(Events.ITERATION_STARTED, LinearCyclicalScheduler(optimizer, "lr", 0.1, 0.01, 10))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RankGroup, "vote", lambda team, label, *rest: (labels.append(label), vote(team, label, *rest))[1])
        trainer.run(batches(10))
    return labels.count("the end of an iteration")


def test_an_iteration_costs_one_vote(ranks):
    assert ranks(2).run(_votes_per_iteration) == [10 + 1] * 2  # The last ends the epoch.


@on_ranks(2)
def test_a_joined_engine_that_runs_on_one_rank_is_an_error_on_all():
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    evaluator = joined_evaluator(model)
    if rank() == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(2)))
    with pytest.raises(RuntimeError, match="rank 0 at the start of a run; rank 1 at the end of an epoch"):
        trainer.run(batches(2))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="needs the model"):
        zero.ZeroJoin(sharded(2)[1])
