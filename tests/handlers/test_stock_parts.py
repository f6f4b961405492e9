"""Ignite's own trainers and handlers, unchanged, around a sharded model."""

import ignite.distributed as idist
import pytest
import torch
import torch.distributed as dist
from ignite.contrib.engines import common
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import EarlyStopping, EMAHandler, FastaiLRFinder, LRScheduler, TerminateOnNan, TimeLimit
from ignite.handlers import tensorboard_logger as board
from ignite.metrics import Loss

import ignite_zero as zero
from tests.support.classifier import (
    assert_trained_on,
    batches,
    criterion,
    labelled_batch,
    make_model,
    make_optimizer,
    plain_steps,
    sharded,
    singly,
    update_trainer,
    weights,
)
from tests.support.logs import ignoring, read_events
from tests.support.marks import every_stage, on_ranks
from tests.support.ranks import rank

both_trainers = pytest.mark.parametrize("stock", [False, True], ids=["ZeroUpdate", "stock trainer"])


def make_trainer(stock, model, optimizer, join=True):
    if not stock:
        return update_trainer(model, optimizer)
    trainer = create_supervised_trainer(model, optimizer, criterion)
    if join:
        zero.ZeroJoin(model).attach(trainer)
    return trainer


def _supervised(stage, scaled):
    model, optimizer = sharded(stage)
    options = {"amp_mode": "amp", "scaler": torch.amp.GradScaler("cpu")} if scaled else {}
    data = batches(6)
    if scaled and rank() == 1:
        data[2] = (data[2][0] * torch.nan, data[2][1])
    with ignoring(".*CUDA is not available"):
        create_supervised_trainer(model, optimizer, criterion, gradient_accumulation_steps=2, **options).run(data)
    return weights(model), options["scaler"].get_scale() if scaled else None


@every_stage
def test_create_supervised_trainer_accumulates_to_the_plain_weights(ranks, stage):
    for found, _ in ranks(2).run(_supervised, stage, False):
        assert_trained_on(found, [[0, 1], [2, 3], [4, 5]], 2)


@every_stage
def test_create_supervised_trainer_with_a_grad_scaler_skips_on_all_ranks(ranks, stage):
    for found, scale in ranks(2).run(_supervised, stage, True):
        assert scale == 2.0**15
        assert_trained_on(found, [[0, 1], [4, 5]], 2)


def _stop(stage, stock, reason):
    model, optimizer = sharded(stage)
    trainer = make_trainer(stock, model, optimizer)
    data = batches(4)
    if reason == "TerminateOnNan":
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
        data[2] = (data[2][0] * (torch.nan if rank() == 1 else 1), data[2][1])
    elif reason == "TimeLimit":
        limit = TimeLimit(1000)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, limit)
        if rank() == 1:  # This rank's clock runs out first.
            trainer.add_event_handler(Events.ITERATION_STARTED(once=6), lambda: setattr(limit, "start_time", 0))
    else:
        evaluator = create_supervised_evaluator(model, {"loss": Loss(criterion)})
        zero.ZeroJoin(model).attach(evaluator)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(1 + rank())))
        if rank() == 0:
            evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(1, lambda _: -trainer.state.epoch, trainer))
    return trainer.run(data, max_epochs=5).iteration


@pytest.mark.sweep(9)
@every_stage
@both_trainers
@pytest.mark.parametrize(("reason", "iteration"), [("TerminateOnNan", 3), ("TimeLimit", 6), ("EarlyStopping", 8)])
def test_all_ranks_stop_at_the_same_iteration(ranks, stage, stock, reason, iteration):
    assert ranks(2).run(_stop, stage, stock, reason) == [iteration] * 2


def _ema(stage, stock):
    model, optimizer = sharded(stage)
    trainer = make_trainer(stock, model, optimizer, join=False)
    ema = EMAHandler(model, momentum=0.25)
    ema.attach(trainer)
    trainer.run(batches(4))
    held = zero.memory_stats(ema.ema_model)["device"]["weights"]["current"] if stage == 3 else None
    return weights(ema.ema_model), ema.ema_model(labelled_batch(0, 0)[0]), held


@every_stage
@both_trainers
def test_ema_handler_keeps_the_plain_average(ranks, stage, stock):
    average = make_model().requires_grad_(False)
    for model in plain_steps(singly(4), 2):
        for mean, parameter in zip(average.parameters(), model.parameters()):
            mean.lerp_(parameter.detach(), 0.25)
    for found, output, held in ranks(2).run(_ema, stage, stock):
        torch.testing.assert_close(found, dict(average.state_dict()))
        torch.testing.assert_close(output, average(labelled_batch(0, 0)[0]))
        assert stage < 3 or 0 < held < 0.75 * sum(parameter.nbytes for parameter in average.parameters())


def find_rate(trainer, model, optimizer, data):
    finder = FastaiLRFinder()
    to_save = {"model": model, "optimizer": optimizer}
    with (
        ignoring("Run completed without loss diverging"),
        finder.attach(trainer, to_save, start_lr=0.01, end_lr=1.0) as finding,
    ):
        finding.run(data)
    return finder.get_results()["loss"]


def _find_then_train(stage, stock, steps_before):
    model, optimizer = sharded(stage)
    if steps_before:
        make_trainer(stock, model, optimizer, join=False).run(batches(steps_before))
    trainer = make_trainer(stock, model, optimizer, join=False)
    losses = find_rate(trainer, model, optimizer, batches(5))
    trainer.run(batches(3))
    return losses, weights(model)


