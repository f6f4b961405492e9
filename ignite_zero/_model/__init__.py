"""The sharded model: its chunks, and the parameters and hooks through which a module uses them."""
