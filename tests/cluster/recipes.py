"""The manual's recipes, taken from its pages, and what their tests have in common."""

import os
import re
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def printed(page, containing):
    """Return the one code block of a page that has the given text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


def prepare(folder):
    """Put the ``train.py`` of the recipes into ``folder``, and return the environment in which to start them."""
    (folder / "train.py").write_text("from tests.cluster.job import main\n\nmain()\n")
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def wait_until(condition, folder, seconds=600):
    """Wait for ``condition``, and fail with the logs in ``folder`` if it does not come true."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, logs(folder)
        time.sleep(0.5)


def logs(folder):
    return "\n".join(f"--- {path.name}\n{path.read_text()[-6000:]}" for path in sorted(folder.glob("*.out")))
