"""Metrics whose state takes its shape from the data, on ranks with little or none of it."""

import pytest
from ignite.engine import create_supervised_evaluator
from ignite.metrics import CohenKappa, EpochMetric, Fbeta, Metric, MetricGroup, Precision, Recall
from ignite.metrics.metric import sync_all_reduce
from ignite.metrics.regression import GeometricMeanRelativeAbsoluteError, MaximumAbsoluteError

import ignite_zero as zero
from tests.support.classifier import all_samples, batches, make_model, sharded
from tests.support.marks import on_ranks
from tests.support.ranks import rank

RUNS = [(3, 2, 0), (0, 0, 4), (1, 1, 1), (0, 2, 1)]


class Total(Metric):
    def reset(self):
        self.number = self.vector = 0

    def update(self, output):
        self.number = self.number + output[0].sum().item()
        self.vector = self.vector + output[0].sum(0)

    @sync_all_reduce("number", "vector")
    def compute(self):
        return self.number + self.vector.max().item()


def first_column(output):
    return output[0][:, 0], output[1].float()


def evaluator_for(model):
    metrics = {
        "precision": Precision(average=True),
        "recall": Recall(average="weighted"),
        "total": Total(),
        "worst": MaximumAbsoluteError(first_column),
        "f1": Fbeta(1.0),
        "kappa": CohenKappa(output_transform=lambda output: (output[0].argmax(1), output[1])),
        "median": EpochMetric(lambda logits, labels: (logits[:, 0] + labels).median().item()),
        "group": MetricGroup({"micro": Precision(average="micro"), "macro": Recall(average=True)}),
    }
    return create_supervised_evaluator(model, metrics)


def numbers(state):
    return {name: value for name, value in state.metrics.items() if name != "group"}


def evaluate():
    model, _optimizer = sharded(3)
    evaluator = evaluator_for(model)
    zero.ZeroJoin(model).attach(evaluator)
    return [numbers(evaluator.run(batches(counts[rank()]))) for counts in RUNS]


def test_metrics_on_uneven_data_equal_those_of_one_process(ranks):
    expected = []
    for counts in RUNS:
        state = evaluator_for(make_model()).run([all_samples(counts)])
        expected.append(pytest.approx(numbers(state), abs=1e-5))
    assert ranks(3).run(evaluate) == [expected] * 3


@on_ranks(2)
def test_a_metric_that_cannot_be_evened_out_is_refused():
    model = make_model()
    evaluator = create_supervised_evaluator(model, {"error": GeometricMeanRelativeAbsoluteError(first_column)})
    zero.ZeroJoin(model).attach(evaluator)
    with pytest.raises(ValueError, match="same number of samples"):
        evaluator.run(batches(1 + rank()))
