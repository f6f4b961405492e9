"""Which of a model's modules get which hooks."""

import functools

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._config import PRECISIONS, ZeroConfig
from ignite_zero._libraries import bitsandbytes
from ignite_zero._model import calls, casting, lowering, pickling, state
from ignite_zero._model.ddp import RefuseDDP, left_alone_by_ddp, own_weights
from ignite_zero._sharding.fp32 import fp32_modules_in, is_torch_layer, keeps_fp32
from ignite_zero._sharding.layout import is_callable
from ignite_zero._sharding.stored import stored
from ignite_zero._tensors.handles import ParamHandle, handle_of
from ignite_zero._tensors.parameters import pickles_on_cpu
from ignite_zero._torch import Args, Kwargs

_BEFORE_SCRIPTING = "__prepare_scriptable__"  # torch.jit.script calls this first
_ATTRIBUTES = (
    calls.OPEN_CALLS,
    calls.COVERED,
    casting.CASTS,
    *lowering.ATTRIBUTES,
    pickling.ATTRIBUTE,
    _BEFORE_SCRIPTING,
)


# Stored pickles name the next two hooks, so they must keep their names. Their first test is a fast path for the usual
# call, with one input that has the right dtype already.


def cast_to_bf16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor) and args[0].dtype == torch.bfloat16:
        return None
    return casting.cast_inputs(torch.bfloat16, args, kwargs)


def cast_to_fp16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor) and args[0].dtype == torch.float16:
        return None
    return casting.cast_inputs(torch.float16, args, kwargs)


