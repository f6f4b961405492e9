"""The long mode: ``python -m tests.differential --programs 5000``. It prints a failing program once it is shrunk."""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.differential.search import SIZES, check, for_programs
from tests.support.ranks import Ranks

FAILED = "FAILED"


def main(options):
    """Run the programs, print how they have ended, and return whether any has failed."""
    ranks = functools.cache(Ranks)
    outcomes = collections.Counter()
    start = time.monotonic()

    def print_progress():
        print(f"{outcomes.total()} programs, {outcomes.total() / (time.monotonic() - start):.1f} a second", flush=True)

    def try_program(folder, program):
        try:
            outcome = check(ranks, folder, program) or "equal to plain PyTorch"
        except AssertionError as error:
            if not options.keep_going:
                raise
            print(f"{FAILED}: {json.dumps(program)}\n{error}\n", flush=True)
            outcome = FAILED
        outcomes[program["ranks"], outcome] += 1
        if outcomes.total() % 100 == 0:
            print_progress()

    try:
        with tempfile.TemporaryDirectory() as folder:
            for_programs(functools.partial(try_program, Path(folder)), options.programs, options.seed, options.ranks)
    finally:
        for size in options.ranks:
            ranks(size).close()
        for (size, outcome), count in sorted(outcomes.items()):
            print(f"{count:6} with world size {size}: {outcome}")
        print_progress()
    return any(outcome == FAILED for _, outcome in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--ranks", type=int, nargs="+", default=SIZES, help="the world sizes to draw from")
    parser.add_argument("--keep-going", action="store_true", help="print each failing program as it is, and go on")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "tests.differential.run"])  # so that a rank starts at once
    sys.exit(main(parser.parse_args()))
