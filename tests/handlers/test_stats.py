import contextlib
import io
import itertools
import logging
import sys
from unittest import mock

import ignite.handlers
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import FBResearchLogger, ProgressBar, TensorboardLogger
from ignite.metrics import RunningAverage
from PIL import Image, ImageColor

import ignite_zero as zero
from ignite_zero._handlers import timeline
from ignite_zero._memory.pool import Moment
from tests.support.classifier import (
    assert_trained_on,
    batches,
    criterion,
    make_model,
    make_optimizer,
    plain_steps,
    sharded,
    singly,
    update_trainer,
    weights,
)
from tests.support.logs import read_events
from tests.support.marks import every_stage, on_ranks
from tests.support.ranks import rank


def _log(stage, folder, stock=False, loggers=(0,), settings=None, **options):
    model, optimizer = sharded(stage, **settings or {})
    trainer = create_supervised_trainer(model, optimizer, criterion) if stock else update_trainer(model, optimizer)
    if stock and options:
        zero.ZeroJoin(model).attach(trainer)
    if rank() in loggers:
        logger = TensorboardLogger(log_dir=folder / str(rank()))
        logger.attach(trainer, zero.ZeroStatsHandler(optimizer, **options), Events.ITERATION_COMPLETED)
    # This holds the ranks without a logger in an all-reduce, where they cannot serve a read.
    RunningAverage(output_transform=float).attach(trainer, "loss")
    trainer.run(batches(4))
    if rank() in loggers:
        logger.close()
    return zero.memory_stats(model), weights(model)


@every_stage
@pytest.mark.parametrize("stock", [False, True], ids=["ZeroUpdate", "stock trainer"])
@pytest.mark.parametrize("loggers", [(0,), (0, 1)], ids=["rank 0", "all ranks"])
def test_norms_and_histograms_are_of_whole_tensors(ranks, stage, stock, loggers, tmp_path):
    for _, found in ranks(2).run(_log, stage, tmp_path, stock, loggers, parameter_norms=True, histograms=True):
        assert_trained_on(found, singly(4), 2)
    scalars, histograms, _ = read_events(tmp_path / str(loggers[-1]))
    for step, model in enumerate(plain_steps(singly(4), 2), 1):
        total = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        assert scalars["zero/grad_norm"][step] == pytest.approx(total.item(), rel=1e-4)
        for name, parameter in model.named_parameters():
            name = name.replace(".", "/")
            for kind, tensor in {"weights": parameter.detach(), "grads": parameter.grad}.items():
                assert scalars[f"zero/{kind}_norm/{name}"][step] == pytest.approx(tensor.norm().item(), rel=1e-4)
                histogram = histograms[f"zero/{kind}/{name}"][step]
                assert histogram.num == tensor.numel()
                assert histogram.sum == pytest.approx(tensor.sum().item(), abs=1e-4)


@every_stage
@pytest.mark.parametrize("stock", [False, True], ids=["ZeroUpdate", "stock trainer"])
def test_memory_traffic_and_the_norm_are_logged_by_default(ranks, stage, stock, tmp_path):
    (stats, _), _ = ranks(2).run(_log, stage, tmp_path, stock)
    scalars, histograms, pictures = read_events(tmp_path / "0")
    for kind in ("weights", "gradients", "optimizer", "total"):
        assert 0 < scalars[f"zero/device_peak_MiB/{kind}"][4] == pytest.approx(stats["device"][kind]["peak"] / 2**20)
    momentum = sum(parameter.nbytes for parameter in make_model().parameters()) / 2 / 2**20
    assert scalars["zero/device_MiB/optimizer"][4] >= 0.9 * momentum
    reduced = scalars["zero/moved_MiB/reduced"]
    assert 0 < reduced[4] == pytest.approx(4 * reduced[1])
    assert 0 <= scalars["zero/wait_seconds"][1] <= scalars["zero/wait_seconds"][4]
    assert list(scalars["zero/grad_norm"]) == [1, 2, 3, 4]
    assert not histograms
    assert not any("_norm/" in tag or "loss_scale" in tag for tag in scalars)
    assert list(pictures["zero/memory_timeline"]) == [1, 2, 4]
    picture = np.array(Image.open(io.BytesIO(pictures["zero/memory_timeline"][4])))
    assert all(painted(picture, kind)[timeline._LEGEND :].any() for kind in ("weights", "gradients", "optimizer"))