def _enter_bf16(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
    casting.enter(module, torch.bfloat16, args, kwargs)


def _enter_fp16(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
    casting.enter(module, torch.float16, args, kwargs)


def _cast_to_fp32(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return casting.widened(tuple(args)), {name: casting.widened(value) for name, value in kwargs.items()}


def _install_casts(model: nn.Module, config: ZeroConfig) -> None:
    """Cast at each layer, not only at the model's input: fp32 buffers, such as rotary tables, widen activations."""
    wide = fp32_modules_in(model, config.fp32_modules)
    for module in model.modules():
        handles = _handles_of(module, recurse=False)
        in_fp32 = bool(handles) and all(handle.chunk.dtype == torch.float32 for handle in handles)
        if in_fp32 and is_torch_layer(module) and not keeps_fp32(module):
            wide.add(module)
    casts = casting.Casts(mixed=bool(wide))
    own = {id(weight) for weight in own_weights(model).values() if weight.is_floating_point()}
    for module in filter(is_callable, model.modules()):
        lowered = any(handle.chunk.lowered for handle in _handles_of(module, recurse=False))
        if keeps_fp32(module):
            continue
        names = [name for name, weight in _torch.own_parameters(module).items() if id(weight) in own]
        if names and module not in wide:  # a rank's own weights are cast for each call
            lowered = True
            dtypes = vars(module).setdefault(lowering.COMPUTE_DTYPES, {})
            dtypes.update(dict.fromkeys(names, PRECISIONS[str(config.precision)]))
        if lowered and is_torch_layer(module):  # torch's layers check the dtype of their input themselves
            cast = cast_to_bf16 if config.precision == "bf16" else cast_to_fp16
            module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
        elif module in wide and not lowered:
            module.register_forward_pre_hook(_cast_to_fp32, prepend=True, with_kwargs=True)
        elif lowered or module is model or (wide and not wide.isdisjoint(module.modules())):
            vars(module)[casting.CASTS] = casts
            enter = _enter_bf16 if config.precision == "bf16" else _enter_fp16
            module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            _torch.follow_call(module, casting.leave)


def _refuse_scripting() -> None:
    raise RuntimeError(calls.NO_EXPORT)


def _leave_weights_in_place() -> None:
    """Do nothing. This replaces ``flatten_parameters``, with which cuDNN would move weights out of their chunk."""


def _copy_first_weight(module: nn.RNNBase, args: Args) -> None:
    """Give a recurrent layer without biases a copy of its first weight for the call.

    cuDNN mistakes a chunk that starts with the layer's matrices for its own buffer, and what follows for the biases.
    """
    if not next(module.parameters()).is_cpu:
        _torch.copy_first_recurrent_weight(module)


def _handles_of(module: nn.Module, recurse: bool = True) -> list[ParamHandle]:
    return list(filter(None, map(handle_of, stored(module, recurse))))


def install(model: nn.Module, blocks: list[nn.Module], config: ZeroConfig, every_call: bool) -> None:
    """Give each module its hooks. With ``every_call``, ``model`` gets call hooks even if all weights are resident."""
    remove(model)
    for module in model.modules():
        _install_for_state(module)
        _install_for_layer(module)
        vars(module)[pickling.ATTRIBUTE] = pickling.StateGetter(module, _strip, pickles_on_cpu(config))
    if config.precision:
        _install_casts(model, config)
    block_set = set(blocks)
    for module in filter(is_callable, model.modules()):
        handles = _handles_of(module)
        recast = config.precision and any(lowering.COMPUTE_DTYPES in vars(inner) for inner in module.modules())
        if module in block_set:
            enter = calls.enter_block
        elif (module is model and every_call) or not all(handle.chunk.resident for handle in handles):
            enter = calls.enter_parent
        elif recast:
            enter = calls.enter_resident
        else:
            continue
        vars(module).update({calls.OPEN_CALLS: 0, calls.COVERED: False})
        if recast:
            vars(module)[lowering.LOWERED] = False
        vars(module)[_BEFORE_SCRIPTING] = _refuse_scripting
        _torch.surround_call(module, enter, calls.leave, with_kwargs=module is model)
    vars(model)[_torch.DDP_IGNORES] = RefuseDDP(left_alone_by_ddp(model))


def _install_for_state(module: nn.Module) -> None:
    own = _handles_of(module, recurse=False)
    if _handles_of(module):
        module.register_state_dict_pre_hook(state.before_state_dict)
        _torch.prepend_state_dict_hook(module, state.after_state_dict)
    if own:
        module.register_load_state_dict_pre_hook(state.before_load)
    if any(handle.chunk.lowered for handle in own):
        save = _torch.own_way_of_saving(module)
        if save:
            vars(module)[_torch.SAVE_METHOD] = functools.partial(state.save_from_masters, save, module)


def _install_for_layer(module: nn.Module) -> None:
    handles = {name: handle_of(entry) for name, entry in _torch.own_parameters(module).items() if entry is not None}
    if not any(handles.values()):
        return
    dtypes = {name: handle.chunk.dtype for name, handle in handles.items() if handle and handle.member.recast}
    if dtypes:
        vars(module)[lowering.COMPUTE_DTYPES] = dtypes
    bitsandbytes.install_bias_cast(module)
    if isinstance(module, nn.RNNBase):
        vars(module)["flatten_parameters"] = _leave_weights_in_place
        if not module.bias:
            module.register_forward_pre_hook(_copy_first_weight)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        casting.unwind(module)
        _strip(module)


def _strip(module: nn.Module) -> None:
    """Take the library's hooks and attributes off one module."""
    attributes = vars(module)
    _torch.remove_module_hooks(module, lambda hook: getattr(hook, "__module__", "").startswith("ignite_zero._model"))
    _torch.remove_call_wrappers(module)
    for name in _ATTRIBUTES:
        attributes.pop(name, None)
    if isinstance(attributes.get(_torch.SAVE_METHOD), functools.partial):
        del attributes[_torch.SAVE_METHOD]
    if attributes.get("flatten_parameters") is _leave_weights_in_place:
        del attributes["flatten_parameters"]
    if isinstance(attributes.get(_torch.DDP_IGNORES), RefuseDDP) or attributes.get(_torch.DDP_IGNORES) == ():
        names = left_alone_by_ddp(module)
        del attributes[_torch.DDP_IGNORES]
        if names:
            attributes[_torch.DDP_IGNORES] = names