@every_stage
@both_trainers
@pytest.mark.parametrize("steps_before", [0, 2])
def test_lr_finder_restores_model_and_optimizer(ranks, stage, stock, steps_before):
    model = make_model()
    whole = [tuple(map(torch.cat, zip(labelled_batch(0, index), labelled_batch(1, index)))) for index in range(5)]
    optimizer = make_optimizer(model)
    if steps_before:
        create_supervised_trainer(model, optimizer, criterion).run(whole[:steps_before])
    expected = find_rate(create_supervised_trainer(model, optimizer, criterion), model, optimizer, whole)
    for losses, found in ranks(2).run(_find_then_train, stage, stock, steps_before):
        assert [loss / 2 for loss in losses] == pytest.approx(expected, rel=1e-4)  # The finder sums over the ranks.
        assert_trained_on(found, singly(steps_before) + singly(3), 2)


def _simulate(stage):
    model, optimizer = sharded(stage)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    values = []
    for _ in range(2):
        values.append(LRScheduler.simulate_values(3, scheduler))
        update_trainer(model, optimizer).run(batches(2))
    return values, weights(model)


@every_stage
def test_simulate_values_restores_the_optimizer(ranks, stage):
    plain = torch.optim.lr_scheduler.ExponentialLR(make_optimizer(make_model()), 0.5)
    for values, found in ranks(2).run(_simulate, stage):
        assert values == [LRScheduler.simulate_values(3, plain)] * 2
        assert_trained_on(found, singly(2) * 2, 2)


def _log_weights(stage, stock, folder, join):
    model, optimizer = sharded(stage)
    trainer = make_trainer(stock, model, optimizer, join)
    if rank() == 1:
        return trainer.run(batches(3)).iteration
    with board.TensorboardLogger(log_dir=folder) as logger:
        for kind in ("WeightsScalar", "WeightsHist", "GradsScalar", "GradsHist"):
            logger.attach(trainer, getattr(board, f"{kind}Handler")(model), Events.ITERATION_COMPLETED)
        return trainer.run(batches(3)).iteration


@every_stage
@both_trainers
def test_tensorboard_handlers_on_rank_0_log_true_values(ranks, stage, stock, tmp_path):
    ranks(2).run(_log_weights, stage, stock, tmp_path, join=True)
    scalars, histograms, _ = read_events(tmp_path)
    for step, model in enumerate(plain_steps(singly(3), 2), 1):
        for name, parameter in model.named_parameters():
            name = name.replace(".", "/")
            for kind, tensor in {"weights": parameter.detach(), "grads": parameter.grad}.items():
                assert scalars[f"{kind}_norm/{name}"][step] == pytest.approx(tensor.norm().item(), rel=1e-4)
                histogram = histograms[f"{kind}/{name}"][step]
                assert histogram.num == tensor.numel()
                assert histogram.max == pytest.approx(tensor.max().item(), abs=1e-5)


def _log_gradients_that_the_others_have_cleared(stage, folder):
    model, optimizer = sharded(stage)
    trainer = make_trainer(True, model, optimizer, join=False)
    with board.TensorboardLogger(log_dir=folder / str(rank())) as logger:
        if rank() == 0:
            logger.attach(trainer, board.GradsScalarHandler(model), Events.ITERATION_COMPLETED(once=1))
        with pytest.raises(RuntimeError, match="ZeroStatsHandler"):
            trainer.run(batches(2))


@every_stage
def test_without_zero_join_a_read_of_cleared_gradients_names_the_cure(ranks, stage, tmp_path):
    ranks(2).run(_log_gradients_that_the_others_have_cleared, stage, tmp_path)
    assert read_events(tmp_path / "0")[0] == {}


def _common_handlers(stage, stock, folder):
    model, optimizer = sharded(stage)
    trainer = make_trainer(stock, model, optimizer, join=False)
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    common.setup_common_training_handlers(
        trainer, to_save=to_save, save_every_iters=2, output_path=folder, output_names=["loss"], log_every_iters=1
    )
    trainer.run(batches(5))
    dist.barrier()


@every_stage
@both_trainers
def test_setup_common_training_handlers_saves_whole_checkpoints(ranks, stage, stock, tmp_path):
    ranks(2).run(_common_handlers, stage, stock, str(tmp_path))
    saved = torch.load(tmp_path / "training_checkpoint_4.pt", weights_only=True)
    model = make_model()
    optimizer = make_optimizer(model)
    trainer = Engine(lambda *_: None)
    for name, target in {"model": model, "optimizer": optimizer, "trainer": trainer}.items():
        target.load_state_dict(saved[name])
    assert trainer.state.iteration == 4
    # A further step shows that the momentum is whole too.
    create_supervised_trainer(model, optimizer, criterion).run(
        [tuple(map(torch.cat, zip(labelled_batch(0, 4), labelled_batch(1, 4))))]
    )
    assert_trained_on(weights(model), singly(5), 2)


@every_stage
@on_ranks(2)
def test_auto_model_is_refused_either_way_round(stage):
    wrapped = idist.auto_model(make_model())
    with pytest.raises((TypeError, ValueError), match="auto_model"):
        zero.ZeroOptimizer(wrapped, make_optimizer(wrapped), stage=stage)
    model, _optimizer = sharded(stage)
    with pytest.raises((TypeError, ValueError, RuntimeError), match="auto_model"):
        idist.auto_model(model)
