"""What a trainer had computed in its epoch comes back at a resume, or the resume raises."""

import collections
import contextlib
import math

import numpy
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Average, EpochMetric, Metric

import ignite_zero as zero
from tests.support.checkpoints import SAVERS, Crash, crash, saver
from tests.support.logs import no_warnings

DATA = [1.0, 2.0, 4.0, 8.0]


def trainer_with(output=lambda batch: batch, **metrics):
    trainer = Engine(lambda _, batch: output(batch))
    for name, metric in metrics.items():
        metric.attach(trainer, name)
    return trainer


def save_and_crash(trainer, save_handler, iteration):
    event = Events.ITERATION_COMPLETED(once=iteration)
    trainer.add_event_handler(event, zero.Checkpoint({"trainer": trainer}, save_handler))
    trainer.add_event_handler(event, crash)
    with contextlib.suppress(Crash):
        trainer.run(DATA)


def resume(trainer, save_handler):
    assert zero.Checkpoint({"trainer": trainer}, save_handler).resume()
    with no_warnings():
        return trainer.run(DATA)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_metric_of_over_16_mib_reports_the_whole_epoch(kind, tmp_path):
    def trainer():
        def rows(batch):
            return torch.full((1_200_000,), batch), torch.zeros(1_200_000)

        return trainer_with(mean=EpochMetric(lambda values, _: values.double().mean().item(), rows))

    save_and_crash(trainer(), saver(kind, tmp_path), iteration=2)
    assert resume(trainer(), saver(kind, tmp_path)).metrics["mean"] == sum(DATA) / len(DATA)


class ScaledSum(Metric):
    """A metric as users write one. It does not declare its state."""

    def __init__(self, scale):
        self.scale = scale
        super().__init__()

    def reset(self):
        self.total = 0

    def update(self, output):
        self.total += output

    def compute(self):
        return self.scale * self.total


def test_a_users_metric_gets_its_sums_back_and_keeps_its_new_setting(tmp_path):
    save_and_crash(trainer_with(sum=ScaledSum(2)), tmp_path, iteration=2)
    assert resume(trainer_with(sum=ScaledSum(3)), tmp_path).metrics["sum"] == 3 * sum(DATA)


class Summary(Metric):
    def reset(self):
        self.least = math.inf
        self.by_parity = collections.defaultdict(float)
        self.moments = numpy.zeros(2)

    def update(self, output):
        self.least = min(self.least, output)
        self.by_parity["odd" if output % 2 else "even"] += output
        self.moments += [output, output**2]

    def compute(self):
        return self.least, dict(self.by_parity), self.moments.tolist()


def test_a_users_metric_gets_back_a_minimum_a_dict_and_an_array(tmp_path):
    save_and_crash(trainer_with(summary=Summary()), tmp_path, iteration=1)
    found = resume(trainer_with(summary=Summary()), tmp_path).metrics["summary"]
    assert found == trainer_with(summary=Summary()).run(DATA).metrics["summary"]


def test_a_new_metric_does_not_cost_the_others_their_sums(tmp_path):
    save_and_crash(trainer_with(mean=Average()), tmp_path, iteration=2)
    state = resume(trainer_with(mean=Average(), sum=ScaledSum(1)), tmp_path)
    assert state.metrics["mean"] == sum(DATA) / len(DATA)


def scaled_mean(factor):
    return Average(output_transform=lambda output: factor * output)


@pytest.mark.parametrize("names", [["ten", "one", "sum"], ["new", "one", "sum", "ten"], ["sum"], ["ten"]], ids=str)
def test_a_metric_goes_on_when_others_of_its_class_are_added_removed_or_moved(names, tmp_path):
    def trainer(chosen):
        metrics = {"one": scaled_mean(1), "ten": scaled_mean(10), "new": scaled_mean(5)}
        metrics["sum"] = scaled_mean(2) + 3 * scaled_mean(100)
        return trainer_with(**{name: metrics[name] for name in chosen})

    save_and_crash(trainer(["one", "ten", "sum"]), tmp_path, iteration=2)
    found = resume(trainer(names), tmp_path).metrics
    unbroken = trainer(names).run(DATA).metrics
    old_names = set(names) - {"new"}
    assert {name: found[name] for name in old_names} == {name: unbroken[name] for name in old_names}


class CountsInObjects(ScaledSum):
    _state_dict_all_req_keys = ("seen",)

    def reset(self):
        self.seen = []

    def update(self, output):
        self.seen.append(lambda: output)


def test_a_metric_whose_state_cannot_be_saved_is_refused_in_mid_epoch(tmp_path):
    save_and_crash(trainer_with(sum=CountsInObjects(1)), tmp_path, iteration=2)
    with pytest.raises(ValueError, match="CountsInObjects on this engine would report only a part of the epoch"):
        resume(trainer_with(sum=CountsInObjects(1)), tmp_path)


def test_a_handler_that_fails_at_the_end_of_the_saved_epoch_is_not_passed_over(tmp_path):
    def trainer():
        losses = []
        made = trainer_with(losses.append)
        made.add_event_handler(Events.EPOCH_COMPLETED, lambda: sum(losses) / len(losses))
        return made

    save_and_crash(trainer(), tmp_path, iteration=len(DATA))
    with pytest.raises(RuntimeError, match="just before the end of epoch 1.*ZeroDivisionError.*Let the handler cope"):
        resume(trainer(), tmp_path)


def test_the_loss_beside_large_logits_is_there_at_the_end_of_the_saved_epoch(tmp_path):
    def trainer():
        return trainer_with(lambda batch: {"loss": batch, "logits": torch.zeros(100_000)})

    save_and_crash(trainer(), tmp_path, iteration=len(DATA))
    resumed = trainer()
    losses = []
    resumed.add_event_handler(Events.EPOCH_COMPLETED, lambda: losses.append(resumed.state.output["loss"]))
    resume(resumed, tmp_path)
    assert losses == [DATA[-1]]