# For each logger, the step and the value in the call that gets the gradient norm.
LOGGERS = {
    "WandBLogger": lambda args, kwargs: (kwargs["step"], args[0]["zero/grad_norm"]),
    "MLflowLogger": lambda args, kwargs: (kwargs["step"], args[0]["zero grad_norm"]),
    "PolyaxonLogger": lambda args, kwargs: (kwargs["step"], kwargs["zero/grad_norm"]),
    "ClearMLLogger": lambda args, kwargs: ({"grad_norm": kwargs["iteration"]}[kwargs["series"]], kwargs["value"]),
    "VisdomLogger": lambda args, kwargs: ({"zero/grad_norm": kwargs["X"][0]}[kwargs["name"]], kwargs["Y"][0]),
}


@pytest.mark.parametrize("name", [*LOGGERS, "NeptuneLogger"])
def test_every_logger_gets_the_numbers(name, monkeypatch):
    """A mock stands for the package behind the logger, so nothing is sent anywhere."""
    package = mock.MagicMock(__version__="1.0")
    for top, modules in {
        "mlflow": ["utils", "utils.validation"],
        "clearml": ["binding", "binding.frameworks", "binding.frameworks.tensorflow_bind"],
        "polyaxon": ["tracking"],
        "wandb": [],
        "visdom": [],
        "neptune": [],
    }.items():
        for path in (top, *(f"{top}.{module}" for module in modules)):
            monkeypatch.setitem(sys.modules, path, package)
    options = {"num_workers": 0} if name == "VisdomLogger" else {}
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    handler = zero.ZeroStatsHandler(optimizer, histograms=True)
    getattr(ignite.handlers, name)(**options).attach(trainer, handler, Events.ITERATION_COMPLETED)
    trainer.run(batches(2))
    found = {}
    calls = [(args, kwargs) for _, args, kwargs in package.mock_calls]
    for before, (args, kwargs) in itertools.pairwise(calls):
        with contextlib.suppress(LookupError, TypeError):
            if name in LOGGERS:
                found.update([LOGGERS[name](args, kwargs)])
            elif before[0] == ("zero/grad_norm",):
                found[kwargs["step"]] = args[0]
    norms = [
        torch.nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()])
        for plain in plain_steps(singly(2), 1)
    ]
    assert found == pytest.approx({1: norms[0].item(), 2: norms[1].item()}, rel=1e-4)
    assert all(word in str(calls) for word in ("device_MiB", "6/weight/median"))


def test_loggers_of_text_get_a_line(caplog, capsys):
    model, optimizer = sharded(2)
    trainer = update_trainer(model, optimizer)
    handler = zero.ZeroStatsHandler(optimizer)
    event = Events.COMPLETED
    for logger in (ProgressBar(file=sys.stdout), FBResearchLogger(logging.getLogger("stats"))):
        trainer.add_event_handler(event, handler, logger, event)
    with caplog.at_level(logging.INFO, "stats"):
        trainer.run(batches(1))
    assert "grad_norm: " in caplog.text
    assert "grad_norm: " in capsys.readouterr().out


@on_ranks(2)
def test_parameters_need_a_joined_engine(tmp_path):
    model, optimizer = sharded(2)
    trainer = create_supervised_trainer(model, optimizer, criterion)
    with TensorboardLogger(log_dir=tmp_path) as logger, pytest.raises(RuntimeError, match=r"ZeroJoin\(model\)"):
        logger.attach(trainer, zero.ZeroStatsHandler(optimizer, histograms=True), Events.ITERATION_COMPLETED)
        trainer.run(batches(1))


