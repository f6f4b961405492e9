"""Every private torch API that the package uses. All are looked up on import, so a missing one fails at once."""

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import GetSetDescriptorType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T", bound=Tensor)
Hook = Callable[..., Any]
F = TypeVar("F", bound=Hook)
Args = Sequence[Any]  # of an operator
Kwargs = dict[str, Any]
Result = Tensor | Sequence[Tensor | None] | complex | None  # of an operator
SavedHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _unsupported(error: Exception) -> ImportError:
    return ImportError(
        f"ignite_zero does not support torch {torch.__version__}: {error}. Install a release from 2.11 to 2.14."
    )


try:
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

    Operator = torch._ops.OpOverload
    DispatchMode: Any = torch.utils._python_dispatch.TorchDispatchMode
    READ_SCALAR = torch.ops.aten._local_scalar_dense.default
    NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
    _TensorBase = torch._C.TensorBase
    _make_wrapper = Tensor._make_wrapper_subclass
    _swap_impl = torch._C._swap_tensor_impl
    _has_storage = torch._C._has_storage
    _is_zeros = Tensor._is_zerotensor
    _use_count = torch._C._storage_Use_Count
    id_of_storage = torch._C._storage_address  # type: ignore[attr-defined]
    _forbid_data_ptr = torch._C._set_throw_on_mutable_data_ptr
    _will_execute = torch._C._will_engine_execute_node
    _top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _engine = torch.autograd.Variable._execution_engine
    _NoFunctionModes = torch._C.DisableTorchFunction
    _NoAutocast = torch._C._DisableAutocast
    _any_autocast = torch._C._is_any_autocast_enabled
    set_grad_enabled = torch._C._set_grad_enabled
    is_profiling = torch._C._autograd._profiler_enabled
    count_dispatch_modes = torch._C._len_torch_dispatch_stack
    _without_modes = torch.utils._python_dispatch._disable_current_modes
    default_store = dist.distributed_c10d._get_default_store
    _new_group: Callable[..., Any] = dist.distributed_c10d._new_process_group_helper
    _world = dist.distributed_c10d._world
    in_functional_transform = torch._C._are_functorch_transforms_active
    backward_id = torch._C._current_graph_task_id
    running_node = torch._C._current_autograd_node
    push_saved_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    pop_saved_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
    saved_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
    unscale_and_check = torch._amp_foreach_non_finite_check_and_unscale_
    foreach_norm = torch._foreach_norm
    foreach_multiply = torch._foreach_mul_
    _PlainLoaderIterator = torch.utils.data.dataloader._SingleProcessDataLoaderIter
    _DatasetKind = torch.utils.data.dataloader._DatasetKind
    _create_fetcher = _DatasetKind.create_fetcher
    next_node_number = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
    is_tracing = torch._C._is_tracing
    set_node_number = torch._C._FunctionBase._set_sequence_nr  # type: ignore[attr-defined]
    function_modes = torch.overrides._get_current_function_mode_stack
    _tensor_use_count = _TensorBase._use_count  # type: ignore[attr-defined]
    _forward_grad_enabled = torch._C._is_fwd_grad_enabled
    _work_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]
except (AttributeError, ImportError) as error:
    raise _unsupported(error) from error

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

# Attributes of a module.
SAVE_METHOD = "_save_to_state_dict"
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
_CALL = "_compiled_call_impl"

NO_MEMORY = (
    "A sharded weight or gradient has no memory here that could be shared. Copy the values instead, as in "
    "`a.data.copy_(b)` in place of `a.data = b.data`, or work inside `with gathered(model)`."
)


def _guard_data_assignment() -> tuple[torch._C.DispatchKeySet, list[torch.library.Library]]:
    """Make ``plain.data = proxy`` raise. It would get past ``__torch_dispatch__`` and leave a null pointer.

    Its one check is an operator, which is caught under a spare dispatch key that only tensors without storage carry.
    """

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if type(target).__torch_dispatch__ is Tensor.__torch_dispatch__:
            raise RuntimeError(NO_MEMORY)
        return target.is_meta == source.is_meta

    key = "TESTING_ONLY_GenericWrapper"
    try:
        others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        others.fallback(torch.library.fallthrough_kernel, key)
        aten.impl("_has_compatible_shallow_copy_type", is_compatible, key)
        return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key)), [others, aten]
    except (AttributeError, RuntimeError, TypeError) as error:
        raise _unsupported(error) from error


_GUARD_KEYS, _libraries = _guard_data_assignment()

# Older releases lack the new names, and newer ones warn about the old.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

