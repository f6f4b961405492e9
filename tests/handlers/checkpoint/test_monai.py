"""MONAI's trainers, metrics and random transforms, and the example that uses them."""

import argparse
import contextlib

import pytest
import torch
from ignite.engine import Events
from monai import data, handlers, transforms
from monai.engines import AdversarialTrainer, SupervisedTrainer
from monai.engines.utils import IterationEvents
from torch import nn

import ignite_zero as zero
from examples import segmentation
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import Crash, crash, listing, saver
from tests.support.logs import no_warnings
from tests.support.marks import both_savers, on_ranks
from tests.support.ranks import rank

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def fit(folder, event=None, epochs=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Dropout(0.2), nn.Conv2d(8, 1, 1))
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3, **SHARD_ALL)
    noise = transforms.OneOf(
        [transforms.RandGaussianNoised("image", 1.0), transforms.RandShiftIntensityd("image", 1, prob=1)]
    )
    pairs = [{"image": x, "label": y} for x, y in torch.randn(6, 2, 1, 4, 4)]
    loader = data.DataLoader(data.Dataset(pairs, transforms.Compose([noise])), batch_size=2, shuffle=True)
    metric = {"error": handlers.MeanAbsoluteError(output_transform=handlers.from_engine(["pred", "label"]))}
    trainer = SupervisedTrainer("cpu", epochs, loader, model, optimizer, nn.MSELoss(), key_train_metric=metric)
    errors = []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: errors.append(trainer.state.metrics["error"]))
    checkpoint = zero.Checkpoint({"model": model, "optimizer": optimizer, "trainer": trainer}, folder)
    checkpoint.attach(trainer, event or Events.COMPLETED)
    if event:
        trainer.add_event_handler(checkpoint.SAVED_CHECKPOINT, crash)
    with no_warnings():
        checkpoint.resume()
    with contextlib.suppress(Crash):
        trainer.run()
    best = trainer.state.best_metric, trainer.state.best_metric_epoch
    return errors, best, {name: tensor.tolist() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "event",
    [Events.ITERATION_COMPLETED(once=4), Events.ITERATION_COMPLETED(once=6), Events.EPOCH_COMPLETED(once=2)]
    + [IterationEvents.BACKWARD_COMPLETED],
    ids=["mid-epoch", "last iteration", "epoch", "backward"],
)
def test_transforms_metrics_and_the_best_score_go_on(event, tmp_path):
    before, *_ = fit(tmp_path / "cut", event)
    after, *rest = fit(tmp_path / "cut")
    assert (before + after, *rest) == fit(tmp_path / "whole")


def test_a_trainer_that_is_built_with_more_epochs_goes_on_to_them(tmp_path):
    fit(tmp_path / "cut", epochs=1)
    assert fit(tmp_path / "cut")[1:] == fit(tmp_path / "whole")[1:]


def fit_adversarial(handler, epochs, listed):
    """Train a GAN whose trainer holds the networks and optimizers. Those in ``listed`` are also in ``to_save``."""
    torch.manual_seed(0)
    parts = {"generator": nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4)), "critic": nn.Linear(4, 1)}
    for name, network in list(parts.items()):
        optimizer = torch.optim.AdamW(network.parameters(), 0.01)
        parts[f"{name} optimizer"] = zero.ZeroOptimizer(network, optimizer, stage=3, **SHARD_ALL)
    torch.manual_seed(rank())
    loader = data.DataLoader([{"image": x, "label": x.sin()} for x in torch.randn(6, 4)], batch_size=2, shuffle=True)
    trainer = AdversarialTrainer(
        "cpu",
        epochs,
        loader,
        g_network=parts["generator"],
        g_optimizer=parts["generator optimizer"],
        g_loss_function=nn.Softplus(),
        recon_loss_function=nn.MSELoss(),
        d_network=parts["critic"],
        d_optimizer=parts["critic optimizer"],
        d_loss_function=lambda real, fake: (real - 1).square() + fake.square(),
    )
    checkpoint = zero.Checkpoint({"trainer": trainer} | {name: parts[name] for name in listed}, handler)
    checkpoint.attach(trainer)
    with no_warnings():
        checkpoint.resume()
    first_iteration = trainer.state.iteration
    trainer.run()
    assert trainer.state.g_network is parts["generator"]
    weights = [value.tolist() for name in ("generator", "critic") for value in parts[name].state_dict().values()]
    return first_iteration, weights


@pytest.mark.sweep(2)
@both_savers
@pytest.mark.parametrize("listed", [[], ["generator", "critic optimizer"]], ids=["trainer alone", "some listed"])
@on_ranks(2)
def test_an_adversarial_trainer_resumes_with_the_objects_that_it_holds(kind, listed, tmp_path):
    _, expected = fit_adversarial(saver(kind, tmp_path / "whole"), 2, listed)
    fit_adversarial(saver(kind, tmp_path / "cut"), 1, listed)
    assert fit_adversarial(saver(kind, tmp_path / "cut"), 2, listed) == (3, expected)


def example(folder, epochs):
    segmentation.train(0, argparse.Namespace(stage=3, epochs=epochs, volumes=4, out=folder))
    segmentation.set_determinism(None)
    return listing(folder)


def test_the_example_resumes_and_names_the_score_of_its_best_model(ranks, tmp_path):
    ranks(2).run(example, tmp_path / "cut", 1)
    best, last = ranks(2).run(example, tmp_path / "cut", 2)[0]
    assert ranks(2).run(example, tmp_path / "whole", 2)[0] == [best, last]
    weights = [torch.load(tmp_path / run / last)["model"] for run in ("cut", "whole")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    model = segmentation.make_model()
    model.load_state_dict(torch.load(tmp_path / "cut" / best))
    evaluator = segmentation.make_evaluator(model, segmentation.make_volumes(5, seed=1))
    evaluator.run()
    assert evaluator.state.metrics["dice"] == pytest.approx(float(best[:-3].partition("=")[2]), abs=2e-4)
