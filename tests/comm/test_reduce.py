"""A reduce on its own: random layouts over every transport, against a sum of whole tensors."""

import gc
import random
from unittest import mock

import pytest
import torch

from ignite_zero import ZeroConfig
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import Link
from ignite_zero._comm.transport import Job
from ignite_zero._sharding.connect import connect
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.transports import using
from tests.support.truth import Net, Pair

JOB = Job("a test", 2, lambda nbytes: mock.Mock(view=lambda dtype, numel: torch.full([numel], torch.nan, dtype=dtype)))


def contribute(seed, of_rank, dtype):
    """One rank's contribution, and the same as one tensor. Ranks share the layout and nothing else."""
    common = random.Random(seed)
    draw = random.Random(f"{seed} {of_rank}")
    torch.manual_seed(draw.getrandbits(32))
    spans = []
    for _ in range(common.randint(1, 20)):
        start = spans[-1].stop + common.choice([0, 0, 5]) if spans else 0
        spans.append(range(start, start + common.choice([0, 1, 7, 150, 400])))
    whole = torch.zeros(spans[-1].stop // world() * world() + world(), dtype=dtype)
    scale = draw.choice([1, 1, 1, 128])
    tensors = {}
    for index, span in enumerate(spans):
        values = torch.randn(len(span), dtype=dtype)
        other = values.conj() if dtype.is_complex else values.bfloat16()
        given = draw.choice([None, other, values[:1].expand(len(span)), *[values] * 6])
        if given is not None:
            tensors[index] = given
            whole[span.start : span.stop] = given.to(dtype) / scale
    earlier = torch.randn_like(whole) if draw.random() < 0.15 else None
    large = [span for span in spans if len(span) > 100]
    mine = Contribution([span.start for span in spans], tensors, large, 1 / world(), scale, earlier)
    return mine, whole if earlier is None else whole + earlier


@pytest.mark.parametrize("name", ["shared", "sockets", "collectives"])
@on_ranks(2, 3)
def test_a_reduce_gives_the_mean_whatever_each_rank_has(name):
    with using(name) as choice:
        transport = connect(RankGroup.of(), torch.device("cpu"), ZeroConfig(**choice)).transport
    for seed in range(60):
        dtype = (torch.float32, torch.float64, torch.complex64)[seed % 3]
        mean = sum(contribute(seed, of_rank, dtype)[1] for of_rank in range(world())) / world()
        expected = mean.view(world(), -1)[rank()]
        (mine, _) = contribute(seed, rank(), dtype)
        before = [tensor.clone() for tensor in mine.tensors.values()]
        out = torch.full_like(expected, torch.nan)
        transport.reduce(mine, out, JOB).wait()
        torch.testing.assert_close(out, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        assert all(map(torch.equal, mine.tensors.values(), before)), "autograd's tensors may be somebody else's too"


@pytest.mark.parametrize(("budget", "sent_in_place"), [(None, 4), ("1GiB", 0)], ids=["no budget", "a budget"])
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_sockets_copy_no_large_gradient_unless_a_budget_must_count_it(stage, budget, sent_in_place):
    gc.collect()  # an earlier test's model may have a budget
    pair = Pair(lambda: Net(width=600), stage=stage, chunk_size=600 * 601, shared_memory=False, host_memory=budget)
    send = Link.send
    in_place = []

    def note(link, tensor, *args):
        storage = tensor.untyped_storage()  # the library's own large buffers cannot be resized
        in_place.append(storage.resizable() and storage.nbytes() == 4 * 600**2)
        return send(link, tensor, *args)

    with mock.patch.object(Link, "send", note):
        pair.backward(0)
    pair.optimizer.destroy()
    assert sum(in_place) == sent_in_place
