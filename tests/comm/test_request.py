"""Requests merge to the same decision along any path."""

import functools
import random

from ignite_zero._comm.request import BITS, Differs, Phase, Request


def draw(generator):
    small = functools.partial(generator.randrange, 2)
    phase = generator.choice([Phase.FORWARD, Phase.BACKWARD])
    return Request(phase, -small(), 1, state=small(), ahead=small(), needs=small(), bits=generator.getrandbits(BITS))


def test_the_earliest_request_wins_with_the_bits_of_all_who_sent_it():
    generator = random.Random(0)
    for _ in range(500):
        requests = [draw(generator) for _ in range(generator.randint(1, 5))]
        winners = [request for request in requests if request.key == min(requests).key]
        shuffled = generator.sample(requests * 2, 2 * len(requests))
        decision = functools.reduce(Request.merge, (Request.unpack(request.pack()) for request in shuffled))
        assert decision.key == winners[0].key
        assert decision.unanimous == (len(winners) == len(requests))
        assert decision.bits == functools.reduce(int.__or__, (request.bits for request in winners))
        assert decision.needs == max(request.needs for request in winners)
        if decision.unanimous:
            assert bool(decision.differs & Differs.STATE) == (len({request.state for request in requests}) > 1)
