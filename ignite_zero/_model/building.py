"""Building a model that no rank can hold.

Constructors run unchanged, on the CPU, so they draw the same random numbers as in an ordinary build. Only the newest
few parameters are whole. Older ones are *parked*: rank 0's values are spread over the ranks, and an operator that comes
back to one, such as a parent's initialisation, fetches it for the moment. On leaving, they are all cut into chunks.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.account import Account
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import trim_heap
from ignite_zero._model import checks
from ignite_zero._model.collect import collect, distribute
from ignite_zero._model.layout import is_persistent
from ignite_zero._model.member import Member
from ignite_zero._model.parameters import Managed, Sharded, become, class_for
from ignite_zero._model.parts import Part
from ignite_zero._model.remote import Remote
from ignite_zero._model.slots import Slot
from ignite_zero._model.wrap import adopt, stage_3
from ignite_zero._transfer.team import Team

_WINDOW = 1 << 22  # elements that stay whole while the constructor may still be filling them
_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"  # or transformers' loader threads read the whole model ahead
_open: list[Init] = []


class Parked:
    """The source of a parameter while the model is being built."""

    def __init__(self, parameter: Tensor, build: _Build, placement: str | None) -> None:
        self._team, self._timeout, self._successor = build.team, build.config.timeout, None  # type: ignore[var-annotated]
        length = -(-parameter.numel() // build.shards)
        self._spans = [
            range(rank % build.shards * length, (rank % build.shards + 1) * length) for rank in range(build.team.size)
        ]
        self.member = Member(
            f"a parameter of shape {tuple(parameter.shape)}", parameter, 0, self._spans[build.team.rank]
        )
        self._primary = build.team.rank < build.shards
        self.store = Store(build.account, "weights", len(self.member.span), parameter.dtype, placement)
        self._keep(self.member.flatten(parameter.detach()))

    def _keep(self, flat: Tensor) -> None:
        self._team.require_equal("Init", {"the model": self.member.name}, "Build the same one on all.", self._timeout)
        spans = [self.member.span_in(span) for span in self._spans]
        with self.store.edit(0, self.store.numel, read=False) as piece:
            piece.copy_(distribute(self._team, flat, spans, flat.dtype, self._timeout))

    def part(self) -> Part:
        return self.member.part(self.store.dtype, lambda: self.store.read(0, self.store.numel), self._primary)

    def hand_over(self, slot: Slot) -> None:
        self.store.free()
        self._successor = slot  # type: ignore[assignment]

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        if self._successor is not None:
            raise RuntimeError(
                f"This view of {self._successor.member.name!r} was made while the model was being built, and the "
                "parameter has moved since. Take the view in forward, or clone() it."
            )
        with _torch.plumbing():
            self._team.vote("a use of a parameter inside Init", 0, self._timeout)
            flat = self.member.flatten(collect(self._team, [self.part()], True, "Init", self._timeout)[0])
        yield flat
        if write:
            with _torch.plumbing():
                self._keep(flat)

    def has_piece(self) -> bool:
        return False  # the operands may differ by rank, and rank 0's count

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented


class _Build:
    """What one ``with Init():`` has seen."""

    def __init__(self, config: ZeroConfig) -> None:
        self.config, self.team = config, Team.of(config.process_group, config.timeout)
        self.shards = checks.check_shard_size(config, self.team)
        self.account = Account(config, checks.compute_device(config), self.team.neighbours)
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._window: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._persistent = self._untrimmed = 0
        self._thread = threading.get_ident()

    def on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == self._thread:
            self.modules[id(parent)] = parent

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() != self._thread:
            return
        self.modules[id(module)] = module
        if isinstance(parameter, Remote) and not isinstance(parameter, Managed):  # as in Parameter(weight.data)
            values = nn.Parameter(parameter.detach().clone())
            become(parameter, values)
            del vars(parameter)["_zero"]
        ordinary = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(
            parameter
        )
        if ordinary and not isinstance(parameter, Managed) and not parameter.is_meta:
            self._window[id(parameter)] = weakref.ref(parameter), parameter.numel(), id(module)
        self._park_oldest(spare=id(module))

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
                if parameter is not None and not isinstance(parameter, Managed) and numel:
                    self._park(parameter)

    def _park(self, parameter: Tensor) -> None:
        persistent = is_persistent(parameter.numel(), self._persistent, self.config)
        self._persistent += parameter.numel() * persistent
        if self.account.in_host_memory or not self.account.reserve["host"]:
            self.account.reserve["host"] = max(self.account.reserve["host"], 4 * parameter.nbytes)
        with _torch.plumbing():
            parked = Parked(parameter, self, None if persistent else self.config.offload_params)
            become(parameter, class_for(Sharded, type(parameter)).over(parked, parameter.dtype, parameter.device))
        vars(parameter)["_zero"] = parked
        self._untrimmed += parameter.nbytes
        if self._untrimmed > 4 * _WINDOW:
            self._untrimmed = 0
            trim_heap()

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
        for root in roots:
            adopt(root, self.config)
