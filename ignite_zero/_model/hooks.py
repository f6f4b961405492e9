"""Which of a model's modules get which hooks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model import calls, state
from ignite_zero._model.handles import handle_of
from ignite_zero._model.proxy import Args, Kwargs
from ignite_zero._sharding.layout import is_callable, keeps_fp32

_NO_DDP = "_ddp_params_and_buffers_to_ignore"
DDP_ERROR = (
    "A model cannot be in DistributedDataParallel or DataParallel and be sharded as well. ZeroOptimizer takes the "
    "place of idist.auto_model and idist.auto_optim: pass it the plain model, and leave those out."
)


class _RefuseDDP:
    """DistributedDataParallel reads this attribute before it does anything else to a model."""

    def __iter__(self) -> Iterator[str]:
        raise RuntimeError(DDP_ERROR)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def _cast(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor) and args[0].dtype == dtype:  # nearly every call
        return None

    def cast(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(dtype) if value.is_floating_point() else value
        # Only plain containers are rebuilt, and only if need be: a module may fill one that it was handed.
        if type(value) is dict or isinstance(value, list | tuple):
            old = list(value.values() if type(value) is dict else value)
            new = [cast(each) for each in old]
            if any(first is not second for first, second in zip(old, new)):
                if type(value) is dict:
                    return dict(zip(value, new))
                return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
        return value

    return cast(args), cast(kwargs)


def cast_to_bf16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    return _cast(torch.bfloat16, args, kwargs)


def cast_to_fp16(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    return _cast(torch.float16, args, kwargs)


def _leave_weights_in_place() -> None:
    """In place of ``flatten_parameters``, with which cuDNN would move a layer's weights out of their chunk."""


def _copy_first_weight(module: nn.RNNBase, args: Args) -> None:
    """cuDNN takes a chunk that starts with a layer's matrices for its own buffer, and what follows for the biases."""
    if next(module.parameters()).is_cuda:
        _torch.copy_first_recurrent_weight(module)


def install(model: nn.Module, blocks: list[nn.Module], precision: str | None, every_call: bool) -> None:
    """With ``every_call``, modules that hold no sharded weights are followed too."""
    remove(model)
    block_set = set(blocks)
    for module in model.modules():
        own = [handle for each in module.parameters(recurse=False) if (handle := handle_of(each))]
        handles = [handle for each in module.parameters() if (handle := handle_of(each))]
        if handles:
            module.register_state_dict_pre_hook(state.before_state_dict)
        if own:
            module.register_state_dict_post_hook(state.after_state_dict)
            module.register_load_state_dict_pre_hook(state.before_load)
        if own and isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_weights_in_place
            if not module.bias:
                module.register_forward_pre_hook(_copy_first_weight)
        if not is_callable(module):
            continue
        # Cast at each layer, not only at the model's input: fp32 buffers, such as rotary tables, widen activations.
        if precision and (module is model or any(handle.chunk.lowered for handle in own)):
            cast = cast_to_bf16 if precision == "bf16" else cast_to_fp16
            if not keeps_fp32(module):
                module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
        if (module is model and every_call) or any(not handle.chunk.resident for handle in handles):
            vars(module).update({calls.OPEN_CALLS: 0, calls.COVERED: False})
            enter = calls.enter_block if module in block_set else calls.enter_parent
            _torch.surround_call(module, enter, calls.leave, with_kwargs=module is model)
    vars(model)[_NO_DDP] = _RefuseDDP()


def remove(model: nn.Module) -> None:
    for module in model.modules():
        _torch.remove_module_hooks(
            module, lambda hook: getattr(hook, "__module__", "").startswith("ignite_zero._model")
        )
        vars(module).pop(calls.OPEN_CALLS, None)
        vars(module).pop(calls.COVERED, None)
        if vars(module).get("flatten_parameters") is _leave_weights_in_place:
            del vars(module)["flatten_parameters"]
        if isinstance(vars(module).get(_NO_DDP), _RefuseDDP) or vars(module).get(_NO_DDP) == ():
            del vars(module)[_NO_DDP]
