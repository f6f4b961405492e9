import collections
import gc
import os
import random

import pytest
import torch

from ignite_zero._memory import ledger
from tests.support import seaweed
from tests.support.ranks import Ranks

POOLS = {}
MOST_THREADS = 40  # each process group that a test has made leaves three, which keep waking up


@pytest.fixture(scope="session")
def ranks():
    """``ranks(2).run(function, *args)`` calls a module-level function on two live ranks."""

    def of(size, backend="gloo", prepare=None):
        return POOLS.setdefault((size, backend, prepare), Ranks(size, backend, prepare))

    yield of
    for group in POOLS.values():
        group.close()


@pytest.fixture(scope="module", autouse=True)
def no_models_from_other_files():
    """Budgets count every model of a rank, so ranks with leftovers from a file are started anew."""
    yield
    for group in POOLS.values():
        if group.processes and any(group.run(has_leftovers)):
            group.close()


def has_leftovers():
    if len(os.listdir("/proc/self/task")) > MOST_THREADS:
        return True
    if ledger._ledgers:
        gc.collect()
    return bool(ledger._ledgers)


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """The port of an S3 server with the bucket ``runs``."""
    if not seaweed.program():
        pytest.skip(seaweed.ABSENT)
    with seaweed.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


def pytest_configure(config):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no test looks for credentials beyond this host
    if not selects_only_gpu_tests(config):  # the other tests name no device, and mean the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        keep_to_own_cores(int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))


def selects_only_gpu_tests(config):
    """Return whether ``-m`` asks for the ``gpu`` mark, alone or as in ``-m "gpu and long"``."""
    expression = " ".join(config.option.markexpr.split())
    return "gpu" in expression.split(" and ") and " or " not in expression


class ModuleWithOptionalImports(pytest.Module):
    """A file of tests that is skipped if it imports a package that is not installed."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if not isinstance(cause, ModuleNotFoundError):
                raise
            package = cause.name.partition(".")[0]
            if package in ("ignite_zero", "tests", "examples", "torch", "ignite"):
                raise
            pytest.skip(f"needs {package}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    """Let the GPU tests run without the optional packages. In any other run, a missing package is an error."""
    if selects_only_gpu_tests(parent.config):
        return ModuleWithOptionalImports.from_parent(parent, path=module_path)
    return None


def keep_to_own_cores(worker, workers):
    """Ranks would otherwise spin for a peer that waits for a core, and interrupt each other at every message."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[worker % len(cores) :: workers])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def thin_out_sweeps(items):
    """Mark as ``long`` all cases of a ``sweep`` but a fixed sample of them."""
    cases = collections.defaultdict(list)
    for item in items:
        is_set_apart = item.get_closest_marker("long") or item.get_closest_marker("gpu")
        if item.get_closest_marker("sweep") and not is_set_apart:
            cases[item.path.name, item.originalname].append(item)
    for (_, name), sweep in cases.items():
        (sample_size,) = sweep[0].get_closest_marker("sweep").args
        random.Random(name).shuffle(sweep)
        for item in sweep[sample_size:]:
            item.add_marker(pytest.mark.long)


def pytest_collection_modifyitems(config, items):
    thin_out_sweeps(items)
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("long") and "long" not in config.option.markexpr:
            selection = '"gpu and long"' if item.get_closest_marker("gpu") else "long"
            item.add_marker(pytest.mark.skip(reason=f"runs with `-m {selection}`"))
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and `-m gpu`"))
