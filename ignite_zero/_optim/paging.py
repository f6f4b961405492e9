"""The paged optimizers of bitsandbytes."""

import warnings

from torch import optim

from ignite_zero._config import ZeroConfig


def is_paged(optimizer: optim.Optimizer) -> bool:
    """Return whether the optimizer makes its state in CUDA's managed memory, as ``PagedAdamW8bit`` does."""
    from_bitsandbytes = any(cls.__module__.startswith("bitsandbytes.") for cls in type(optimizer).__mro__)
    return from_bitsandbytes and bool(vars(optimizer).get("is_paged"))


def turn_paging_off(optimizer: optim.Optimizer, config: ZeroConfig) -> None:
    """Have a paged optimizer make its state in ordinary memory.

    The state is copied into this library's buffers, and bitsandbytes never frees a managed buffer. So paging would
    only keep a second copy of the state.
    """
    vars(optimizer)["is_paged"] = False
    if not config.offload_optimizer:
        warnings.warn(
            f"{type(optimizer).__name__} does not page its state inside a ZeroOptimizer, where offload_optimizer takes "
            "the place of paging. Set offload_optimizer='auto' to move the state to the host when the device is full, "
            "or use the optimizer that is not paged.",
            stacklevel=4,
        )