SOLE_USER = 2  # the ``storage_users`` of a new tensor: itself, and the storage's Python object
MODULE_INTERNALS = vars(nn.Module()).keys() - {"_parameters", "_buffers"}  # attributes that hold no tensor
raw_grad: GetSetDescriptorType = vars(_TensorBase)["grad"]
raw_data: GetSetDescriptorType = vars(_TensorBase)["data"]
RUNS_AT_ONCE = 2**63 - 1  # as a node's number. Of the nodes that are ready, autograd runs the highest first.

# A step uses these for every module or tensor, so they run no Python.
own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_parameters")
"""The table behind a module's own parameters. Writing to it runs no registration hook."""
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Like ``version``, but it raises for an inference tensor."""
top_saved_hooks: Callable[[], SavedHooks | None] = functools.partial(_top_hooks, True)
current_stream: Callable[[int], torch.Stream] = getattr(
    torch._C, "_accelerator_getStream", torch.accelerator.current_stream
)


def allow_foreach(kind: type[Tensor]) -> None:
    """Have torch's clipping give tensors of this class to the ``foreach`` operators, and not take them one by one."""
    with contextlib.suppress(AttributeError):
        torch.utils._foreach_utils._foreach_supported_types.append(kind)


def without_storage(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | torch.SymInt,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor without memory, all of whose operations go to ``cls.__torch_dispatch__``."""
    options = {"_extra_dispatch_keys": _GUARD_KEYS} | (
        {} if strides is None else {"strides": strides, "storage_offset": offset}
    )
    tensor = _make_wrapper(cls, shape, dtype=dtype, device=device, **options)  # type: ignore[arg-type]
    _forbid_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


def set_device_of_wrapper(wrapper: T, device: torch.device) -> T:
    """Change in place the device that a tensor without memory reports."""
    if wrapper.device != device:
        geometry = {"strides": wrapper.stride(), "storage_offset": wrapper.storage_offset()}
        swap(wrapper, _make_wrapper(type(wrapper), wrapper.shape, dtype=wrapper.dtype, device=device, **geometry))  # type: ignore[arg-type]
    return wrapper


def swap(first: Tensor, second: Tensor) -> None:
    """Exchange what two tensor objects are, attributes aside. Unlike ``swap_tensors``, it allows weak references."""
    _swap_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def never_compiled(function: F) -> F:
    """``torch.compiler.disable`` without the cost of its wrapper, for a function that only autograd calls."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function


def storage_id(tensor: Tensor) -> int:
    """The same for all tensors over one storage; 0 for a tensor that has none."""
    try:
        return id_of_storage(tensor)
    except RuntimeError:
        return 0


def storage_users(tensor: Tensor) -> int:
    """Rises by one for each further tensor over the same storage."""
    return _use_count(tensor.untyped_storage()._cdata)


def is_sole_user(tensor: Tensor) -> bool:
    """Whether no other tensor is over its storage."""
    return storage_users(tensor) <= SOLE_USER


def holders(tensor: Tensor) -> tuple[bool, int]:
    """Whether it is a view, and a count that rises with each holder of it, its base or its storage."""
    base, count = tensor._base, _tensor_use_count(tensor) + sys.getrefcount(tensor)
    if base is not None:
        count += _tensor_use_count(base) + sys.getrefcount(base)
    if _has_storage(tensor):
        count += _use_count(id_of_storage(tensor))
    return base is not None, count


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its memory can be read as it is. Autograd's zeros have none, and a conjugate is only marked as one."""
    lazy = tensor.is_conj() or tensor.is_neg() or _is_zeros(tensor)
    return type(tensor) is Tensor and tensor.is_contiguous() and not lazy


def version(tensor: Tensor) -> int:
    """Rises with each change in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def bare_backward(tensor: Tensor, gradient: Tensor) -> None:
    """Run ``tensor.backward(gradient)`` without the checks in Python, which take several times as long."""
    _engine.run_backward((tensor,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def after_backward(callback: Callable[[], None]) -> None:
    _engine.queue_callback(callback)


def in_custom_forward() -> bool:
    """Return whether a custom autograd function's ``forward`` may be running. It turns forward-mode gradients off."""
    return not _forward_grad_enabled()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def bare_apply(function: type[torch.autograd.Function]) -> Hook:
    """``function.apply`` without the Python around it, which serves torch.func and doubles the cost."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def only_accumulates(leaf: Any) -> bool:
    """Return whether this backward adds to the ``.grad`` behind the node ``leaf``, and runs no hook but one after that.

    That is not so under ``autograd.grad``, or once the user has registered hooks on the parameter.
    """
    parameter = leaf.variable
    if parameter._backward_hooks or len(parameter._post_accumulate_grad_hooks or ()) != 1:
        return False
    try:
        return _will_execute(leaf)
    except RuntimeError:
        return False


def gradient_hooks(tensor: Tensor) -> tuple[list[Hook], list[Hook]]:
    """The hooks from ``register_hook``, and those from ``register_post_accumulate_grad_hook``."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list(before.values()) if before else [], list(after.values()) if after else []


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Both tables themselves are shared, so that the handles that remove a hook keep working."""
    if source._backward_hooks is not None:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def remove_gradient_hook(tensor: Tensor, hook: Hook) -> None:
    _remove(tensor._post_accumulate_grad_hooks or {}, lambda each: each is hook)


def set_own_parameters(module: nn.Module, table: dict[str, Tensor | None]) -> None:
    vars(module)["_parameters"] = table


def all_modules(module: nn.Module) -> list[nn.Module]:
    """``module.modules()``, which builds names and nests generators, in a tenth of the time. ``module`` comes first."""
    found, seen = [module], {id(module)}
    for each in found:
        for child in each._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def copy_first_recurrent_weight(module: nn.RNNBase) -> None:
    """Give a recurrent layer's first weight memory of its own for this call."""
    module._update_flat_weights()
    module._flat_weights[0] = getattr(module, module._flat_weights_names[0]).clone()


def is_compiled(module: nn.Module) -> bool:
    call = vars(module).get(_CALL)
    while isinstance(call, CallWrapper):
        call = call.inner
    return call is not None or hasattr(type(module), "_opt_mod_attributes")


class CallWrapper:
    """Surrounds each call of a module, outside its hooks. It takes the place that ``module.compile()`` uses.

    A copy or a pickle of the module has no wrapper.

    Attributes:
        module: a weak reference, so that a dropped model is freed without the cyclic collector.
        inner: the compiled call or the wrapper that this one surrounds, if there is one.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.inner: Hook | None = vars(module).get(_CALL)
        vars(module)[_CALL] = self

    def inner_call(self) -> Hook:
        """Return what the module would run without this wrapper."""
        return self.inner or self.module()._call_impl  # type: ignore[union-attr]

    def __deepcopy__(self, memo: object) -> None:
        return None


def call_wrapper_of(module: nn.Module) -> object:
    """Return what a call of the module goes to first, or ``None`` if that is its hooks."""
    return vars(module).get(_CALL)


def remove_call_wrappers(module: nn.Module, kind: type[CallWrapper] = CallWrapper) -> None:
    attributes = vars(module)
    while isinstance(attributes.get(_CALL), kind):
        inner = attributes.pop(_CALL).inner
        if inner is not None:
            attributes[_CALL] = inner


def child_of(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def precede_call(module: nn.Module, hook: Hook) -> None:
    """Add a hook that runs before the call. Its key is fixed, as in ``surround_call``."""
    module._forward_pre_hooks[-4] = hook


def surround_call(module: nn.Module, before: Hook, after: Hook, with_kwargs: bool) -> None:
    """Hooks that run first and last, ``after`` also on an exception. torch.compile guards on the keys of hooks, so
    with the usual unique ones it would compile every block anew."""
    module._forward_pre_hooks[-1] = before
    if with_kwargs:
        module._forward_pre_hooks_with_kwargs[-1] = True
    module._forward_pre_hooks.move_to_end(-1, last=False)  # type: ignore[attr-defined]
    module._forward_hooks[-2], module._forward_hooks_always_called[-2] = after, True


def prepend_state_dict_hook(module: nn.Module, hook: Hook) -> None:
    module._state_dict_hooks.move_to_end(module.register_state_dict_post_hook(hook).id, last=False)  # type: ignore[attr-defined]


def has_state_dict_hook(module: nn.Module, hook: Hook) -> bool:
    return hook in module._state_dict_hooks.values()


def own_way_of_saving(module: nn.Module) -> Hook | None:
    """The function that puts a module's entries into a state dict, if its class has one of its own."""
    save = type(module)._save_to_state_dict
    return None if save is nn.Module._save_to_state_dict else save


def follow_call(module: nn.Module, hook: Hook) -> None:
    """A hook that runs after the call, also on an exception. Its key is fixed, as in ``surround_call``."""
    module._forward_hooks[-3], module._forward_hooks_always_called[-3] = hook, True


def remove_module_hooks(module: nn.Module, unwanted: Callable[[Hook], bool]) -> None:
    """Handles do not survive ``deepcopy``, so hooks are found by what they are."""
    marks = (module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs)
    for table in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
    ):
        for key in _remove(table, lambda hook: unwanted(getattr(hook, "hook", hook))):
            for marked in (*marks, module._forward_hooks_always_called):
                marked.pop(key, None)


