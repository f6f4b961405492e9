"""Building a model that no rank can hold.

Constructors run unchanged, on the CPU, so they draw the same random numbers as in an ordinary build. Only the newest
few parameters are whole. Older ones are *parked*: rank 0's values are spread over the ranks, and an operator that comes
back to one, such as a parent's initialisation, fetches it for the moment. On leaving, they are all cut into chunks.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from ignite_zero import _torch
from ignite_zero._chunks.collect import broadcast, collect, distribute
from ignite_zero._chunks.layout import is_persistent
from ignite_zero._chunks.member import Member
from ignite_zero._chunks.parts import Part
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.account import Account
from ignite_zero._memory.heap import trim_heap
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import HOST, drop_file_pages
from ignite_zero._model import checks
from ignite_zero._model.parameters import Managed, Sharded, become, class_for
from ignite_zero._model.remote import Remote
from ignite_zero._model.wrap import adopt, stage_3
from ignite_zero._transfer.team import Team

_WINDOW = 1 << 22  # elements that stay whole while the constructor may still be filling them
_WORTH_TRIMMING = 1 << 16
_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"  # or transformers' loader threads read the whole model ahead
_open: list[Init] = []


class Parked:
    """The source of a parameter while the model is being built."""

    def __init__(self, parameter: Tensor, values: Tensor, lot: _Lot, placement: str | None) -> None:
        """Park ``values``, and make ``parameter`` stand for them."""
        self._lot, self._placement, self._device, self._moved = lot, placement, values.device, False
        length = -(-values.numel() // lot.shards)
        starts = [rank % lot.shards * length for rank in range(lot.team.size)]
        self._shards = [range(start, start + length) for start in starts]
        name = f"a parameter of shape {tuple(values.shape)}"
        self.member = Member(name, values, 0, self._shards[lot.team.rank])
        with _torch.plumbing():
            lot.team.require_equal("Init", {"the model": name}, "Build the same one on every rank.", lot.timeout)
            make = functools.partial(Store, lot.account, "weights", len(self.member.span), values.dtype, placement)
            self.store = lot.team.attempt("Init", make, lot.timeout)
            self._keep(self.member.flatten(values.detach()))
            drop_file_pages(values)
            become(parameter, class_for(Sharded, type(parameter)).over(self, values.dtype, values.device))
        vars(parameter)["_zero"], self.member.parameter = self, weakref.ref(parameter)
        if self.member.numel >= _WORTH_TRIMMING:
            trim_heap()

    def _keep(self, flat: Tensor) -> None:
        spans = [self.member.span_in(shard) for shard in self._shards]
        with self.store.edit(0, self.store.numel, read=False) as piece:
            piece.copy_(distribute(self._lot.team, flat, spans, flat.dtype, self._lot.timeout))

    def part(self) -> Part:
        primary = self._lot.team.rank < self._lot.shards
        return self.member.part(self.store.dtype, lambda: self.store.read(0, self.store.numel), primary)

    def replace(self, parameter: Tensor, values: Tensor) -> None:
        """``parameter.data = values`` of another dtype, device or shape, as in ``model.half()``."""
        values = values.clone() if isinstance(values, Remote) else values
        self.leave()
        Parked(parameter, values, self._lot, self._placement)

    def park_copy(self, twin: Tensor) -> None:
        Parked(twin, twin, self._lot, self._placement)

    def leave(self) -> None:
        self.store.free()
        self._moved = True

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        if self._moved:
            raise RuntimeError(
                f"This view of {self.member.name} was made while the model was being built, and the parameter has "
                "moved since. Take the view in forward, or clone() it."
            )
        team, timeout = self._lot.team, self._lot.timeout
        with _torch.plumbing():
            team.vote("a use of a parameter inside Init", 0, timeout)
            flat = self.member.flatten(collect(team, [self.part()], True, "Init", timeout)[0]).to(self._device)
        yield flat
        if write:
            with _torch.plumbing():
                self._keep(flat)

    def has_piece(self) -> bool:
        return False  # the operands may differ by rank, and rank 0's count

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented


class _Lot(NamedTuple):
    """Where parameters are parked."""

    team: Team
    shards: int
    account: Account
    timeout: float | None


class _Build:
    """What one ``with Init():`` has seen."""

    def __init__(self, config: ZeroConfig) -> None:
        self.config, self.team = config, Team.of(config.process_group, config.timeout)
        self.team.vote("the start of Init", 0, config.timeout)
        account = Account(config, checks.compute_device(config, self.team), self.team.neighbours)
        self._lot = _Lot(self.team, checks.check_shard_size(config, self.team), account, config.timeout)
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._window: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._persistent = 0
        self._thread = threading.get_ident()
        # Every rank draws rank 0's numbers, so that initialisers whose course depends on them stay in step.
        self._random_state = torch.get_rng_state()
        torch.set_rng_state(broadcast(self.team, torch.get_rng_state(), config.timeout))
        self._borrowed = not torch.equal(self._random_state, torch.get_rng_state())

    def return_random_state(self) -> None:
        """Ranks that were seeded differently must not go on to share their dropout."""
        first = broadcast(self.team, torch.get_rng_state(), self.config.timeout)
        if self._borrowed and torch.equal(first, torch.get_rng_state()):
            torch.set_rng_state(self._random_state)

    def on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == self._thread:
            self.modules[id(parent)] = parent

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() != self._thread:
            return
        self.modules[id(module)] = module
        if isinstance(parameter, Remote) and parameter._zero.member.parameter() is not parameter:
            # Made from a sharded one, as in ``Parameter(weight.data)``: it gets values of its own.
            become(parameter, nn.Parameter(parameter.detach().clone()))
            del vars(parameter)["_zero"]
        self._admit(parameter, id(module))

    def _admit(self, parameter: Tensor, module: int) -> Tensor:
        special = type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if not (special or isinstance(parameter, Managed) or parameter.is_meta or nn.parameter.is_lazy(parameter)):
            reference = weakref.ref(parameter)
            self._window[id(parameter)] = reference, parameter.numel(), module
            # Copies of a layer register nothing, and nn.TransformerEncoder is made of them.
            vars(parameter)["__deepcopy__"] = functools.partial(self._copy, reference)
        self._park_oldest(spare=module)
        return parameter

    def _copy(self, reference: Any, memo: dict[int, Any]) -> Tensor:
        return self._admit(type(reference()).__deepcopy__(reference(), memo), module=0)

    def _park_oldest(self, spare: int) -> None:
        """Those of the module that is being built stay, since its ``reset_parameters`` is still to come."""
        size = min(self.config.chunk_size or _WINDOW, _WINDOW)
        total = sum(numel for _, numel, _ in self._window.values())
        for key, (reference, numel, module) in list(self._window.items()):
            parameter = reference()
            if total <= size:
                break
            if parameter is not None and module == spare and total <= 4 * max(size, numel):
                continue
            total -= numel
            # A parameter of which the constructor holds a view stays whole, or a write to the view would be lost.
            if parameter is None or not _is_viewed(parameter):
                del self._window[key]
                if parameter is not None:
                    self._park(parameter)

    def _park(self, parameter: Tensor) -> None:
        vars(parameter).pop("__deepcopy__", None)
        if isinstance(parameter, Managed) or not parameter.numel():
            return
        persistent = is_persistent(parameter.numel(), self._persistent, self.config)
        self._persistent += parameter.numel() * persistent
        reserve = self._lot.account.reserve  # room for the chunks that the parameters will move into
        reserve[HOST] = max(reserve[HOST], 4 * parameter.nbytes)
        Parked(parameter, parameter, self._lot, None if persistent else self.config.offload_params)

    def close(self) -> None:
        for reference, _, _ in self._window.values():
            getattr(reference(), "__dict__", {}).pop("__deepcopy__", None)

    def roots(self) -> list[nn.Module]:
        """The models that were built: modules with new parameters, which no other such module contains."""

        def is_new(parameter: Tensor) -> bool:
            return id(parameter) in self._window or isinstance(vars(parameter).get("_zero"), Parked)

        def is_ready(parameter: Tensor) -> bool:
            return not (parameter.is_meta or nn.parameter.is_lazy(parameter))

        built = [each for each in self.modules.values() if any(map(is_new, each.parameters()))]
        built = [each for each in built if all(map(is_ready, each.parameters()))]
        inner = {id(below) for module in built for child in module.children() for below in child.modules()}
        return [module for module in built if id(module) not in inner]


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

    def __init__(self, config: ZeroConfig | None = None, **settings: Any) -> None:
        self.config = stage_3(config, settings, None, "Init")
        self._entries: list[tuple[_Build | None, contextlib.ExitStack]] = []

    def __enter__(self) -> Init:
        cleanup = contextlib.ExitStack()
        # Inside another with the same settings there is nothing to add, and parents may still initialise the children.
        build = None if _open and _open[-1].config == self.config else _Build(self.config)
        if build is not None:
            depth = len(_open)

            def on_parameter(*args: Any) -> None:
                if not any(each.config != self.config for each in _open[depth:]):
                    build.on_parameter(*args)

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

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        build, cleanup = self._entries.pop()
        cleanup.close()
        if build is None or error is not None:
            return
        roots = build.roots()
        # A module that was dropped in a reference cycle may have been collected on some ranks and not on others.
        if len(set(build.team.share("the end of Init", len(roots), self.config.timeout))) > 1 or len(roots) > 1:
            del roots
            gc.collect()
            roots = build.roots()
        build.return_random_state()
        for root in roots:
            adopt(root, self.config)
