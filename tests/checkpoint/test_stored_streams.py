"""Checkpoints that earlier releases, or plain PyTorch, saved in the middle of a stream."""

import shutil
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader

import ignite_zero as zero
from tests.checkpoint.stored import stream

STORED = Path(stream.__file__).parent


@pytest.mark.parametrize("kind", ["disk", "sharded"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("version-1-stream-without-state", {}), ("version-1-stream", {"trainable_only": True})],
    ids=["with a count of batches", "with the stream's state and trainable_only"],
)
def test_a_stored_stream_resumes_to_the_weights_of_an_unbroken_run(name, options, kind, ranks, tmp_path):
    shutil.copytree(STORED / name / kind, tmp_path / kind)
    for iterations, weights in ranks(stream.RANKS).run(stream.run, kind, tmp_path / kind, **options):
        assert iterations == [7, 8]
        torch.testing.assert_close(weights, stream.expected())


def test_a_stream_goes_on_after_the_used_batches_if_only_the_engines_counters_were_saved(tmp_path):
    trainer = Engine(lambda engine, batch: None)
    torch.save({"iteration": 2, "epoch_length": 5, "max_epochs": 1}, tmp_path / "trainer_2.pt")
    seen = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(trainer.state.batch))
    with pytest.warns(UserWarning, match="keeps no random state"):
        assert zero.Checkpoint({"trainer": trainer}, tmp_path).resume()
    trainer.run(DataLoader(stream.Stream(range(5)), batch_size=None))
    assert seen == [2, 3, 4]
