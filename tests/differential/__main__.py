"""The long mode: ``python -m tests.differential --programs 5000``. It prints a failing program once it is shrunk."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

from tests.differential.search import search
from tests.support.ranks import Ranks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=int, default=5000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--no-shrink", action="store_true", help="print the first failing program as it is")

if __name__ == "__main__":
    options, pools = parser.parse_args(), functools.cache(Ranks)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = search(pools, Path(folder), options.programs, options.seed, shrink=not options.no_shrink)
    finally:
        for size in (1, 2, 3, 4):
            pools(size).close()
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome or 'equal to plain PyTorch'}")
