"""ZeRO for PyTorch-Ignite: sharded optimizer state, gradients and weights."""

from ignite_zero._config import ZeroConfig

__all__ = ["ZeroConfig"]
