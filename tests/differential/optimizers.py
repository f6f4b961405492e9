"""The optimizers of the programs. Those written here are smooth, so that they do not amplify rounding."""

import functools

import torch


class Elementwise(torch.optim.Optimizer):
    """An optimizer that the library does not know. It counts steps in its group, and edits its gradients.

    Attributes:
        calls: gains an item in each call of ``step``.
        during_step: called inside ``step``, where a loader's thread might run.
    """

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.calls = []
        self.during_step = None

    def direction(self, velocity, group):
        return velocity.tanh()

    @torch.no_grad()
    def step(self):
        self.calls.append(None)
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            rate = group["lr"] / group["step"] ** 0.5
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    parameter.grad.add_(parameter, alpha=0.1)
                    state["velocity"] = state.get("velocity", 0) * 0.5 + parameter.grad
                    parameter.sub_(self.direction(state["velocity"], group), alpha=rate)
        if self.during_step:
            self.during_step()


class PerTensor(Elementwise):
    """Needs the values of a whole tensor from its first step on."""

    def direction(self, velocity, group):
        return velocity / (1 + velocity.norm().item())


class CouplesLate(Elementwise):
    """From its third step on, a vector's update depends on the first weight, which that step may have changed."""

    def direction(self, velocity, group):
        if group["step"] < 3 or velocity.dim() > 1:
            return velocity.tanh()
        return velocity.tanh() / (1 + group["params"][0].norm())


# Each has what builds it, and its ``optimizer_sharding``.
OPTIMIZERS = {
    "sgd": (functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1), "auto"),
    "adamw": (functools.partial(torch.optim.AdamW, lr=0.03, eps=0.03, weight_decay=0.3), "auto"),
    "adafactor": (functools.partial(torch.optim.Adafactor, lr=0.03, eps=(0.03, 0.03), weight_decay=0.1), "auto"),
    "elementwise": (Elementwise, "auto"),
    "per_tensor": (PerTensor, "auto"),
    "couples_late": (CouplesLate, "auto"),
    "stated_elementwise": (Elementwise, "elementwise"),
    "stated_per_tensor": (PerTensor, "per_tensor"),
    "stated_replicated": (CouplesLate, "replicated"),
}
