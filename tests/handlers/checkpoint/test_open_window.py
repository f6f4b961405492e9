"""A checkpoint from between a backward and its step holds those gradients, so the resumed run loses no batch."""

import collections
import contextlib

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer, supervised_training_step_amp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ignite_zero as zero
from ignite_zero._cli import main
from ignite_zero._resume.open_window import unlisted_scalers
from tests.support.checkpoints import Crash, crash, saver
from tests.support.logs import no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world

WINDOW = 4
BATCHES = 6  # of an epoch


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 2))
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def batches(rank=0, size=1):
    """Return an epoch with the same samples in all at every world size."""
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randn(6, 6, generator=generator)[rank::size] for _ in range(BATCHES)]
    return [(batch[:, :4], batch[:, 4:]) for batch in samples]


def assert_trained_on(windows, model):
    """Compare with plain PyTorch, which takes one step for each list of batches' indices."""
    plain, optimizer = build()
    data = batches()
    for window in windows:
        optimizer.zero_grad()
        losses = [nn.functional.mse_loss(plain(data[index][0]), data[index][1]) for index in window]
        torch.stack(losses).mean().backward()
        optimizer.step()
    state = model.state_dict()
    weights = {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}
    torch.testing.assert_close(weights, dict(plain.state_dict()))


class Job:
    def __init__(self, save_handler, stage, stock=False, name="model"):
        self.model, optimizer = build()
        self.optimizer = zero.ZeroOptimizer(self.model, optimizer, stage=stage, param_persistence_threshold=0)
        loss = nn.MSELoss()
        if stock:
            self.trainer = create_supervised_trainer(
                self.model, self.optimizer, loss, gradient_accumulation_steps=WINDOW
            )
        else:
            self.trainer = Engine(lambda _, batch: loss(self.model(batch[0]), batch[1]))
            zero.ZeroUpdate(self.optimizer, WINDOW).attach(self.trainer)
        to_save = {name: self.model, "optimizer": self.optimizer, "trainer": self.trainer}
        self.checkpoint = zero.Checkpoint(to_save, save_handler)

    def run(self):
        self.trainer.run(batches(rank(), world()), max_epochs=2)

    def interrupt_and_save_at(self, iteration):
        self.trainer.add_event_handler(Events.INTERRUPT, self.checkpoint)
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), lambda: self.trainer.interrupt())
        self.run()


WINDOWS_OF_ZERO_UPDATE = [[0, 1, 2, 3], [4, 5]] * 2


@pytest.mark.parametrize(("kind", "stage"), [("disk", 1), ("sharded", 2), ("async", 3), ("disk", 3)])
@on_ranks(2)
def test_a_run_that_is_interrupted_twice_in_one_window_ends_as_an_unbroken_one(kind, stage, tmp_path):
    for iteration in (1, 3):
        job = Job(saver(kind, tmp_path), stage)
        job.checkpoint.resume()
        with no_warnings():
            job.interrupt_and_save_at(iteration)
        if kind == "async":
            job.checkpoint.save_handler.wait()
    job = Job(saver(kind, tmp_path), stage)
    job.checkpoint.resume()
    job.run()
    assert job.trainer.state.zero_steps == len(WINDOWS_OF_ZERO_UPDATE)
    assert_trained_on(WINDOWS_OF_ZERO_UPDATE, job.model)


@pytest.mark.parametrize("kind", ["disk", "sharded"])
@on_ranks(2)
def test_a_stock_trainers_window_may_span_the_end_of_an_epoch(kind, tmp_path):
    job = Job(saver(kind, tmp_path), stage=3, stock=True)
    job.trainer.add_event_handler(Events.EPOCH_COMPLETED, job.checkpoint)
    job.trainer.add_event_handler(Events.EPOCH_STARTED(once=2), crash)
    with no_warnings(), contextlib.suppress(Crash):
        job.run()
    job = Job(saver(kind, tmp_path), stage=3, stock=True)
    job.checkpoint.resume()
    job.run()
    assert_trained_on([[0, 1, 2, 3], [4, 5, 0, 1], [2, 3, 4, 5]], job.model)


def interrupt_in_second_epoch(folder):
    Job(saver("sharded", folder), stage=3).interrupt_and_save_at(8)


def test_the_window_goes_on_at_another_world_size_and_stage(ranks, tmp_path):
    ranks(2).run(interrupt_in_second_epoch, tmp_path)
    job = Job(saver("sharded", tmp_path), stage=1)
    with pytest.warns(UserWarning, match="world size"):
        job.checkpoint.resume()
    job.run()
    assert_trained_on(WINDOWS_OF_ZERO_UPDATE, job.model)


class JobByHand:
    """A step that accumulates by itself under ``system``. Its ``GradScaler`` is not in ``to_save``."""

    def __init__(self, save_handler, system, scaled=False):
        self.model, optimizer = build()
        network = self.model
        if system == "zero":
            optimizer = zero.ZeroOptimizer(self.model, optimizer, stage=2)
        elif system == "ddp":
            network = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
        elif system == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (world(),)))
            optimizer = torch.optim.SGD(self.model.parameters(), **optimizer.defaults)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1, enabled=scaled)

        def step(engine, batch):
            if engine.state.iteration % WINDOW == 1:
                optimizer.zero_grad()
            is_last = engine.state.iteration % WINDOW == 0
            with network.no_sync() if system == "ddp" and not is_last else contextlib.nullcontext():
                scaler.scale(nn.functional.mse_loss(network(batch[0]), batch[1]) / WINDOW).backward()
            if is_last and system == "all_reduce":
                for parameter in [*self.model[0].parameters(), *self.model[2].parameters()]:
                    torch.distributed.all_reduce(parameter.grad.div_(world()))
            if is_last:
                scaler.step(optimizer)
                scaler.update()

        self.trainer = Engine(step)
        to_save = {"model": network, "optimizer": optimizer, "trainer": self.trainer}
        self.checkpoint = zero.Checkpoint(to_save, save_handler)

    def run(self, crash_at=None):
        if crash_at:
            self.checkpoint.attach(self.trainer, Events.ITERATION_COMPLETED(once=crash_at))
            self.trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at + 1), crash)
        with contextlib.suppress(Crash):
            self.trainer.run(batches(rank(), world()), max_epochs=2)


