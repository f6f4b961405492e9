"""How ranks divide a host's memory, and how it is pinned."""

import contextlib
import os
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ignite_zero as zero
from ignite_zero._comm import host
from ignite_zero._comm.group import RankGroup
from ignite_zero._memory import tiers
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import Net, adamw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups and Linux's mmap")
MIB = 1 << 20


@contextlib.contextmanager
def container(folder, root, path):
    """Own namespaces on a machine of 64 MiB, with ``root`` as the cgroups that it sees and ``path`` as its own."""
    readlink = os.readlink
    sysconf = os.sysconf
    pages = 64 * MIB // sysconf("SC_PAGE_SIZE")
    own = folder / f"own{rank()}"
    own.write_text(f"0::{path}\n")

    def readlink_with_own_namespaces(name, **options):
        target = readlink(name, **options)
        return f"{target}{rank()}" if "/ns/" in name else target

    with (
        mock.patch("os.readlink", readlink_with_own_namespaces),
        mock.patch("os.sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name)),
        mock.patch.multiple(host, _OWN_CGROUPS=own, _CGROUPS=folder / root),
    ):
        yield


@pytest.mark.parametrize(
    ("roots", "paths", "mebibytes"),
    [
        pytest.param(["free", "free"], ["/", "/"], [32, 32], id="no limit"),
        pytest.param(["job/a", "job/b"], ["/", "/"], [8, 30], id="a limit for each"),
        pytest.param(["job/b", "job/b"], ["/", "/"], [15, 15], id="one limit for both"),
        pytest.param(["job", "job"], ["/a", "/b"], [8, 20], id="nested limits"),
    ],
)
@on_ranks(2)
def test_each_limit_is_divided_among_the_ranks_under_it(roots, paths, mebibytes, cgroups):
    with container(cgroups, roots[rank()], paths[rank()]):
        assert host.host_capacity(RankGroup.of(dist.new_group()).neighbours) / MIB == mebibytes[rank()]


@pytest.fixture
def cgroups(tmp_path):
    """A folder that looks like ``/sys/fs/cgroup``."""
    for name, limit in {"free": "max", "job": 40 * MIB, "job/a": 8 * MIB, "job/b": 30 * MIB}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
    return tmp_path


@on_ranks(2)
def test_containers_do_not_each_claim_the_whole_host(tmp_path):
    model = Net(depth=16, width=512)  # 40 MiB of state in each rank
    with container(tmp_path, ".", "/"), pytest.raises(MemoryError):
        optimizer = adamw(model.parameters())
        zero.ZeroOptimizer(model, optimizer, stage=2, chunk_size=300_000, process_group=dist.new_group())


class Runtime(threading.local):
    """CUDA's runtime, in which each thread has a current device and a pending error."""

    index = pending = 0

    def __init__(self, code, calls):
        self.code = code
        self.calls = calls

    def cudaHostRegister(self, address, nbytes, flags):
        self.calls.append(("register", address, self.index))
        self.pending = self.code
        return self.code

    def cudaHostUnregister(self, address):
        self.calls.append(("unregister", address, self.index))

    def set_device(self, index):
        self.index = index

    def patch(self):
        return mock.patch.multiple(
            torch.cuda,
            cudart=lambda: self,
            set_device=self.set_device,
            device=lambda index: mock.patch.object(self, "index", index),
        )


def test_memory_is_pinned_for_the_gpu_of_the_model():
    runtime = Runtime(0, [])
    with runtime.patch():
        address = tiers.Allocation(tiers.HOST, 4096, torch.device("cuda", 1)).raw.data_ptr()
    assert runtime.calls == [("register", address, 1), ("unregister", address, 1)]
    assert runtime.index == 0


def test_memory_that_cannot_be_pinned_is_used_as_it_is():
    runtime = Runtime(2, [])
    tiers._warn_of_pageable_memory.cache_clear()
    with runtime.patch(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert tiers.Allocation(tiers.HOST, 4096, torch.device("cuda", 0)).raw.fill_(1).sum() == 4096
    assert ["could not be pinned" in str(warning.message) for warning in caught] == [True]
    assert not runtime.pending, "the next kernel would fail"
    assert [name for name, *_ in runtime.calls] == ["register", "register"]
