import collections
import dataclasses
import weakref

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events, create_supervised_trainer
from ignite.handlers import DiskSaver

import ignite_zero as zero
from ignite_zero import ZeroEvents
from tests.support.classifier import (
    Stream,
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
from tests.support.marks import every_stage
from tests.support.memory import collector_off
from tests.support.ranks import rank

# Five batches in windows of three.
WINDOWS = {
    "sized": (list, {"max_epochs": 2}, [[0, 1, 2], [3, 4]] * 2),
    "unknown length": (Stream, {"max_epochs": 2}, [[0, 1, 2], [3, 4]] * 2),
    "max_iters": (list, {"max_iters": 7}, [[0, 1, 2], [3, 4], [0, 1]]),
    "max_iters, unknown length": (Stream, {"max_iters": 9}, [[0, 1, 2], [3, 4], [0, 1, 2], [3]]),
    "carried over": (list, {"max_epochs": 2, "epoch_length": 4}, [[0, 1, 2], [3], [4, 0, 1], [2]]),
}


def _accumulate(stage, case):
    kind, arguments, _ = WINDOWS[case]
    model, optimizer = sharded(stage)
    trainer = update_trainer(model, optimizer, 3)
    return trainer.run(kind(batches(5)), **arguments).zero_steps, weights(model)


@every_stage
@pytest.mark.parametrize("case", WINDOWS)
def test_a_short_window_is_weighted_by_its_length(ranks, stage, case):
    for steps, found in ranks(2).run(_accumulate, stage, case):
        assert steps == len(WINDOWS[case][2])
        assert_trained_on(found, WINDOWS[case][2], 2)


@pytest.mark.parametrize("case", WINDOWS)
def test_windows_are_weighted_without_a_process_group(case):
    assert_trained_on(_accumulate(3, case)[1], WINDOWS[case][2], 1)


def _stop_inside_a_window(stage, method):
    model, optimizer = sharded(stage)
    trainer = update_trainer(model, optimizer, 3)
    if rank() == 1:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: getattr(trainer, method)())
    trainer.run(batches(4), max_epochs=2)
    assert not optimizer._core.in_window
    return weights(model)


@every_stage
@pytest.mark.parametrize(
    ("method", "windows"), [("terminate", [[0, 1]]), ("terminate_epoch", [[0, 1], [0, 1, 2], [3]])]
)
def test_a_stop_closes_the_window(ranks, stage, method, windows):
    for found in ranks(2).run(_stop_inside_a_window, stage, method):
        assert_trained_on(found, windows, 2)


def _uneven_loss(model, batch, of_rank):
    """Only rank 0 uses the first parameter."""
    hidden = model[0](batch[0]) if of_rank == 0 else batch[0].repeat(1, 3)[:, :16]
    return criterion(model[1:](hidden), batch[1])


def _end_a_window_with_a_layer_unused(stage):
    model, optimizer = sharded(stage)
    trainer = Engine(lambda engine, batch: _uneven_loss(model, batch, rank()))
    zero.ZeroUpdate(optimizer, 3).attach(trainer)
    trainer.run(Stream(batches(2)), max_epochs=2)
    return weights(model)


@every_stage
def test_a_window_ends_without_notice_when_one_rank_alone_used_the_first_parameter(ranks, stage):
    model = make_model()
    optimizer = make_optimizer(model)
    for _ in range(2):
        optimizer.zero_grad()
        losses = [
            _uneven_loss(model, labelled_batch(of_rank, index), of_rank) for of_rank in (0, 1) for index in (0, 1)
        ]
        torch.stack(losses).mean().backward()
        optimizer.step()
    for found in ranks(2).run(_end_a_window_with_a_layer_unused, stage):
        torch.testing.assert_close(found, dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def test_events_come_before_handlers_that_were_added_earlier():
    model, optimizer = sharded(2)
    trainer = Engine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    seen = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(f"end {optimizer._core.in_window}"))
    zero.ZeroUpdate(optimizer, 2).attach(trainer)
    for event in ZeroEvents:
        trainer.add_event_handler(event, lambda: seen.append(trainer.last_event_name.name))
    trainer.run(batches(3))
    closing = ["BACKWARD_COMPLETED", "STEP_COMPLETED", "end False"]
    assert seen == ["BACKWARD_COMPLETED", "end True", *closing, *closing]


