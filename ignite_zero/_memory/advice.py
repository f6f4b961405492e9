"""Adding the next setting to try to an out-of-memory error."""

import logging

import torch

from ignite_zero._config import ZeroConfig

_PREFIX = "ignite_zero: "


def next_setting(config: ZeroConfig, is_automatic: bool) -> str:
    """Return the cheapest change that frees more of the device than ``config`` does."""
    offloads = config.offload_optimizer and config.offload_params
    if not (is_automatic or offloads):
        wanted = "stage='auto'" if config.recompute else "stage='auto', recompute='auto'"
        return f"Try {wanted}, which shards, offloads and recomputes as far as the device needs."
    if not config.recompute:
        return "Try recompute='auto', which drops activations as far as the device needs."
    if not config.precision:
        return "Try precision='bf16' if the model computes in fp32, and otherwise offload_activations=True."
    if not config.offload_activations:
        return "Try offload_activations=True, which moves the inputs of the recomputed blocks to the host."
    return "Try a smaller batch, with ZeroUpdate's accumulation_steps to keep the step's size."


class Advice:
    """A context that appends the next setting to try to the message of an out-of-memory error."""

    def __init__(self, config: ZeroConfig, is_automatic: bool, device: torch.device) -> None:
        self._text = next_setting(config, is_automatic)
        self._device = device
        self._failed_allocations = self._count_failed_allocations()

    def log_if_out_of_memory(self) -> None:
        """Log the advice if an allocation has failed since the last time. This serves errors that we cannot catch."""
        failed = self._count_failed_allocations()
        if failed > self._failed_allocations:
            self._failed_allocations = failed
            logging.getLogger("ignite_zero").error(
                "A backward has failed after the device ran out of memory. %s", self._text
            )

    def _count_failed_allocations(self) -> int:
        return torch.cuda.memory_stats(self._device).get("num_ooms", 0) if self._device.type == "cuda" else 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, torch.OutOfMemoryError) and _PREFIX not in str(error):
            error.args = (f"{error}\n{_PREFIX}{self._text}",)
