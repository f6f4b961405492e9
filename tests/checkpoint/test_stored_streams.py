"""Checkpoints that earlier releases saved in the middle of a stream."""

import shutil
from pathlib import Path

import pytest
import torch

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
