import os

import pytest
import torch

from tests.support import seaweed
from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """``ranks(2).run(function, *args)`` calls a module-level function on two live ranks."""
    pools = {}

    def pool(size, backend="gloo", prepare=None):
        return pools.setdefault((size, backend, prepare), Ranks(size, backend, prepare))

    yield pool
    for each in pools.values():
        each.close()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """The port of an S3 server with the bucket ``runs``."""
    if not seaweed.program():
        pytest.skip(seaweed.ABSENT)
    with seaweed.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


def pytest_configure(config):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no test looks for credentials beyond this host
    if config.option.markexpr != "gpu":  # the other tests name no device, and mean the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and "long" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs with `-m long`"))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and `-m gpu`"))
