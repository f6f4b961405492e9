"""Small optimizers with the habits of published ones, and what the library has made of an optimizer."""

import torch

import ignite_zero as zero


def with_gradients(group):
    """Return the parameters of a group that have a gradient."""
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def joint_norm(group):
    """Return the norm of all gradients of a group together."""
    return torch.stack([parameter.grad.norm() for parameter in with_gradients(group)]).norm()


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
            for parameter in with_gradients(group):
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


class Joint(Momentum):
    """Couples the parameters: each step depends on all gradients."""

    def factor(self, group):
        return 1 / joint_norm(group)


def kind_for(make):
    """Return the setting that puts ``Normalised`` and its subclasses on whole tensors, each on one rank."""
    is_normalised = isinstance(make, type) and issubclass(make, Normalised)
    return {"optimizer_sharding": "per_tensor" if is_normalised else "auto"}


def kind_of(pair):
    """Return how the optimizer of a ``Pair`` is run, such as ``"recorded"`` or ``"per_tensor"``."""
    return pair.optimizer._core.state.kind.name.lower()


def state_bytes(model):
    """Return the bytes of optimizer state that this rank holds, in all tiers."""
    stats = zero.memory_stats(model)
    return sum(stats[tier]["optimizer"]["current"] for tier in ("device", "host", "disk"))
