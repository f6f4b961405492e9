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
        winners = [each for each in requests if each.key == min(requests).key]
        shuffled = generator.sample(requests * 2, 2 * len(requests))
        decision = functools.reduce(Request.merge, (Request.unpack(each.pack()) for each in shuffled))
        assert decision.key == winners[0].key and decision.unanimous == (len(winners) == len(requests))
        assert decision.bits == functools.reduce(int.__or__, (each.bits for each in winners))
        assert decision.needs == max(each.needs for each in winners)
        if decision.unanimous:
            assert bool(decision.differs & Differs.STATE) == (len({each.state for each in requests}) > 1)
