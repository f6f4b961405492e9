"""Runs a program on every rank, twice: sharded, and in plain PyTorch on the mean of the ranks' losses."""

import contextlib
import copy
import gc
import re
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from tests.support.ranks import rank, world
from tests.support.transports import using
from tests.support.truth import batch, seeded

WIDTH = 6
# The errors that a valid program may end in. Each names its cure.
NAMED = re.compile("max_live_parameters=[0-9,]+ is too small|was cleared or edited on some ranks only")
COLLECTIVES = {
    "barrier": dist.barrier,
    "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
    "asynchronous": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "objects": lambda: dist.broadcast_object_list([rank()]),
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.03, eps=0.03, weight_decay=0.3),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.03, eps=(0.03, 0.03), weight_decay=0.1),
}


class Product(torch.autograd.Function):
    """It keeps its weight on ``ctx``."""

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
        self.kind, self.recompute, self.linear = kind, recompute, nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH)) if kind == "gated" else None
        self.norm = nn.LayerNorm(WIDTH, eps=0.1) if kind == "norm" else nn.Identity()

    def forward(self, x):
        y = Product.apply(x, self.linear.weight) if self.kind == "custom" else self.linear(self.norm(x))
        return y if self.gain is None else y * self.gain


class Model(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = nn.ModuleList(Layer(**each) for each in spec["layers"])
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
        for layer in (pick(self.layers, index) for index in path):
            if layer.kind == "outside":  # its weight is used outside its call
                y = F.linear(x, layer.linear.weight.t())
            elif layer.recompute is None or not torch.is_grad_enabled():
                y = layer(x)
            else:
                y = checkpoint(layer, x, use_reentrant=layer.recompute)
            x = (x + y.tanh()) / 1.5
        return x


class Own(nn.Module):
    """State that is never sharded, and that each rank may change in its own way. Its buffer may change in size."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.register_buffer("queue", torch.zeros(3))

    def load_state_dict(self, state):
        self.queue = torch.empty(state["queue"].shape)
        return super().load_state_dict(state)


def centred(x):
    return x - all_reduce(x.float().mean(0)).to(x.dtype) / world() / 2


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


@torch.no_grad()
def change(model, index, how):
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


class Run:
    """Each public method is an operation."""

    def __init__(self, program, folder):
        self.program, self.folder, self.precision = program, folder, program["precision"]
        self.dtype = torch.bfloat16 if self.precision else torch.float32
        self.plain, self.model = (seeded(lambda: Model(program["model"]), seed) for seed in (0, rank()))
        self.plain_optimizer = self._make(self.plain)
        self.batches = self.saves = 0
        self.saved, self.views = None, []
        self.own = Own()
        self.expected_own = self.saved_own = copy.deepcopy(self.own.state_dict())
        self._wrap(program["settings"])

    def _make(self, model):
        return OPTIMIZERS[self.program["model"]["optimizer"]](model.parameters())

    def _wrap(self, settings):
        settings = dict(settings, precision=self.precision, offload_dir=self.folder, timeout=30)
        with using(settings.pop("transport")) as choice:
            config = zero.ZeroConfig(**settings, **choice)
            self.optimizer = zero.ZeroOptimizer(self.model, self._make(self.model), config)

    def _both(self):
        return (self.plain, self.plain_optimizer), (self.model, self.optimizer)

    def _same(self, ours, theirs):
        tolerance = 0.03 if self.precision else 2e-5
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)

    @contextlib.contextmanager
    def _exactly(self):
        """Training under ``precision`` rounds. What is done to the weights between steps must not."""
        if not self.precision:
            yield
            return
        self._same(self.model.state_dict(), self.plain.state_dict())
        for parameter, master in zip(self.plain.parameters(), self._masters()):
            parameter.data.copy_(master)
        yield
        torch.testing.assert_close(
            self._masters(), [weight.data for weight in self.plain.parameters()], atol=1e-7, rtol=1e-6
        )

    def _masters(self):
        state = self.model.state_dict()
        return [state[name] for name, _ in self.model.named_parameters()]

    def _rounded(self):
        """Under ``precision`` the plain model holds the masters, and a copy computes."""
        return copy.deepcopy(self.plain).to(self.dtype) if self.precision else self.plain

    def _output(self, model, paths, of_rank, offset=0):
        x = batch(self.batches + offset, of_rank, 3, WIDTH).to(self.dtype).requires_grad_()
        return model(x, pick(paths, of_rank)).float()

    def _loss(self, model, forwards, of_rank):
        return sum(self._output(model, paths, of_rank, each).sin().mean() for each, paths in enumerate(forwards)) * 4

    def perform(self, operations):
        for name, *arguments in operations:
            getattr(self, name)(*arguments)

    def check(self):
        torch.testing.assert_close(self.own.state_dict(), self.expected_own, atol=0, rtol=0)
        self._same(self.model.state_dict(), self.plain.state_dict())
        self._same(self.optimizer.state_dict()["state"], self.plain_optimizer.state_dict()["state"])
        for index in range(len(list(self.plain.parameters()))):
            self.read(index)
        for theirs, ours in self.views:
            self._same(ours.clone(), theirs)

    def backward(self, forwards, no_sync, idle_rank=None):
        self.batches += 2
        for each in set(range(world())) - {idle_rank}:
            rounded = self._rounded()
            (self._loss(rounded, forwards, each) / (1 if self.precision else world())).backward()
            for master, weight in zip(self.plain.parameters(), rounded.parameters()) if self.precision else ():
                if weight.grad is not None:
                    master.grad = weight.grad.float() / world() + (0 if master.grad is None else master.grad)
        with self.optimizer.no_sync() if no_sync else contextlib.nullcontext():
            constant = torch.zeros((), requires_grad=True)
            (constant if rank() == idle_rank else self._loss(self.model, forwards, rank())).backward()

    def constant_loss(self, paths, who):
        self.zero_grad("optimizer")
        self.backward([paths], False, idle_rank=who % world())

    def train_with_synchronised_layers(self, steps):
        """Each step has its own paths, and may be repeated. The gradients are those that DDP gives."""
        if not any(parameter.requires_grad for parameter in self.plain.parameters()):
            return
        for paths, repeats in steps:
            for _ in range(repeats):
                self.zero_grad("optimizer")
                self.batches += 1
                replica = copy.deepcopy(self.plain).to(self.dtype)
                for layer in replica.layers:
                    layer.recompute = None  # DDP cannot find unused parameters under a reentrant checkpoint
                for model in (DistributedDataParallel(replica, find_unused_parameters=True), self.model):
                    x = batch(self.batches, rank(), 3, WIDTH).to(self.dtype).requires_grad_()
                    (4 * model(x, pick(paths, rank()), synchronised=True).float().sin().mean()).backward()
                for master, weight in zip(self.plain.parameters(), replica.parameters()):
                    master.grad = None if weight.grad is None else weight.grad.float()
                self.step()

    def alone(self, who, what, paths, collective):
        """One rank works while the others wait in a collective. Under DDP it would find the plain model."""
        if rank() == who % world() and what == "evaluate":
            self.evaluate(paths)
        elif rank() == who % world() and what == "save":
            self._same(self.model.state_dict(), self.plain.state_dict())
            self._same(self.optimizer.state_dict()["state"], self.plain_optimizer.state_dict()["state"])
        elif rank() == who % world():
            for ours, theirs in zip(self.model.parameters(), self.plain.parameters()):
                self._same(ours.norm(), theirs.norm())
        COLLECTIVES[collective]()

    def validate(self, paths, collective):
        """Each rank has another number of batches."""
        for _ in range(rank()):
            self.evaluate(paths)
        COLLECTIVES[collective]()

    def step(self):
        if self.optimizer.config.max_grad_norm:
            nn.utils.clip_grad_norm_(self.plain.parameters(), self.optimizer.config.max_grad_norm)
        for _, optimizer in self._both():
            optimizer.step()

    def train(self, paths, steps):
        for _ in range(steps):
            self.zero_grad("optimizer")
            self.backward([paths], False)
            self.step()

    def zero_grad(self, how):
        for model, optimizer in self._both():
            model.zero_grad() if how == "model" else optimizer.zero_grad(set_to_none=how != "zeros")

    def clip(self, how):
        if how == "value":
            for model, _ in self._both():
                if any(each.grad is not None for each in model.parameters()):  # torch fails without any
                    nn.utils.clip_grad_value_(model.parameters(), 0.1)
            return
        theirs = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.3)
        clip = self.optimizer.clip_grad_norm_ if how == "ours" else None
        self._same(clip(0.3) if clip else nn.utils.clip_grad_norm_(self.model.parameters(), 0.3), theirs)

    @torch.no_grad()
    def evaluate(self, paths):
        self._same(self._output(self.model, paths, rank()), self._output(self._rounded(), paths, rank()))

    def uneven(self, paths):
        with zero.join(self.model):
            for _ in range(rank()):
                self.evaluate(paths)

    def copy(self, paths):
        twin = copy.deepcopy(self.model)
        with torch.no_grad():
            self._same(self._output(twin, paths, rank()), self._output(self._rounded(), paths, rank()))
        self._same(twin.state_dict(), self.plain.state_dict())
        zero.unshard(twin, keep_weights=False)

    def read(self, index):
        theirs, ours = (pick(model.parameters(), index) for model, _ in self._both())
        self._same(ours.detach().clone(), theirs.detach())
        self._same(None if ours.grad is None else ours.grad.clone(), theirs.grad)

    def edit(self, index, how):
        with self._exactly():
            for model, _ in self._both():
                change(model, index, how)

    def average(self):
        """A moving average in clones of the weights."""
        with self._exactly():
            averages = []
            for model, _ in self._both():
                clones = [parameter.detach().clone() for parameter in model.parameters()]
                averages.append(
                    [clone.lerp_(2 * weight.detach(), 1e-3) for clone, weight in zip(clones, model.parameters())]
                )
            torch.testing.assert_close(*averages, atol=1e-7 if self.precision else 2e-5, rtol=2e-5)

    def edit_gradient(self, index, how):
        for parameter in (pick(model.parameters(), index) for model, _ in self._both()):
            if how == "assign":
                parameter.grad = batch(98, 0, *parameter.shape) / 4
            elif how == "drop":
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.mul_(0.5)

    def freeze(self, index):
        for parameter in (pick(model.parameters(), index) for model, _ in self._both()):
            parameter.requires_grad_(not parameter.requires_grad)

    def keep_view(self, index):
        self.views.append([pick(model.parameters(), index).data for model, _ in self._both()])

    def gathered(self, layer, operations):
        with zero.gathered(self.model if layer is None else pick(self.model.layers, layer), write=True):
            self.perform(operations)

    def edit_on_rank_0(self, index, how):
        if how == "assign":  # which parts the views of rank 0 alone from the weight
            self.views.clear()
        with self._exactly():
            change(self.plain, index, how)
            with zero.gathered(self.model, write=True):
                if rank() == 0:
                    change(self.model, index, how)

    def differ(self, what, size):
        if what == "buffer":
            self.own.queue = batch(self.batches, rank(), size + rank())
        else:
            self.own.weight.data = batch(self.batches, rank(), 3)
        self.expected_own = copy.deepcopy(self.own.state_dict())

    def _checkpoint(self, saver):
        return zero.Checkpoint({"model": self.model, "optimizer": self.optimizer, "own": self.own}, saver)

    def save(self, how):
        self.saves += 1
        theirs = copy.deepcopy([each.state_dict() for each in self._both()[0]])
        if how == "state_dict":
            self.saved = theirs, copy.deepcopy([each.state_dict() for each in self._both()[1]])
            return
        folder = self.folder / str(self.saves)
        saver = zero.ShardedSaver(folder) if how == "sharded" else DiskSaver(folder, require_empty=False)
        handler = self._checkpoint(saver)
        self.saved_own = self.expected_own
        handler(Engine(lambda *_: None))
        self.saved = theirs, handler.last_checkpoint

    def load(self):
        for objects, states in zip(self._both(), self.saved or ()):
            if isinstance(states, list):
                for each, state in zip(objects, copy.deepcopy(states)):
                    each.load_state_dict(state)
            else:
                self._load_checkpoint(states)

    def _load_checkpoint(self, path):
        handler = self._checkpoint(path.parent)
        if self.saves % 2:
            assert handler.resume() == path
        else:
            handler.load_objects(handler.to_save, path)
        self.expected_own = self.saved_own

    def reshard(self, settings, destroy=False):
        state = self.optimizer.state_dict()
        if destroy:
            self.optimizer.destroy()
            self._same(self.model.state_dict(), self.plain.state_dict())
        del self.optimizer
        self.plain.zero_grad()  # the gradients go with the optimizer
        self._wrap(settings)
        self.optimizer.load_state_dict(state)

    def destroy(self, settings):
        self.reshard(settings, destroy=True)


def run(program, folder, fault=contextlib.nullcontext):
    """Returns the message of the named error that the program has ended in, or ``None``."""
    gc.freeze()  # so that a collection looks at this program's objects only
    try:
        with warnings.catch_warnings(), fault():
            warnings.simplefilter("ignore")
            both = Run(program, folder)
            both.perform(program["operations"])
            both.check()
            both.optimizer.destroy(keep_weights=False)
    except (ValueError, RuntimeError) as error:
        if not NAMED.search(str(error)):
            raise
        return NAMED.search(str(error)).group()
    finally:
        gc.unfreeze()
    return None
