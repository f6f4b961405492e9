"""Small optimizers with the habits of published ones."""

import torch
from ignite.engine import Engine
from ignite.handlers import DiskSaver

import ignite_zero as zero


class Momentum(torch.optim.Optimizer):
    """Elementwise, with a count in each group. A subclass changes the direction or the length of a step."""

    dtype = None

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    def direction(self, velocity, parameter, group):
        return velocity

    def factor(self, group):
        return group["step"] ** -0.5

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            factor = self.factor(group)
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                if "velocity" not in state:
                    state["velocity"] = torch.zeros_like(parameter, dtype=self.dtype)
                velocity = state["velocity"].mul_(0.9).add_(parameter.grad.to(state["velocity"].dtype))
                parameter.sub_(self.direction(velocity, parameter, group) * (group["lr"] * factor))


class Normalised(Momentum):
    """Needs whole tensors, and branches on their values."""

    def direction(self, velocity, parameter, group):
        norm = velocity.float().norm().item()
        return velocity / norm if norm > 0 else velocity


def joint_norm(group):
    return torch.stack([each.grad.norm() for each in group["params"] if each.grad is not None]).norm()


class Joint(Momentum):
    def factor(self, group):
        return 1 / joint_norm(group)


def kind_for(make):
    """The setting that puts ``Normalised`` and its subclasses on whole tensors, each on one rank."""
    is_normalised = isinstance(make, type) and issubclass(make, Normalised)
    return {"optimizer_sharding": "per_tensor" if is_normalised else "auto"}


def kind_of(pair):
    return pair.optimizer._core.state.kind.name.lower()


def state_bytes(model):
    stats = zero.memory_stats(model)
    return sum(stats[tier]["optimizer"]["current"] for tier in ("device", "host", "disk"))


def saved(pair, folder, sharded):
    """The path of a checkpoint of the sharded side."""
    saver = zero.ShardedSaver(folder) if sharded else DiskSaver(folder, require_empty=False)
    checkpoint = zero.Checkpoint({"model": pair.model, "optimizer": pair.optimizer}, saver)
    checkpoint(Engine(lambda *_: None))
    return checkpoint.last_checkpoint


def resumed(first, second, folder, sharded):
    """``second``, with its sharded side from a checkpoint of ``first``, and its plain side that of ``first`` itself."""
    path = saved(first, folder, sharded)
    zero.Checkpoint.load_objects({"model": second.model, "optimizer": second.optimizer}, path)
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    return second
