"""What a checkpoint records of a peft model, so that ``export`` can write its adapter."""

import json

from torch import nn

from ignite_zero._checkpoint.formats.common import Adapters
from ignite_zero._tree import StateDict, find


def adapters_in(objects: StateDict) -> dict[str, Adapters]:
    """Return the record of each peft model among ``objects``, by the model's name."""
    records = {name: _adapters_of(module) for name, module in find(objects, nn.Module).items()}
    return {name: record for name, record in records.items() if record is not None}


def _adapters_of(module: nn.Module) -> Adapters | None:
    configs = {}
    try:
        for name, config in module.peft_config.items():  # type: ignore[union-attr, operator]
            configs[name] = json.dumps(config.to_dict(), default=sorted)  # peft keeps target_modules in a set.
    except Exception:  # It is no peft model, and a checkpoint must not fail for the sake of a convenience.
        return None
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    return Adapters(configs=configs, trained=trained)
