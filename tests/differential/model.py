"""The model of a program, and the edits of its weights."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

from tests.support.ranks import world
from tests.support.truth import batch

WIDTH = 6


def pick(items, index):
    """Return the item at ``index``, counted round and round."""
    items = list(items)
    return items[index % len(items)]


def centred(x):
    """Return ``x`` less half of its mean over all ranks. Like SyncBatchNorm, it has a collective in both passes."""
    return x - all_reduce(x.float().mean(0)).to(x.dtype) / world() / 2


class Product(torch.autograd.Function):
    """A matrix product that keeps its weight on ``ctx``."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient @ ctx.weight.t(), x.t() @ gradient


class Layer(nn.Module):
    def __init__(self, kind, recompute):
        super().__init__()
        self.kind = kind
        self.recompute = recompute
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH)) if kind == "gated" else None
        self.norm = nn.LayerNorm(WIDTH, eps=0.1) if kind == "norm" else nn.Identity()

    def forward(self, x):
        y = Product.apply(x, self.linear.weight) if self.kind == "custom" else self.linear(self.norm(x))
        return y if self.gain is None else y * self.gain


class Model(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = nn.ModuleList(Layer(**layer) for layer in spec["layers"])
        for first, second in spec["ties"]:
            pick(self.layers, first).linear.weight = pick(self.layers, second).linear.weight
        for index in spec["frozen"]:
            pick(self.parameters(), index).requires_grad_(False)

    def forward(self, x, path, synchronised=False):
        """If ``synchronised``, all ranks have a collective before and after their first layer, and after their last."""
        if synchronised:
            for part in (path[:1], path[1:]):
                x = self.forward(centred(x), part)
            return centred(x)
        for index in path:
            layer = pick(self.layers, index)
            if layer.kind == "outside":  # its weight is used outside its call
                y = F.linear(x, layer.linear.weight.t())
            elif layer.recompute is None or not torch.is_grad_enabled():
                y = layer(x)
            else:
                y = checkpoint(layer, x, use_reentrant=layer.recompute)
            x = (x + y.tanh()) / 1.5
        return x


class ReducedLast(nn.Module):
    """A model whose gradients DDP reduces after the model's own collectives, whichever layers a rank has run.

    DDP starts once its bucket is full. The gradient of ``anchor`` is the last to arrive there, on every rank.
    """

    def __init__(self, model, dtype):
        super().__init__()
        self.model = model
        self.anchor = nn.Parameter(torch.zeros((), dtype=dtype))

    def forward(self, x, *args, **kwargs):
        return self.model(x + self.anchor, *args, **kwargs)


@torch.no_grad()
def edit_weight(model, index, how):
    name, parameter = pick(model.named_parameters(), index)
    values = batch(99, 0, *parameter.shape) / 4
    match how:
        case "scale":
            parameter.mul_(0.5)
        case "data":
            parameter.data.add_(values)
        case "row":
            parameter[1].zero_()
        case "assign":
            parameter.data = values.to(parameter.dtype)
        case "copy":
            parameter.copy_(values)
        case "clamp":
            parameter.clamp_(-0.125, 0.125)
        case "nudge":  # too little for 16 bits
            parameter.add_(values, alpha=1e-3)
        case "copy_data":
            parameter.data.copy_(values)
        case "rewrite":
            parameter.copy_(parameter.clamp(-5, 5))
        case "restore":
            backup = parameter.detach().clone()
            parameter.add_(values)
            parameter.copy_(backup)
        case "state_dict":
            model.state_dict()[name].mul_(1.001)
