"""Building a model that no rank can hold.

Constructors run unchanged, on the CPU, so they draw the same random numbers as in an ordinary build. Only the newest
few parameters are whole. Of older ones, rank 0's values are spread over the ranks, and an operator that comes back to
one, such as a parent's initialisation, fetches it for the moment. On leaving, they are all cut into chunks.
"""

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._config import Setting, ZeroConfig
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import HOST, drop_file_pages, trim_heap
from ignite_zero._model import checks, wrappers
from ignite_zero._model.device import compute_device
from ignite_zero._model.parameters import ManagedParameter, ShardedParameter, class_for, swap_into
from ignite_zero._model.proxy import ProxyTensor
from ignite_zero._model.wrap import apply_sharding, stage_3
from ignite_zero._sharding.collect import broadcast, collect, distribute
from ignite_zero._sharding.layout import is_persistent
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.shards import LocalShard
from ignite_zero._sharding.stored import is_wrapper_class, parts_of, stored
from ignite_zero._torch import Args, Kwargs

_MOST_WHOLE = 1 << 22  # elements that stay whole while the constructor may still be filling them
_WORTH_TRIMMING = 1 << 16
_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"  # or transformers' loader threads read the whole model ahead
_open: list["Init"] = []


class InitShard:
    """A parameter's shard while the model is being built. It is the ``ProxySource`` of the parameter."""

    def __init__(self, parameter: Tensor, values: Tensor, build: "_Build", placement: str | None) -> None:
        """Shard ``values``, and make ``parameter`` stand for them."""
        self._build, self._placement, self._device, self._moved = build, placement, values.device, False
        self.pool = build.pool
        length = -(-values.numel() // build.shards)
        starts = [rank % build.shards * length for rank in range(build.group.size)]
        self._shards = [range(start, start + length) for start in starts]
        name = f"a parameter of shape {tuple(values.shape)}"
        self.member = Member(name, values, 0, self._shards[build.group.rank])
        with _torch.internal_ops():
            build.group.require_equal("Init", {"the model": name}, "Build the same one on every rank.")
            make = functools.partial(TieredBuffer, self.pool, "weights", len(self.member.span), values.dtype, placement)
            self.buffer = build.group.run_collective("Init", make)
            self._keep(self.member.flatten(values.detach()))
            drop_file_pages(values)
            swap_into(parameter, class_for(ShardedParameter, type(parameter)).over(self, values.dtype, values.device))
        vars(parameter)["_zero"], self.member.parameter = self, weakref.ref(parameter)
        if self.member.numel >= _WORTH_TRIMMING:
            trim_heap()

    def _keep(self, flat: Tensor) -> None:
        spans = [self.member.span_in(shard) for shard in self._shards]
        with self.buffer.edit(0, self.buffer.numel, read=False) as piece:
            piece.copy_(distribute(self._build.group, flat, spans, flat.dtype))

    def local_shard(self) -> LocalShard:
        primary = self._build.group.rank < self._build.shards
        return self.member.local_shard(self.buffer.dtype, lambda: self.buffer.read(0, self.buffer.numel), primary)

    def replace(self, parameter: Tensor, values: Tensor) -> None:
        """``parameter.data = values`` of another dtype, device or shape, as in ``model.half()``."""
        values = values.clone() if isinstance(values, ProxyTensor) else values
        self.free()
        InitShard(parameter, values, self._build, self._placement)

    def shard_copy(self, twin: Tensor) -> None:
        InitShard(twin, twin, self._build, self._placement)

    def free(self) -> None:
        self.buffer.free()
        self._moved = True

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        if self._moved:
            raise RuntimeError(
                f"This view of {self.member.name} was made while the model was being built, and the parameter has "
                "moved since. Take the view in forward, or clone() it."
            )
        group, shard = self._build.group, self.local_shard()
        with _torch.internal_ops():
            group.vote("a use of a parameter inside Init")
            flat = self.member.flatten(collect(group, [shard], True, "Init")[shard]).to(self._device)
        yield flat
        if write:
            with _torch.internal_ops():
                self._keep(flat)

    def has_piece(self) -> bool:
        return False  # the operands may differ by rank, and rank 0's count

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        return NotImplemented


class _Build:
    """What one ``with Init():`` has seen."""

    def __init__(self, config: ZeroConfig) -> None:
        self.config, self.group = config, RankGroup.of(config.process_group, config.timeout)
        self.group.vote("the start of Init")
        self.pool = MemoryPool(config, compute_device(config, self.group), self.group.neighbours)
        self.shards = checks.check_shard_size(config, self.group)
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._recent: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._persistent = 0
        self._thread = threading.get_ident()
        # Every rank draws rank 0's numbers, so that initialisers whose course depends on them stay in step.
        self._random_state = torch.get_rng_state()
        torch.set_rng_state(broadcast(self.group, torch.get_rng_state()))
        self._reseeded = not torch.equal(self._random_state, torch.get_rng_state())

    def return_random_state(self) -> None:
        """Give each rank its own random state back, or ranks that were seeded differently would share their dropout."""
        first = broadcast(self.group, torch.get_rng_state())
        if self._reseeded and torch.equal(first, torch.get_rng_state()):
            torch.set_rng_state(self._random_state)

    def on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == self._thread:
            self.modules[id(parent)] = parent

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() != self._thread:
            return
        self.modules[id(module)] = module
        if isinstance(parameter, ProxyTensor) and parameter._zero.member.parameter() is not parameter:
            # Made from a sharded one, as in ``Parameter(weight.data)``: it gets values of its own.
            swap_into(parameter, nn.Parameter(parameter.detach().clone()))
            del vars(parameter)["_zero"]
        if is_wrapper_class(type(parameter)) and not parameter.requires_grad:
            wrappers.check(name, parameter)
            wrappers.detach_parts(parameter)
        for each in parts_of(parameter).values() if not parameter.requires_grad else ():
            self._add_recent(each, id(module))
        self._add_recent(parameter, id(module))

    def _add_recent(self, parameter: Tensor, module: int) -> Tensor:
        special = checks.has_own_dispatch(parameter) or isinstance(parameter, ManagedParameter)
        if _has_values(parameter) and not special:
            reference = weakref.ref(parameter)
            self._recent[id(parameter)] = reference, parameter.numel(), module
            # Copies of a layer register nothing, and nn.TransformerEncoder is made of them.
            vars(parameter)["__deepcopy__"] = functools.partial(self._copy, reference)
        self._shard_oldest(spare=module)
        return parameter

    def _copy(self, reference: weakref.ref[Tensor], memo: dict[int, object]) -> Tensor:
        parameter = reference()
        assert parameter is not None
        return self._add_recent(type(parameter).__deepcopy__(parameter, memo), module=0)

    def _shard_oldest(self, spare: int) -> None:
        """Shard the oldest whole parameters. The module ``spare`` keeps its own, as it has yet to initialise them."""
        size = min(self.config.chunk_size or _MOST_WHOLE, _MOST_WHOLE)
        total = sum(numel for _, numel, _ in self._recent.values())
        for key, (reference, numel, module) in list(self._recent.items()):
            parameter = reference()
            if total <= size:
                break
            if parameter is not None and module == spare and total <= 4 * max(size, numel):
                continue
            total -= numel
            # A parameter of which the constructor holds a view stays whole, or a write to the view would be lost.
            if parameter is None or not _is_viewed(parameter):
                del self._recent[key]
                if parameter is not None:
                    self._shard(parameter)

    def _shard(self, parameter: Tensor) -> None:
        vars(parameter).pop("__deepcopy__", None)
        if isinstance(parameter, ManagedParameter) or not parameter.numel():
            return
        persistent = is_persistent(parameter.numel(), self._persistent, self.config)
        self._persistent += parameter.numel() * persistent
        reserve = self.pool.reserve  # room for the chunks that the parameters will move into
        reserve[HOST] = max(reserve[HOST], 4 * parameter.nbytes)
        InitShard(parameter, parameter, self, None if persistent else self.config.offload_params)

    def close(self) -> None:
        for reference, _, _ in self._recent.values():
            getattr(reference(), "__dict__", {}).pop("__deepcopy__", None)

    def roots(self) -> list[nn.Module]:
        """The models that were built: modules with new parameters, which no other such module contains."""

        def is_new(parameter: Tensor) -> bool:
            return id(parameter) in self._recent or isinstance(vars(parameter).get("_zero"), InitShard)

        built = [each for each in self.modules.values() if any(map(is_new, stored(each)))]
        built = [each for each in built if all(map(_has_values, each.parameters()))]
        inner = {id(below) for module in built for child in module.children() for below in child.modules()}
        return [module for module in built if id(module) not in inner]


def _has_values(parameter: Tensor) -> bool:
    return not (parameter.is_meta or nn.parameter.is_lazy(parameter))


def _is_viewed(parameter: Tensor) -> bool:
    return _torch.storage_users(parameter) > _torch.storage_users(torch.empty(1, device="cpu"))


class Init:
    """Context in which models are built already sharded. Enter it on every rank, and build the same model on each.

    The weights are those that an ordinary CPU build on rank 0 gives. A rank holds its shard and a few whole parameters.

    Args:
        config: by default stage 3.
        settings: override ``config``; see :class:`ZeroConfig`. ``ZeroOptimizer`` inherits them.

    Examples:
        >>> with Init():
        ...     model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 2))
    """

    def __init__(self, config: ZeroConfig | None = None, **settings: Setting) -> None:
        self.config = stage_3(config, settings, None, "Init")
        self._entries: list[tuple[_Build | None, contextlib.ExitStack]] = []

    def __enter__(self) -> "Init":
        cleanup = contextlib.ExitStack()
        # Inside another with the same settings there is nothing to add, and parents may still initialise the children.
        build = None if _open and _open[-1].config == self.config else _Build(self.config)
        if build is not None:
            depth = len(_open)

            def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
                if not any(each.config != self.config for each in _open[depth:]):
                    build.on_parameter(module, name, parameter)

            cleanup.callback(build.close)
            cleanup.callback(registration.register_module_parameter_registration_hook(on_parameter).remove)
            cleanup.callback(registration.register_module_module_registration_hook(build.on_module).remove)
        if _SERIAL_LOADING not in os.environ:
            os.environ[_SERIAL_LOADING] = "1"
            cleanup.callback(os.environ.pop, _SERIAL_LOADING, None)
        _open.append(self)
        cleanup.callback(_open.pop)
        self._entries.append((build, cleanup))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        build, cleanup = self._entries.pop()
        cleanup.close()
        if build is None or error is not None:
            return
        roots = build.roots()
        # A module that was dropped in a reference cycle may have been collected on some ranks and not on others.
        if len(set(build.group.share("the end of Init", len(roots)))) > 1 or len(roots) > 1:
            del roots
            gc.collect()
            roots = build.roots()
        build.return_random_state()
        for root in roots:
            apply_sharding(root, self.config)
