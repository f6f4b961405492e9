"""What a checkpoint records of a peft model, so that ``export`` can write its adapter."""

import json

from torch import nn

from ignite_zero._checkpoint.formats.common import Adapters
from ignite_zero._tree import StateDict, find


def adapters_in(objects: StateDict) -> dict[str, Adapters]:
    return {name: found for name, module in find(objects, nn.Module).items() if (found := _adapters_of(module))}


def _adapters_of(module: nn.Module) -> Adapters | None:
    try:
        fields = {name: config.to_dict() for name, config in module.peft_config.items()}  # type: ignore[union-attr, operator]
        configs = {name: json.dumps(config, default=sorted) for name, config in fields.items()}  # for peft's sets
    except Exception:  # It is no peft model, and a checkpoint must not fail for the sake of a convenience.
        return None
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    return Adapters(configs=configs, trained=trained)
