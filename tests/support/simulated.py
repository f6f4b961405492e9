"""A second device, ``sim``, that is as strict as a GPU about memory and ordering, on a machine without one.

``install()`` changes the whole process, so call it only in ranks of their own, as ``on_ranks`` does::

    @on_ranks(2, devices=["sim"])

``torch.get_device_module("sim")`` then looks like ``torch.cuda``. CPU kernels do the arithmetic. What it checks:

- Mixing devices raises, and so does allocating past ``set_limit``. New memory holds NaN.
- A non-blocking download into pinned memory leaves NaN there until the host has waited for it.
- The pinned source of a non-blocking upload must not change until the host has waited for it.
- Work on one stream that touches what another has written, or overwrites what another has read, needs a wait between
  them. That holds for copies, kernels and collectives, which run on a stream of their own as NCCL's do.
- Memory belongs to the stream that allocated it. Another stream waits for that one before using it, and is waited for
  (or named in ``record_stream``) before it is freed.

Breaking a rule gives NaN wherever the value can still be reached, and always a line in ``races()``.

Unlike CUDA, sizes are not rounded, nothing is cached, random numbers come from the CPU's generator, and LSTM and GRU
have no kernels.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

BACKEND = "cpu:gloo,sim:gloo"
DEFAULT_LIMIT = 16 * 2**30

_HELD = ("allocated", "peak", "limit", "pinned")
_EVENTS = (
    "allocations",
    "pinned_allocations",
    "host_to_device",
    "device_to_host",
    "pageable_copies",
    "synchronizations",
)


class _Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _HELD + _EVENTS]


def build():
    """Compile the device, once for each version of its source and of torch, and return the library's path."""
    sources = sorted(Path(__file__).parent.glob("simulated_*"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + torch.__version__.encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ignite-zero-tests")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"sim-{digest[:16]}.so"
    root = Path(torch.__file__).parent
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compiler = os.environ.get("CXX", "c++")
            partial = library.with_suffix(".partial")
            command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", "-o", partial, "-isystem", root / "include"]
            command += [source for source in sources if source.suffix == ".cpp"]
            try:
                subprocess.run([*command, f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"], check=True)
            except FileNotFoundError:
                raise RuntimeError(f"The sim device needs a C++20 compiler, and {compiler!r} was not found.") from None
            partial.rename(library)
    return library


@functools.cache
def _library():
    library = ctypes.CDLL(str(build()))
    library.sim_counters.restype = ctypes.POINTER(_Counters)
    library.sim_take_races.restype = ctypes.c_char_p
    library.sim_host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.sim_host_unregister.argtypes = [ctypes.c_void_p]
    return library


def _state():
    return _library().sim_counters().contents


@functools.cache
def install():
    """Add the device to this process."""
    torch.utils.rename_privateuse1_backend("sim")
    _library().sim_install()
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    _autocast()
    set_limit(None)


def set_limit(size):
    """The device's size in bytes; ``None`` for the default."""
    _state().limit = DEFAULT_LIMIT if size is None else int(size)


def counters():
    """Totals since ``reset``. ``host_to_device`` and ``device_to_host`` are bytes, and the others count events."""
    return {name: getattr(_state(), name) for name in _EVENTS}


def pinned_bytes():
    """Return the bytes of host memory that are pinned now."""
    return _state().pinned


def races():
    """Finish all work, and return and forget the kinds of missing wait seen so far."""
    return _library().sim_take_races().decode().splitlines()


def reset():
    """Start a test afresh: no races, zero counters, the peak at what is held now, and the default limit."""
    races()
    for name in _EVENTS:
        setattr(_state(), name, 0)
    _reset_peak()
    set_limit(None)


@contextlib.contextmanager
def without_races():
    """Run a block on a reset device, and fail if a wait between streams was missing in it."""
    if _state().allocated:
        gc.collect()  # An earlier test's model may be garbage that still has memory or a budget.
    reset()
    try:
        yield
        assert races() == []
    finally:
        set_limit(None)


def _reset_peak(device=None):
    _state().peak = _state().allocated


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("sim", 0), priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return super().__new__(cls, torch.device("sim", 0), enable_timing=enable_timing, blocking=blocking)


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(before if stream is None else stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _runtime_calls():
    """The part of ``torch.cuda.cudart()`` that pins memory where it lies."""
    return types.SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, flags: _library().sim_host_register(address, nbytes),
        cudaHostUnregister=_library().sim_host_unregister,
    )


def _device_module():
    default_stream = functools.cache(lambda: torch.Stream(0, 0, Stream().device_type))
    module = types.ModuleType("torch.sim")
    vars(module).update(
        Stream=Stream,
        Event=Event,
        stream=_on_stream,
        set_stream=torch.accelerator.set_stream,
        current_stream=torch.accelerator.current_stream,
        default_stream=lambda device=None: default_stream(),
        synchronize=torch.accelerator.synchronize,
        memory_allocated=lambda device=None: _state().allocated,
        memory_reserved=lambda device=None: _state().allocated,
        max_memory_allocated=lambda device=None: _state().peak,
        max_memory_reserved=lambda device=None: _state().peak,
        reset_peak_memory_stats=_reset_peak,
        mem_get_info=lambda device=None: (max(0, _state().limit - _state().allocated), _state().limit),
        empty_cache=lambda: None,
        cudart=_runtime_calls,
        device=lambda device: contextlib.nullcontext(),
        set_device=lambda device: None,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _lazy_init=lambda: None,  # without it torch 2.11 takes the device for unused, and skips synchronize()
        _is_in_bad_fork=lambda: False,
    )
    return module


@functools.cache
def _autocast():
    """Products run in the autocast type, and norms and losses in fp32. The cache keeps the registrations alive."""

    def cast_and_run(op, full_precision, *args, **kwargs):
        dtype = torch.float32 if full_precision else torch.get_autocast_dtype("sim")
        with torch.autocast("sim", enabled=False):
            return op(*(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args), **kwargs)

    others = torch.library.Library("_", "IMPL")
    aten = torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "scaled_dot_product_attention")
    for name in (*products, "layer_norm", "group_norm", "mse_loss", "cross_entropy_loss"):
        kernel = functools.partial(cast_and_run, getattr(torch.ops.aten, name).default, name not in products)
        aten.impl(name, kernel, "AutocastPrivateUse1")
    return others, aten
