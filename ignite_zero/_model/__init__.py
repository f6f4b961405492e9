"""The sharded model: the parameters and hooks through which a module uses its chunks."""