def _remove(table: dict[int, Hook], unwanted: Callable[[Hook], bool]) -> list[int]:
    keys = [key for key, hook in table.items() if unwanted(hook)]
    for key in keys:
        del table[key]
    return keys


def is_in_place(op: Operator) -> bool:
    """Whether an ATen operator changes its first argument. Its name does not tell: ``__rshift__`` changes nothing."""
    alias = op._schema.arguments[0].alias_info if op._schema.arguments else None
    return alias is not None and alias.is_write


def written_arguments(op: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments that an ATen operator changes in place."""
    found = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            found += tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return found


def group_timeout(group: dist.ProcessGroup) -> float:
    """The seconds that the group's own collectives wait."""
    for device in ("cuda", "cpu"):
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(torch.device(device)).options._timeout.total_seconds()
    return 600.0


def set_group_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    """A backend that cannot change its timeout keeps it."""
    with contextlib.suppress(AttributeError, RuntimeError):
        group.set_timeout(timedelta(seconds=seconds))


def new_group(ranks: list[int], backend: str, store: dist.Store, name: str, seconds: float) -> dist.ProcessGroup:
    """A process group that only ``ranks`` make, numbered in their order. ``destroy_process_group()`` ends it too.

    ``dist.new_group`` sorts the ranks, and names a group by how many the calling rank has made so far.
    """
    timeout, options, world = timedelta(seconds=seconds), None, dist.distributed_c10d._get_default_group()
    if backend == "nccl":
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timeout
    # With a bound device, torch would split the world's NCCL communicator, which takes every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        place = (len(ranks), ranks.index(world.rank()), ranks)
        group, _ = _new_group(
            *place, dist.Backend(backend), store, name, options, timeout=timeout, group_desc="ignite_zero"
        )
    finally:
        world.bound_device_id = bound
    _world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


_counting: weakref.WeakKeyDictionary[dist.ProcessGroup, list[torch.device]] = weakref.WeakKeyDictionary()


def count_user_collectives() -> int:
    """Rises with each collective on a process group that is not the library's. Some backends keep no count."""
    count = 0
    for group in list(_world.pg_map):
        if group not in _counting:
            devices = group._device_types if group.group_desc != "ignite_zero" else []
            _counting[group] = [device for device in devices if _sequence_number(group, device) is not None]
        count += sum(_sequence_number(group, device) or 0 for device in _counting[group])
    return count


def _sequence_number(group: dist.ProcessGroup, device: torch.device) -> int | None:
    try:
        return group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def backend_of(group: dist.ProcessGroup, device: torch.device) -> torch._C._distributed_c10d.Backend:
    return group._get_backend(device)


def finished(outputs: Any) -> Any:
    """Wait for the work that a ``c10d`` operator returns last, and put a finished one in its place.

    The caller will wait again, and on gloo a second wait for a receive never ends.
    """
    boxed = outputs[-1] if isinstance(outputs, tuple) else outputs
    work = dist.Work.unbox(boxed)
    if work is None:  # NCCL has none for a collective on the current stream
        return outputs
    work.wait()
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    done = _work_from_future(future).boxed()
    return (*outputs[:-1], done) if isinstance(outputs, tuple) else done


def completion(work: dist.Work) -> Callable[[], bool]:
    """Tells whether ``work`` has ended on the device, and raises if it has failed. Only NCCL offers this.

    The work itself holds its output, counts as completed after an error, and must not be asked once its group has been
    destroyed. This future has none of those faults, and asking it makes no call to CUDA.
    """
    result = work.get_future_result()  # type: ignore[attr-defined]

    def ended() -> bool:
        done = result.done()
        if done and (code := int(result.value())):
            raise RuntimeError(f"the backend reported {'a timeout' if code == 1 else 'an error'}")
        return done

    return ended


def bare_step(optimizer: torch.optim.Optimizer) -> Hook:
    """The class's ``step`` without the wrapper that runs step hooks."""
    step: Hook = type(optimizer).step
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def hide_from_schedulers(step: Hook) -> None:
    """Keep a learning-rate scheduler from wrapping this replacement of ``step``, and from warning about it."""
    vars(step)["_wrapped_by_lr_sched"] = True


def note_step_for_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Set what a scheduler looks at to see whether its optimizer has stepped."""
    vars(optimizer)["_opt_called"] = True


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> dict[int, Hook]:
    return getattr(optimizer, optimizer_hook_table(kind), {})


def optimizer_hook_table(kind: str) -> str:
    """``kind`` is ``step``, ``state_dict`` or ``load_state_dict``, followed by ``_pre`` or ``_post``."""
    return f"_optimizer_{kind}_hooks"


def offset_in_file(tensor: Tensor) -> int | None:
    """Where the storage lies in its file, for a tensor that ``torch.load`` has put on the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def storage_info(file: str, offset: int, length: int) -> object:
    """How ``torch.distributed.checkpoint`` records an item's place. That package is too slow to import up front."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that ``torch.compile`` returns."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def share_optimizer_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer, kind: str) -> None:
    setattr(target, optimizer_hook_table(kind), optimizer_hooks(source, kind))


class internal_ops:
    """Hide the library's own tensor work from autograd, autocast, inference mode and the user's tensor modes.

    It is entered for every weight in a step, where a generator would cost twice as much.
    """

    __slots__ = ("_grad", "_guards")

    def __enter__(self) -> None:
        self._guards: list[contextlib.AbstractContextManager[object]] = []
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if count_dispatch_modes():
            self._enter(_without_modes())
        no_function_modes = _NoFunctionModes()
        no_function_modes.__enter__()
        self._guards.append(no_function_modes)
        if _any_autocast():
            self._enter(_NoAutocast())
        self._grad = torch.is_grad_enabled()
        set_grad_enabled(False)

    def _enter(self, guard: contextlib.AbstractContextManager[object]) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *_: object) -> None:
        set_grad_enabled(self._grad)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def profiled(name: str, subject: str | None = None) -> contextlib.AbstractContextManager[object]:
    """Return a range for ``torch.profiler`` traces, around a second one that also names its ``subject``.

    Ranges are not free, so there are none while nothing records.
    """
    if not is_profiling():
        return memoryview(b"")  # the cheapest context that does nothing
    return _ranges([name, f"{name} {subject}"] if subject else [name])


@contextlib.contextmanager
def _ranges(names: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(torch.profiler.record_function(name))
        yield


def version_watch(tensor: Tensor) -> Tensor:
    """An empty tensor whose ``version`` follows that of ``tensor``, without keeping its memory."""
    watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch


def has_ended_its_dataset(batches: object) -> bool:
    """Whether a plain loader without workers has taken its iterable dataset to the end, for the last batch."""
    return type(batches) is _PlainLoaderIterator and getattr(vars(batches)["_dataset_fetcher"], "ended", False)


def kept_iterator(loader: object) -> object:
    """Return the iterator that a loader with persistent workers, or torchdata's, keeps. Otherwise ``None``."""
    return loader._iterator if isinstance(loader, torch.utils.data.DataLoader) else None


def reuses_workers(loader: object) -> bool:
    """Return whether ``iter(loader)`` would begin another pass in workers that are running already."""
    # Asked for its state, torchdata's loader begins a pass, which the next iter() returns.
    has_begun = getattr(loader, "_initial_iter_for_state_dict", False)
    return getattr(loader, "persistent_workers", False) and kept_iterator(loader) is not None and not has_begun


def around_worker_passes(
    around_start: Callable[[object, object], contextlib.AbstractContextManager[None]], after_fetch: Callable[[], None]
) -> None:
    """In a loader's worker, enter ``around_start(dataset, collate_fn)`` as a pass begins, and report each fetch."""
    own_dataset = torch.utils.data.get_worker_info().dataset  # type: ignore[union-attr]

    def create_fetcher(kind: int, dataset: object, batches: bool, collate: Hook, drop_last: bool) -> object:
        if dataset is not own_dataset:  # The dataset has a loader inside it.
            return _create_fetcher(kind, dataset, batches, collate, drop_last)
        with around_start(dataset, collate):
            fetcher = _create_fetcher(kind, dataset, batches, collate, drop_last)
        fetch = weakref.WeakMethod(fetcher.fetch)  # A cycle would keep the last pass's files open.

        def fetch_and_report(indices: object) -> object:
            try:
                return fetch()(indices)  # type: ignore[misc]
            finally:
                after_fetch()

        fetcher.fetch = fetch_and_report
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]


def forget_workers(loader: object) -> None:
    """Have a loader with persistent workers start new ones."""
    if isinstance(loader, torch.utils.data.DataLoader):
        loader._iterator = None