def test_the_disk_the_loss_scale_and_only_the_chosen_parameters_are_logged(ranks, tmp_path):
    settings = {"precision": "fp16", "loss_scale": 128, "offload_optimizer": "disk", "offload_dir": tmp_path / "swap"}
    ranks(2).run(_log, 3, tmp_path, settings=settings, parameter_norms=True, whitelist=["6."], timeline=False)
    (scalars, _, pictures) = read_events(tmp_path / "0")
    (model,) = plain_steps(singly(1), 2)
    assert scalars["zero/loss_scale"] == dict.fromkeys([1, 2, 3, 4], 128)
    assert scalars["zero/disk_MiB/optimizer"][4] > 0
    assert scalars["zero/moved_MiB/host_to_disk"][4] > 0
    total = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert scalars["zero/grad_norm"][1] == pytest.approx(total.item(), rel=0.01)
    assert scalars["zero/grads_norm/6/weight"][1] == pytest.approx(model[6].weight.grad.norm().item(), rel=0.01)
    assert {tag for tag in scalars if "weights_norm" in tag} == {f"zero/weights_norm/6/{n}" for n in ("weight", "bias")}
    assert not pictures


def test_an_overflow_does_not_break_histograms(tmp_path):
    model, optimizer = sharded(2, precision="fp16")
    trainer = Engine(lambda engine, batch: model(batch[0]).float().sum() * torch.nan)
    zero.ZeroUpdate(optimizer).attach(trainer)
    with TensorboardLogger(log_dir=tmp_path) as logger:
        logger.attach(trainer, zero.ZeroStatsHandler(optimizer, histograms=True), zero.ZeroEvents.STEP_SKIPPED)
        trainer.run(batches(1))
    assert {tag.split("/")[1] for tag in read_events(tmp_path)[1]} == {"weights"}


def painted(picture, name):
    colour = timeline._BUDGET_COLOUR if name == "budget" else timeline._COLOURS[name]
    return (picture == ImageColor.getrgb(colour)).all(-1)


def test_the_picture_is_to_scale():
    held = {("device", "weights"): 1000, ("host", "optimizer"): 5000}
    moments = [Moment("forward", held, 4000), Moment("backward", {**held, ("device", "gradients"): 2000}, 4000)]
    picture = timeline.draw_timeline(moments)[timeline._LEGEND :]
    device, host = np.split(picture[: -timeline._AXIS], 2)
    for column, expected in {300: (1000, 0), 700: (1000, 2000)}.items():
        per_pixel = 4000 / (len(device) - painted(device, "budget")[:, column].nonzero()[0].mean())
        found = [painted(device, kind)[:, column].sum() * per_pixel for kind in ("weights", "gradients")]
        assert found == pytest.approx(expected, abs=80)
    assert painted(host, "optimizer").any()
    assert not painted(host, "weights").any()


@every_stage
@on_ranks(2)
def test_transfers_and_steps_have_names_in_profiler_traces(stage):
    trainer = update_trainer(*sharded(stage))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.run(batches(2))
    names = {event.name for event in profile.events()}
    assert {"ignite_zero::gather", "ignite_zero::reduce", "ignite_zero::step"} <= names


def test_a_plain_optimizer_is_refused():
    with pytest.raises(TypeError, match="needs a ZeroOptimizer"):
        zero.ZeroStatsHandler(make_optimizer(make_model()))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"histograms": True, "whitelist": ["head"]}, "starts with 'head'"), ({"whitelist": ["0."]}, "none are logged")],
    ids=["no such parameter", "no parameters are logged"],
)
def test_a_whitelist_without_effect_is_refused(options, message):
    _model, optimizer = sharded(2)
    with pytest.raises(ValueError, match=message):
        zero.ZeroStatsHandler(optimizer, **options)


def test_an_unknown_logger_is_refused():
    model, optimizer = sharded(2)
    with pytest.raises(TypeError, match="only with TensorboardLogger"):
        zero.ZeroStatsHandler(optimizer)(update_trainer(model, optimizer), object(), Events.STARTED)
