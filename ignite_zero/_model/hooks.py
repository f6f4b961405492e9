"""Which of a model's modules get which hooks."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ignite_zero import _torch
from ignite_zero._model import bitsandbytes, calls, casting, state
from ignite_zero._model.handles import handle_of
from ignite_zero._sharding.layout import is_callable, keeps_fp32
from ignite_zero._sharding.stored import stored
from ignite_zero._torch import Args, Kwargs

DDP_ERROR = (
    "A model cannot be in DistributedDataParallel or DataParallel and be sharded as well. ZeroOptimizer takes the "
    "place of idist.auto_model and idist.auto_optim: pass it the plain model, and leave those out."
)


class _RefuseDDP:
    """DistributedDataParallel reads this attribute before it does anything else to a model."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)  # the user's own

    def __iter__(self) -> Iterator[str]:
        raise RuntimeError(DDP_ERROR)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return tuple, (self.names,)


def left_alone_by_ddp(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that the user has marked as each rank's own."""
    names = getattr(model, _torch.DDP_IGNORES, ())
    return names.names if isinstance(names, _RefuseDDP) else list(names)


def cast_to_bf16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    return casting.cast_inputs(torch.bfloat16, args, kwargs)


def cast_to_fp16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    return casting.cast_inputs(torch.float16, args, kwargs)


def _enter_bf16(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
    casting.enter(module, torch.bfloat16, args, kwargs)


def _enter_fp16(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
    casting.enter(module, torch.float16, args, kwargs)


def _install_casts(module: nn.Module, precision: str, has_weights: bool, casts: casting.Casts) -> None:
    is_torchs = getattr(module.forward, "__module__", "").startswith("torch.nn.modules.")
    if has_weights and (is_torchs or isinstance(module, nn.RNNBase)):  # those check the dtype themselves
        cast = cast_to_bf16 if precision == "bf16" else cast_to_fp16
        module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
    else:
        vars(module)[casting.CASTS] = casts
        enter = _enter_bf16 if precision == "bf16" else _enter_fp16
        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        _torch.follow_call(module, casting.leave)


def _leave_weights_in_place() -> None:
    """In place of ``flatten_parameters``, with which cuDNN would move a layer's weights out of their chunk."""


def _copy_first_weight(module: nn.RNNBase, args: Args) -> None:
    """cuDNN takes a chunk that starts with a layer's matrices for its own buffer, and what follows for the biases."""
    if next(module.parameters()).is_cuda:
        _torch.copy_first_recurrent_weight(module)


def install(model: nn.Module, blocks: list[nn.Module], precision: str | None, every_call: bool) -> None:
    """With ``every_call``, modules that hold no sharded weights are followed too."""
    remove(model)
    block_set, casts = set(blocks), casting.Casts()
    for module in model.modules():
        own = [handle for each in stored(module, recurse=False) if (handle := handle_of(each))]
        handles = [handle for each in stored(module) if (handle := handle_of(each))]
        if handles:
            module.register_state_dict_pre_hook(state.before_state_dict)
            _torch.prepend_state_dict_hook(module, state.after_state_dict)
        if own:
            module.register_load_state_dict_pre_hook(state.before_load)
            bitsandbytes.install_bias_cast(module)
        lowered = any(handle.chunk.lowered for handle in own)
        if lowered and (save := _torch.own_way_of_saving(module)):
            vars(module)[_torch.SAVE_METHOD] = functools.partial(state.save_from_masters, save, module)
        if own and isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_weights_in_place
            if not module.bias:
                module.register_forward_pre_hook(_copy_first_weight)
        if not is_callable(module):
            continue
        # Cast at each layer, not only at the model's input: fp32 buffers, such as rotary tables, widen activations.
        if precision and (module is model or lowered) and not keeps_fp32(module):
            _install_casts(module, precision, lowered, casts)
        if (module is model and every_call) or any(not handle.chunk.resident for handle in handles):
            vars(module).update({calls.OPEN_CALLS: 0, calls.COVERED: False})
            enter = calls.enter_block if module in block_set else calls.enter_parent
            _torch.surround_call(module, enter, calls.leave, with_kwargs=module is model)
    vars(model)[_torch.DDP_IGNORES] = _RefuseDDP(left_alone_by_ddp(model))


def remove(model: nn.Module) -> None:
    for module in model.modules():
        _torch.remove_module_hooks(
            module, lambda hook: getattr(hook, "__module__", "").startswith("ignite_zero._model")
        )
        vars(module).pop(calls.OPEN_CALLS, None)
        vars(module).pop(calls.COVERED, None)
        casting.unwind(module)
        vars(module).pop(casting.CASTS, None)
        if isinstance(vars(module).get(_torch.SAVE_METHOD), functools.partial):
            del vars(module)[_torch.SAVE_METHOD]
        if vars(module).get("flatten_parameters") is _leave_weights_in_place:
            del vars(module)["flatten_parameters"]
        if isinstance(vars(module).get(_torch.DDP_IGNORES), _RefuseDDP) or vars(module).get(_torch.DDP_IGNORES) == ():
            names = left_alone_by_ddp(module)
            del vars(module)[_torch.DDP_IGNORES]
            vars(module).update({_torch.DDP_IGNORES: names} if names else {})