def test_filters_count_the_event_itself_and_start_again_with_a_new_run():
    trainer = update_trainer(*sharded(2), 2)
    steps = []
    backwards = []
    trainer.add_event_handler(ZeroEvents.STEP_COMPLETED(every=2), lambda: steps.append(trainer.state.iteration))
    trainer.add_event_handler(ZeroEvents.BACKWARD_COMPLETED(once=3), lambda: backwards.append(trainer.state.iteration))
    trainer.run(batches(10))
    trainer.run(batches(10))
    assert (steps, backwards) == ([4, 8, 4, 8], [3, 3])


def _overflow(stage):
    model, optimizer = sharded(stage, precision="fp16", loss_scale=64)

    def loss(engine, batch):
        poison = torch.inf if (rank(), engine.state.iteration) == (1, 3) else 1.0
        return criterion(model(batch[0]).float(), batch[1]) * poison

    trainer = Engine(loss)
    seen = []
    zero.ZeroUpdate(optimizer, 2).attach(trainer)
    for event in (ZeroEvents.STEP_COMPLETED, ZeroEvents.STEP_SKIPPED):
        trainer.add_event_handler(event, lambda: seen.append(trainer.last_event_name.name))
    trainer.run(Stream(batches(5)))
    resumed = update_trainer(model, optimizer, 2)
    resumed.load_state_dict(trainer.state_dict())
    return seen, (resumed.state.zero_steps, resumed.state.zero_skipped_steps), weights(model)


@every_stage
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, stage):
    *_, expected = plain_steps([[0, 1], [4]], 2)
    for seen, counts, found in ranks(2).run(_overflow, stage):
        assert (seen, counts) == (["STEP_COMPLETED", "STEP_SKIPPED", "STEP_COMPLETED"], (2, 1))
        torch.testing.assert_close(found, dict(expected.state_dict()), rtol=0, atol=5e-4)


def _clip(stage):
    model, optimizer = sharded(stage, max_grad_norm=0.05)
    update_trainer(model, optimizer, 3).run(Stream(batches(2)))
    return weights(model)


@every_stage
def test_clipping_sees_the_mean_over_the_window(ranks, stage):
    start = make_model()
    (unclipped,) = plain_steps([[0, 1]], 2)
    assert torch.nn.utils.clip_grad_norm_(unclipped.parameters(), 0.05) > 0.1
    for name, parameter in unclipped.named_parameters():
        start.get_parameter(name).grad = parameter.grad
    make_optimizer(start).step()
    for found in ranks(2).run(_clip, stage):
        torch.testing.assert_close(found, dict(start.state_dict()))


@pytest.mark.parametrize(("iteration", "expected"), [(10, [13, 14]), (8, [10, 13, 14]), (7, [10, 13, 14])])
def test_windows_line_up_after_a_resume(iteration, expected):
    trainer = update_trainer(*sharded(2), 3)
    closed = []
    trainer.add_event_handler(ZeroEvents.STEP_COMPLETED, lambda: closed.append(trainer.state.iteration))
    trainer.load_state_dict({"iteration": iteration, "epoch_length": 7, "max_epochs": 2})
    assert trainer.run(batches(7)).zero_steps == 6
    assert closed == expected


def _save_inside_a_window(stage, folder, resume):
    model, optimizer = sharded(stage)
    trainer = update_trainer(model, optimizer, 3)
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, DiskSaver(folder, require_empty=False))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=6), checkpoint)
    assert bool(checkpoint.resume()) == resume
    start = trainer.state.iteration
    with pytest.warns(UserWarning, match="different numbers"):
        trainer.run(batches(5 + 2 * rank()), max_epochs=3)
    return start, trainer.state.zero_steps, weights(model)


