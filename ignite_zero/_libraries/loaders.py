"""Keeping the ``from_pretrained`` of transformers and diffusers from taking room for a whole model."""

import contextlib
import os
import sys

_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"  # without it, transformers' threads read the whole model ahead
# By module, the function that allocates the whole model's size on each device of a ``device_map``, to load faster.
_WARM_UPS = {
    "transformers.modeling_utils": "caching_allocator_warmup",
    "diffusers.models.modeling_utils": "_caching_allocator_warmup",
    "diffusers.loaders.single_file_model": "_caching_allocator_warmup",
}


def _skip_warm_up(*args: object, **kwargs: object) -> None:
    pass


def load_serially(cleanup: contextlib.ExitStack) -> None:
    """Have transformers load one tensor at a time, until ``cleanup`` is closed."""
    if _SERIAL_LOADING not in os.environ:
        os.environ[_SERIAL_LOADING] = "1"
        cleanup.callback(os.environ.pop, _SERIAL_LOADING, None)


def skip_warm_ups(cleanup: contextlib.ExitStack) -> None:
    """Turn off the warm-up of each loader that has been imported, until ``cleanup`` is closed."""
    for module_name, function_name in _WARM_UPS.items():
        module = sys.modules.get(module_name)
        warm_up = getattr(module, function_name, _skip_warm_up)
        if warm_up is not _skip_warm_up:
            setattr(module, function_name, _skip_warm_up)
            cleanup.callback(setattr, module, function_name, warm_up)
