"""Building a model that no rank can hold.

Constructors run unchanged, so they draw the same random numbers as in an ordinary build. Only the newest few parameters
are whole, and each older one is an ``InitShard``. On leaving, they are all cut into chunks.
"""

import contextlib
import gc
import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._config import Setting, ZeroConfig
from ignite_zero._libraries import loaders
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import HOST
from ignite_zero._model import checks
from ignite_zero._model.device import compute_device
from ignite_zero._model.init_shard import InitContext, InitShard
from ignite_zero._model.watched import ModuleWatcher
from ignite_zero._model.wrap import apply_sharding, stage_3
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.connect import connect, needs_collectives
from ignite_zero._sharding.layout import is_persistent
from ignite_zero._sharding.stored import is_wrapper_class, parts_of
from ignite_zero._tensors import views, wrappers
from ignite_zero._tensors.parameters import ManagedParameter, swap_into
from ignite_zero._tensors.proxy import ProxyTensor

_MOST_WHOLE = 1 << 22  # elements that stay whole while the constructor may still be filling them
_open: list["Init"] = []


class _Whole(NamedTuple):
    """A parameter that has not been sharded yet, with the id of its module."""

    parameter: weakref.ref[Tensor]
    numel: int
    module: int


class _SharedRandomState:
    """Has every rank draw rank 0's numbers, on the CPU or on an accelerator. See Note [Every rank builds]."""

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._own = self._get()
        self._set(broadcast(group, self._get()))
        self._was_different = not torch.equal(self._own, self._get())

    def give_back(self) -> None:
        """Restore this rank's own state, or ranks that were seeded differently would share their dropout."""
        rank_0s = broadcast(self._group, self._get())
        seeded_meanwhile = not torch.equal(rank_0s, self._get())
        if self._was_different and not seeded_meanwhile:
            self._set(self._own)

    def _get(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _set(self, state: Tensor) -> None:
        if self._device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(self._device).set_rng_state(state, self._device)


class _Build:
    """The modules and parameters made inside one ``with Init():``. Closing ``cleanup`` removes its global hooks."""

    def __init__(self, config: ZeroConfig, cleanup: contextlib.ExitStack) -> None:
        self._config = config
        self._cleanup = cleanup
        self._depth = len(_open)
        self._thread = threading.get_ident()
        self._whole: dict[int, _Whole] = {}  # by the parameter's id, the oldest first
        self._persistent = 0  # elements
        self._owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # of new parameters
        self._split_ties: list[tuple[weakref.ref[Tensor], InitShard]] = []

        group = RankGroup.of(config.process_group, config.timeout)
        self._group = group
        group.vote("the start of Init")
        device = compute_device(config, group)
        pool = MemoryPool(config, device, group.neighbours, is_automatic=config.stage == "auto")
        self._context = InitContext(group, pool, checks.check_shard_size(config, group))
        self._random_states = [_SharedRandomState(group, torch.device("cpu"))]
        if device.type not in ("cpu", "meta"):
            self._random_states.append(_SharedRandomState(group, device))
        if needs_collectives(device):  # NCCL takes memory as it connects, which a loader may not leave
            connect(group, device, config)

        self._watcher = ModuleWatcher(self._on_parameter)
        cleanup.callback(self._watcher.close)
        cleanup.callback(registration.register_module_parameter_registration_hook(self._on_registration).remove)
        cleanup.callback(registration.register_module_module_registration_hook(self._on_registration).remove)
        loaders.load_serially(cleanup)

    def _is_in_charge(self) -> bool:
        """Return whether the running code builds for this ``Init``, and not for an inner one or on another thread."""
        is_innermost = all(inner.config == self._config for inner in _open[self._depth :])
        return is_innermost and threading.get_ident() == self._thread

    def _on_registration(self, module: nn.Module, name: str, member: object) -> None:
        """Start to watch a module that is about to get a parameter or a child."""
        if self._is_in_charge():
            self._watcher.watch(module)
            loaders.skip_warm_ups(self._cleanup)  # a loader may be imported as late as its first call

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not self._is_in_charge():
            return
        if isinstance(parameter, ProxyTensor) and parameter._zero.member.parameter() is not parameter:
            self._give_own_values(parameter)
        if isinstance(parameter, ManagedParameter) and not isinstance(parameter._zero, InitShard):
            return  # it belongs to a finished model
        self._owners[id(module)] = module
        if not parameter.requires_grad:
            if is_wrapper_class(type(parameter)):
                wrappers.check(name, parameter)
                wrappers.detach_parts(parameter)
            for part in parts_of(parameter).values():
                self._add_whole(part, module)
        self._add_whole(parameter, module)

    def _give_own_values(self, parameter: ProxyTensor) -> None:
        """Make an ordinary parameter of one that was made from a sharded one, as in ``Parameter(weight.data)``."""
        source = parameter._zero
        swap_into(parameter, nn.Parameter(parameter.detach().clone()))
        del vars(parameter)["_zero"]
        if isinstance(source, InitShard):
            self._split_ties.append((weakref.ref(parameter), source))

    def _add_whole(self, parameter: Tensor, module: nn.Module) -> None:
        is_special = checks.has_own_dispatch(parameter) or isinstance(parameter, ManagedParameter)
        if _has_values(parameter) and not is_special:
            self._whole[id(parameter)] = _Whole(weakref.ref(parameter), parameter.numel(), id(module))
        self._shard_oldest(spare=id(module))

    def _shard_oldest(self, spare: int) -> None:
        """Shard the oldest whole parameters. The module ``spare`` keeps its own, as it has yet to initialise them."""
        allowed = min(self._config.chunk_size or _MOST_WHOLE, _MOST_WHOLE)
        total = sum(whole.numel for whole in self._whole.values())
        for key, whole in list(self._whole.items()):
            if total <= allowed:
                break
            parameter = whole.parameter()
            if parameter is not None and whole.module == spare and total <= 4 * max(allowed, whole.numel):
                continue
            total -= whole.numel
            # A parameter of which the constructor holds a view stays whole, or a write to the view would be lost.
            if parameter is None or not _is_viewed(parameter):
                del self._whole[key]
                if parameter is not None:
                    self._shard(parameter)

    def _shard(self, parameter: Tensor) -> None:
        if isinstance(parameter, ManagedParameter) or not parameter.numel():
            return
        placement = self._config.offload_params
        if is_persistent(parameter.numel(), self._persistent, self._config):
            self._persistent += parameter.numel()
            placement = None
        reserve = self._context.pool.reserve  # room for the chunks that the parameters will move into
        reserve[HOST] = max(reserve[HOST], 4 * parameter.nbytes)
        InitShard(parameter, parameter, self._context, placement)

    def finish(self) -> None:
        """Cut the models that were built into chunks."""
        self._context.last_used = None
        roots = self._roots()
        # A module that was dropped in a reference cycle may have been collected on some ranks and not on others.
        if len(set(self._group.share("the end of Init", len(roots)))) > 1 or len(roots) > 1:
            del roots
            gc.collect()
            roots = self._roots()
        for random_state in reversed(self._random_states):
            random_state.give_back()
        self._refuse_split_ties(roots)
        for root in roots:
            apply_sharding(root, self._config, trained=None)
        device = self._context.pool.device
        if roots and device.type not in ("cpu", "meta"):
            # The blocks that the parameters had are of no use to chunks, and would only be cut up by activations.
            torch.get_device_module(device).empty_cache()

    def _roots(self) -> list[nn.Module]:
        """Return the models that were built: modules with new parameters, which no other such module contains."""
        built = [
            module
            for module in self._watcher.modules.values()
            if any(id(part) in self._owners for part in module.modules()) and all(map(_has_values, module.parameters()))
        ]
        inner: set[int] = set()
        for module in built:
            for child in module.children():
                inner.update(map(id, child.modules()))
        return [module for module in built if id(module) not in inner]

    def _refuse_split_ties(self, roots: list[nn.Module]) -> None:
        """Raise if two parameters would share memory in plain PyTorch. One that has replaced the other is no tie."""
        names = {id(parameter): name for root in roots for name, parameter in root.named_parameters()}
        for reference, source in self._split_ties:
            first = names.get(id(source.member.parameter()))
            second = names.get(id(reference()))
            if first and second and not source.moved:
                raise views.tie_error(
                    first, second, "To start from the same values, use nn.Parameter(a.weight.clone())."
                )


def _has_values(parameter: Tensor) -> bool:
    return not (parameter.is_meta or nn.parameter.is_lazy(parameter))


def _is_viewed(parameter: Tensor) -> bool:
    return _torch.storage_users(parameter) > _torch.storage_users(torch.empty(1, device="cpu"))


class Init:
    """Context in which models are built already sharded. Enter it on every rank, and build the same model on each.

    The weights are those that an ordinary build on rank 0 gives. A rank holds its shard and a few whole parameters.

    Args:
        config: by default stage 3. The only other stage that it takes is ``"auto"``.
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
        # Inside an ``Init`` with the same settings, this one does nothing. The outer one makes the chunks at its end,
        # so a parent module may still initialise the children that were built here.
        is_repeated = bool(_open) and _open[-1].config == self.config
        build = None if is_repeated else _Build(self.config, cleanup)
        _open.append(self)
        cleanup.callback(_open.pop)
        self._entries.append((build, cleanup))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        build, cleanup = self._entries.pop()
        cleanup.close()
        if build is not None and error is None:
            build.finish()