@every_stage
def test_a_run_on_uneven_data_resumes_from_the_end_of_the_window(ranks, stage, tmp_path):
    for resume in (False, True):
        for start, steps, found in ranks(2).run(_save_inside_a_window, stage, tmp_path, resume):
            assert (start, steps) == (8 if resume else 0, 6)
            assert_trained_on(found, [[0, 1, 2], [3, 4]] * 3, 2)


def test_an_interrupt_keeps_the_window_open():
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer, 3)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.interrupt())
    assert trainer.run(batches(3)).iteration == 2
    assert optimizer._core.in_window
    trainer.run(batches(3))
    assert_trained_on(weights(model), [[0, 1, 2]], 1)


def test_an_exception_drops_the_window():
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer, 3)
    with pytest.raises(TypeError):
        trainer.run([*batches(2), None])
    assert not optimizer._core.in_window
    trainer.run(batches(3))
    assert_trained_on(weights(model), [[0, 1, 2]], 1)


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    loss: torch.Tensor


NamedOutput = collections.namedtuple("NamedOutput", "logits loss")
OUTPUTS = {
    "tuple": (lambda loss, logits: (loss, [logits], "text"), lambda output: output[1][0], {}),
    "dict": (lambda loss, logits: {"logits": logits, "loss": loss}, lambda output: output["logits"], {}),
    "mapping": (lambda loss, logits: collections.UserDict(loss=loss, y=logits), lambda output: output["y"], {}),
    "named tuple": (lambda loss, logits: NamedOutput(logits, loss), lambda output: output.logits, {}),
    "dataclass": (lambda loss, logits: Record(logits, loss), lambda output: output.logits, {}),
    "transform": (lambda loss, logits: (logits, loss), lambda output: output[0], {"output_transform": lambda o: o[1]}),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_the_loss_is_found_and_the_output_is_detached(form):
    pack, logits_of, options = OUTPUTS[form]
    model, optimizer = sharded(3)

    def step(engine, batch):
        logits = model(batch[0])
        return pack(criterion(logits, batch[1]), logits)

    trainer = Engine(step)
    zero.ZeroUpdate(optimizer, **options).attach(trainer)
    logits = logits_of(trainer.run(batches(2)).output)
    assert logits.shape == (4, 3)
    assert not logits.requires_grad
    assert_trained_on(weights(model), singly(2), 1)


def _two_optimizers(stage):
    model = make_model()
    trainer = Engine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    for dimensions in (1, 2):
        inner = torch.optim.SGD([p for p in model.parameters() if p.ndim == dimensions], lr=0.1, momentum=0.9)
        zero.ZeroUpdate(zero.ZeroOptimizer(model, inner, stage=stage), 2).attach(trainer)
    trainer.run(Stream(batches(3)))
    return weights(model)


@every_stage
def test_two_optimizers_share_one_backward(ranks, stage):
    for found in ranks(2).run(_two_optimizers, stage):
        assert_trained_on(found, [[0, 1], [2]], 2)


def test_a_subclass_of_engine_stays_what_it_is():
    model, optimizer = sharded(2)
    trainer = DeterministicEngine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    zero.ZeroUpdate(optimizer).attach(trainer)
    trainer.run(batches(2))
    assert isinstance(trainer, DeterministicEngine)
    assert "rng_states" in trainer.state_dict()
    assert_trained_on(weights(model), singly(2), 1)


def test_a_dropped_trainer_lets_go_of_the_optimizer():
    model, optimizer = sharded(3)
    trainer = update_trainer(model, optimizer)
    trainer.run(batches(2))
    with collector_off():
        alive = weakref.ref(optimizer)
        del trainer, optimizer
        assert alive() is None


@pytest.mark.parametrize(
    ("spoil", "error", "cure"),
    [
        (lambda loss: loss.item(), TypeError, r"without \.item\(\)"),
        (lambda loss: {"total": loss}, TypeError, "output_transform"),
        (lambda loss: loss.expand(2), ValueError, r"shape \(2,\)"),
        (lambda loss: loss.detach(), ValueError, "needs no gradient"),
    ],
)
def test_an_unusable_loss_is_explained(spoil, error, cure):
    model, optimizer = sharded(2)
    trainer = Engine(lambda engine, batch: spoil(criterion(model(batch[0]), batch[1])))
    zero.ZeroUpdate(optimizer).attach(trainer)
    with pytest.raises(error, match=cure):
        trainer.run(batches(1))


@pytest.mark.parametrize("steps", [0, 1.5, True, "2"], ids=repr)
def test_accumulation_steps_must_be_a_positive_whole_number(steps):
    _model, optimizer = sharded(2)
    with pytest.raises(ValueError, match="accumulation_steps"):
        zero.ZeroUpdate(optimizer, steps)


def test_a_plain_optimizer_is_refused():
    with pytest.raises(TypeError, match="Wrap yours"):
        zero.ZeroUpdate(make_optimizer(make_model()))


@pytest.mark.parametrize(
    ("make_engine", "error", "message"),
    [
        pytest.param(lambda model, _: model, TypeError, "Engine", id="no engine"),
        pytest.param(update_trainer, ValueError, "Attach it once", id="attached already"),
        pytest.param(
            lambda model, optimizer: create_supervised_trainer(model, optimizer, criterion),
            TypeError,
            "needs ZeroJoin instead",
            id="steps by itself",
        ),
    ],
)
def test_an_engine_that_cannot_be_updated_is_refused(make_engine, error, message):
    model, optimizer = sharded(2)
    engine = make_engine(model, optimizer)
    with pytest.raises(error, match=message):
        zero.ZeroUpdate(optimizer).attach(engine)


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_overflow_in_a_second_optimizer_lowers_the_scale_of_both(by_hand):
    model = torch.nn.ParameterList([torch.ones(4), torch.ones(4)])
    first, second = (
        zero.ZeroOptimizer(model, torch.optim.SGD([weight], lr=1e-3), precision="fp16") for weight in model
    )

    def step(engine, batch):
        weights = [weight.half().float() for weight in model]
        loss = 0.1 * weights[0].sum() + 3 * weights[1].sum()  # 3 x 16,384 is the first to fit
        if by_hand:
            first.backward(loss)
            for optimizer in (first, second):
                optimizer.step()
                optimizer.zero_grad()
        return loss

    trainer = Engine(step)
    if not by_hand:
        zero.ZeroUpdate(first).attach(trainer)
        zero.ZeroUpdate(second).attach(trainer)
    trainer.run(range(5))
    state = model.state_dict()
    torch.testing.assert_close(state["0"], torch.ones(4) - 1e-4 * (5 if by_hand else 2))
    torch.testing.assert_close(state["1"], torch.ones(4) - 3e-3 * 2)


# By rank and batch. Batch 3 counts on no rank, and neither does the window of batches 6 to 8.
COUNTS = [[1, 0, 300, 0, 2, 5, 0, 0, 0, 7, 1], [2, 4, 0, 0, 3, 9, 0, 0, 0, 0, 6]]


def _weighted(stage, settings):
    model, optimizer = sharded(stage, **settings)

    def loss(engine, index):
        x, y = labelled_batch(rank(), index)
        return criterion(model(x), y) * (1 if COUNTS[rank()][index] else float("nan"))

    trainer = Engine(loss)
    update = zero.ZeroUpdate(optimizer, 3, loss_weight=lambda engine: torch.tensor(COUNTS[rank()][engine.state.batch]))
    update.attach(trainer)
    state = trainer.run(Stream(range(11)), max_epochs=1)
    assert (state.zero_steps, state.zero_skipped_steps) == (3, 1)
    return weights(model)


@pytest.mark.parametrize(("stage", "settings"), [(1, {}), (3, {}), (3, {"lockstep": True})])
def test_a_step_is_that_of_the_weighted_mean(ranks, stage, settings):
    model = make_model()
    optimizer = make_optimizer(model)
    for window in ([0, 1, 2], [3, 4, 5], [9, 10]):
        optimizer.zero_grad()
        parts = [(COUNTS[of_rank][index], *labelled_batch(of_rank, index)) for of_rank in range(2) for index in window]
        total = sum(count * criterion(model(x), y) for count, x, y in parts)
        (total / sum(count for count, *_ in parts)).backward()
        optimizer.step()
    for found in ranks(2).run(_weighted, stage, settings):
        torch.testing.assert_close(found, dict(model.state_dict()), rtol=1e-4, atol=1e-5)


# By rank and batch. No rank has a loss for batch 2, or in the window of batches 6 to 8.
HAS_LOSS = [[1, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1], [1, 0, 0, 1, 1, 1, 0, 0, 0, 1, 0]]


def _with_missing_losses(stage, calls_the_model, loss_weight):
    model, optimizer = sharded(stage)

    def loss(engine, index):
        x, y = labelled_batch(rank(), index)
        if HAS_LOSS[rank()][index]:
            return criterion(model(x), y)
        return {"loss": None, "logits": model(x)} if calls_the_model else None

    trainer = Engine(loss)
    zero.ZeroUpdate(optimizer, 3, loss_weight=(lambda engine: 5) if loss_weight else None).attach(trainer)
    state = trainer.run(range(11), max_epochs=2)
    assert (state.zero_steps, state.zero_skipped_steps) == (6, 2)
    return weights(model)


@pytest.mark.parametrize(
    ("stage", "calls_the_model", "loss_weight"),
    [(1, False, False), (2, True, False), (3, False, False), (3, True, False), (3, False, True)],
)
def test_a_batch_whose_loss_is_none_adds_nothing(ranks, stage, calls_the_model, loss_weight):
    model = make_model()
    optimizer = make_optimizer(model)
    for window in 2 * [[0, 1, 2], [3, 4, 5], [9, 10]]:
        optimizer.zero_grad()
        pairs = [labelled_batch(of_rank, index) for of_rank in range(2) for index in window if HAS_LOSS[of_rank][index]]
        torch.stack([criterion(model(x), y) for x, y in pairs]).mean().backward()
        optimizer.step()
    for found in ranks(2).run(_with_missing_losses, stage, calls_the_model, loss_weight):
        torch.testing.assert_close(found, dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def test_a_process_function_that_never_returns_a_loss_is_pointed_out():
    trainer = Engine(lambda engine, batch: None)
    zero.ZeroUpdate(sharded(2)[1]).attach(trainer)
    with pytest.warns(UserWarning, match="trained nothing so far"):
        trainer.run(range(2))


@pytest.mark.parametrize("weight", [-1, float("nan"), None, torch.ones(2)])
def test_a_loss_weight_that_is_no_weight_is_refused(weight):
    model, optimizer = sharded(2)
    trainer = Engine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    zero.ZeroUpdate(optimizer, loss_weight=lambda engine: weight).attach(trainer)
    with pytest.raises(ValueError, match="loss_weight returned .* on rank 0, at iteration 1"):
        trainer.run(batches(1))


def _poisoned():
    model = make_model()
    settings = {"stage": 2, "skip_nonfinite": True}
    optimizers = [zero.ZeroOptimizer(model, make_optimizer(part), **settings) for part in (model[:2], model[2:])]

    def loss(engine, index):
        x, y = labelled_batch(rank(), index)
        return criterion(model(x), y) + model[0].bias[0] * (float("nan") if (rank(), index) == (1, 9) else 0)

    trainer = Engine(loss)
    skipped = []
    for optimizer in optimizers:
        zero.ZeroUpdate(optimizer).attach(trainer)
    trainer.add_event_handler(ZeroEvents.STEP_SKIPPED, lambda: skipped.append(trainer.state.iteration))
    trainer.run([0, 9, 1])
    return skipped, weights(model)


def test_all_optimizers_skip_a_step_that_is_not_finite(ranks):
    for skipped, found in ranks(2).run(_poisoned):
        assert skipped == [2]
        assert_trained_on(found, singly(2), 2)