WINDOWS_BY_HAND = [[0, 1, 2, 3], [4, 5, 0, 1], [2, 3, 4, 5]]


def crash_by_hand(kind, folder, system, scaled=False, iteration=7):
    job = JobByHand(saver(kind, folder), system, scaled)
    job.checkpoint.resume()
    job.run(crash_at=iteration)
    return job.checkpoint.last_checkpoint


def finish_by_hand(kind, folder, system, scaled=False):
    job = JobByHand(saver(kind, folder), system, scaled)
    assert job.checkpoint.resume()
    job.run()
    assert_trained_on(WINDOWS_BY_HAND, job.model)


@pytest.mark.parametrize(
    ("kind", "system", "scaled"),
    [("disk", "zero", True), ("disk", "all_reduce", False), ("sharded", "ddp", True), ("sharded", "fsdp", False)],
)
@on_ranks(2)
def test_a_window_by_hand_goes_on_with_any_optimizer_and_at_its_scale(kind, system, scaled, tmp_path):
    for iteration in (5, 7):
        crash_by_hand(kind, tmp_path, system, scaled, iteration)
    finish_by_hand(kind, tmp_path, system, scaled)


def test_the_ranks_own_gradients_go_on_at_another_world_size(ranks, tmp_path):
    ranks(2).run(crash_by_hand, "sharded", tmp_path, "all_reduce")
    with pytest.warns(UserWarning, match="world size"):
        finish_by_hand("sharded", tmp_path, "plain")


@on_ranks(2)
def test_the_ranks_own_gradients_go_on_sharded(tmp_path):
    crash_by_hand("disk", tmp_path, "all_reduce")
    finish_by_hand("disk", tmp_path, "zero")


@on_ranks(2)
def test_the_gradients_under_ddps_no_sync_are_stored_once(tmp_path):
    path = crash_by_hand("disk", tmp_path, "ddp")
    assert "own" not in torch.load(path)["__ignite_zero__"]


def test_gradients_that_a_plain_optimizer_has_used_are_not_saved(tmp_path):
    path = crash_by_hand("disk", tmp_path, "plain", iteration=WINDOW)
    assert "ignite_zero_window" not in torch.load(path)


def test_an_evaluators_iterations_do_not_make_used_gradients_unused(tmp_path):
    model, optimizer = build()
    trainer = create_supervised_trainer(model, optimizer, nn.MSELoss())
    evaluator = Engine(lambda *_: None)
    checkpoint = zero.Checkpoint({"optimizer": optimizer, "trainer": trainer, "evaluator": evaluator}, tmp_path)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(range(2)))
    checkpoint.attach(trainer, Events.EPOCH_COMPLETED)
    trainer.run(batches())
    assert "ignite_zero_window" not in torch.load(checkpoint.last_checkpoint)


@on_ranks(2)
def test_a_ddp_wrapper_that_only_one_ranks_trainer_refers_to_does_not_hold_up_the_save(tmp_path):
    def new_job():
        job = JobByHand(saver("disk", tmp_path), "ddp")
        steps = collections.deque([job.trainer._process_function])  # no search looks into a deque
        if rank() == 1:
            job.trainer._process_function = lambda engine, batch: steps[0](engine, batch)
        return job

    new_job().run(crash_at=7)
    job = new_job()
    assert job.checkpoint.resume()
    job.run()
    assert_trained_on(WINDOWS_BY_HAND, job.model)


def test_scaled_gradients_are_refused_by_a_run_without_the_scaler(tmp_path):
    crash_by_hand("disk", tmp_path, "plain", scaled=True)
    with pytest.raises(ValueError, match="used 1 enabled GradScaler.*this one uses 0"):
        finish_by_hand("disk", tmp_path, "plain")


SCALER = torch.amp.GradScaler("cpu")


def step_with_a_global_scaler(engine, batch):
    SCALER.update()


def test_scalers_are_found_where_ignite_monai_and_scripts_keep_them():
    model, optimizer = build()
    stock = Engine(supervised_training_step_amp(model, optimizer, nn.MSELoss(), scaler=SCALER))
    with_attribute = Engine(lambda *_: None)
    with_attribute.scaler = SCALER
    for trainer in (stock, with_attribute, Engine(step_with_a_global_scaler)):
        assert unlisted_scalers({"trainer": trainer}) == [SCALER]


def test_gradients_that_are_not_finite_do_not_spoil_the_checkpoint(tmp_path):
    job = Job(tmp_path, stage=2)
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: job.model[0].bias.grad.fill_(torch.nan))
    with pytest.warns(UserWarning, match="those gradients are not in it"):
        job.interrupt_and_save_at(2)
    job = Job(tmp_path, stage=2)
    job.checkpoint.resume()
    job.run()
    assert_trained_on([[2, 3], [4, 5], [0, 1, 2, 3], [4, 5]], job.model)


def test_export_does_not_take_the_gradients_for_a_second_model(tmp_path):
    job = Job(tmp_path, stage=2, name="network")
    job.interrupt_and_save_at(2)
    main(["export", str(job.checkpoint.last_checkpoint), str(tmp_path / "weights.pt")])
    torch.testing.assert_close(dict(torch.load(tmp_path / "weights.pt")), dict(build()[0].state_dict()))
