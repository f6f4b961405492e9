"""Runs a program on every rank, twice: sharded, and in plain PyTorch on the mean of the ranks' losses."""

import contextlib
import copy
import gc
import logging
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ignite_zero as zero
from tests.differential.model import WIDTH, ReducedLast, edit_weight, pick
from tests.differential.optimizers import Elementwise
from tests.differential.own_state import OwnState
from tests.differential.twins import Twins
from tests.support.ranks import rank, world
from tests.support.truth import batch

# The errors that a valid program may end in. Each names its cure.
NAMED = re.compile("max_live_parameters=[0-9,]+ is too small|was cleared or edited on some ranks only")
# A rank whose loss reaches no parameter leaves its backward at once, and is ahead of the others until the next step.
# DDP would hang or raise there. An edit of a weight in that time may raise too, and so may a call of a copy that the
# others have yet to make. Neither may give a wrong result.
NAMED_WHILE_A_RANK_IS_AHEAD = re.compile(f"{NAMED.pattern}|was edited on some ranks only|another rank does not have")
COLLECTIVES = {
    "barrier": dist.barrier,
    "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
    "asynchronous": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "objects": lambda: dist.broadcast_object_list([rank()]),
}


def call_in_thread(function, *args):
    """Return what ``function`` returns on a new thread, or raise its error."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()


class Run(Twins):
    """One program on one rank. Each public method but ``perform`` and ``check`` is an operation."""

    def __init__(self, program, folder):
        super().__init__(program, folder)
        self.own = OwnState()
        self.saves = 0
        self.saved = None  # the plain states, and the sharded ones or a checkpoint's path
        self.saved_own = None
        self.views = []  # pairs, plain and sharded, that must follow a weight
        self.clones = None  # of all weights, plain and sharded. They must follow nothing.
        self.a_rank_may_be_ahead = False

    def perform(self, operations):
        for name, *arguments in operations:
            getattr(self, name)(*arguments)

    def check(self):
        self.own.check()
        self._check_states()
        for index in range(len(list(self.plain.parameters()))):
            self.read(index)
        for theirs, ours in self.views:
            self._same(ours.clone(), theirs)
        if self.clones:
            self._same_but_for_fp32(*self.clones)

    # Forward and backward

    def backward(self, forwards, no_sync, idle_rank=None):
        self.batches += 2
        rounded = self._rounded()
        for of_rank in range(world()):
            has_gradients = of_rank != idle_rank and self._plain_backward(rounded, forwards, of_rank)
            self.a_rank_may_be_ahead |= not has_gradients
        with self.optimizer.no_sync() if no_sync else contextlib.nullcontext():
            if rank() == idle_rank:
                torch.zeros((), requires_grad=True).backward()
            else:
                self._loss(self.model, forwards, rank()).backward()

    def constant_loss(self, paths, who, then):
        """One rank's loss is a constant. It catches up when it clips or steps."""
        self.zero_grad("optimizer")
        self.backward([paths], False, idle_rank=who % world())
        self.perform(then)

    @torch.no_grad()
    def evaluate(self, paths):
        self._same(self._output(self.model, paths, rank()), self._output(self._rounded(), paths, rank()))

    # Gradients and steps

    def step(self):
        if self.optimizer.config.max_grad_norm:
            nn.utils.clip_grad_norm_(self.plain.parameters(), self.optimizer.config.max_grad_norm)
        self.plain_optimizer.step()
        self.optimizer.step()
        self.a_rank_may_be_ahead = False
        if isinstance(self.plain_optimizer, Elementwise):
            assert len(self.optimizer.calls) == 1, "the optimizer's step was not called exactly once"
            self.optimizer.calls.clear()

    def train(self, paths, steps):
        for _ in range(steps):
            self.zero_grad("optimizer")
            self.backward([paths], False)
            self.step()

    def zero_grad(self, how):
        for model, optimizer in self._both():
            if how == "model":
                model.zero_grad()
            else:
                optimizer.zero_grad(set_to_none=how != "zeros")

    def clip(self, how):
        if how == "value":
            for model in (self.plain, self.model):
                if any(parameter.grad is not None for parameter in model.parameters()):  # torch fails without any
                    nn.utils.clip_grad_value_(model.parameters(), 0.1)
            return
        theirs = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.3)
        if how == "ours":
            self._same(self.optimizer.clip_grad_norm_(0.3), theirs)
        else:
            self._same(nn.utils.clip_grad_norm_(self.model.parameters(), 0.3), theirs)

    def edit_gradient(self, index, how):
        for parameter in self._both_parameters(index):
            if how == "assign":
                parameter.grad = batch(98, 0, *parameter.shape) / 4
            elif how == "drop":
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.mul_(0.5)

    # Threads

    def in_thread(self, operations):
        """The last rank works on another thread than the one that has built the model."""
        if rank() == world() - 1:
            call_in_thread(self.perform, operations)
        else:
            self.perform(operations)

    def train_beside_thread(self, paths, steps):
        """On the last rank a thread draws from the global generators inside each step, as a threaded loader may."""
        drawn = []

        def draw():
            drawn.append((random.random(), torch.rand(()).item()))

        def start_over():
            random.seed(self.batches)
            torch.default_generator.manual_seed(self.batches)

        if not (isinstance(self.plain_optimizer, Elementwise) and rank() == world() - 1):
            self.train(paths, steps)
            return
        self.optimizer.during_step = lambda: call_in_thread(draw)
        for _ in range(steps):
            self.zero_grad("optimizer")
            self.backward([paths], False)
            start_over()
            self.step()
            draw()
            start_over()
            draw()
            draw()
            assert drawn[:2] == drawn[2:], "a generator was wound back under the thread"
            drawn.clear()
        self.optimizer.during_step = None

    # Ranks that differ

    def train_with_synchronised_layers(self, steps):
        """Each step has its own paths, and may be repeated. The gradients are those that DDP gives."""
        for paths, repeats in steps:
            for _ in range(repeats):
                self.zero_grad("optimizer")
                self.batches += 1
                replica = copy.deepcopy(self.plain).to(self.dtype)
                for layer in replica.layers:
                    layer.recompute = None  # DDP cannot find unused parameters under a reentrant checkpoint
                under_ddp = DistributedDataParallel(ReducedLast(replica, self.dtype), find_unused_parameters=True)
                for model in (under_ddp, self.model):
                    x = batch(self.batches, rank(), 3, WIDTH).to(self.dtype).requires_grad_()
                    output = model(x, pick(paths, rank()), synchronised=True)
                    (4 * output.float().sin().mean()).backward()
                for master, weight in zip(self.plain.parameters(), replica.parameters()):
                    master.grad = None if weight.grad is None else weight.grad.float()
                self.step()

    def alone(self, who, what, paths, collective):
        """One rank works while the others wait in a collective. Under DDP it would find the plain model."""
        if rank() == who % world():
            if what == "evaluate":
                self.evaluate(paths)
            elif what == "save":
                self._check_states()
            else:
                for ours, theirs in zip(self.model.parameters(), self.plain.parameters()):
                    self._same(ours.norm(), theirs.norm())
        COLLECTIVES[collective]()

    def validate(self, paths, collective):
        """Each rank has another number of batches."""
        for _ in range(rank()):
            self.evaluate(paths)
        COLLECTIVES[collective]()

    def uneven(self, paths):
        with zero.join(self.model):
            for _ in range(rank()):
                self.evaluate(paths)

    def differ(self, what, size):
        self.own.differ(what, size, seed=self.batches)

    # Weights

    def read(self, index):
        theirs, ours = self._both_parameters(index)
        self._same(ours.detach().clone(), theirs.detach())
        self._same(None if ours.grad is None else ours.grad.clone(), theirs.grad)

    def edit(self, index, how):
        with self._exactly():
            edit_weight(self.plain, index, how)
            edit_weight(self.model, index, how)

    def edit_on_rank_0(self, index, how):
        if how == "assign":  # which parts the views of rank 0 alone from the weight
            self.views.clear()
        with self._exactly():
            edit_weight(self.plain, index, how)
            with zero.gathered(self.model, write=True):
                if rank() == 0:
                    edit_weight(self.model, index, how)

    def gathered(self, layer, operations):
        with zero.gathered(self.model if layer is None else pick(self.model.layers, layer), write=True):
            self.perform(operations)

    def freeze(self, index):
        for parameter in self._both_parameters(index):
            parameter.requires_grad_(not parameter.requires_grad)

    def keep_view(self, index):
        self.views.append([parameter.data for parameter in self._both_parameters(index)])

    def average(self):
        """Update a moving average in clones of the weights, by less than 16 bits can hold. The first call starts it."""
        models = (self.model, self.plain)
        with self._exactly():
            if self.clones is None:
                self.clones = [[weight.detach().clone() for weight in model.parameters()] for model in models]
            for clones, model in zip(self.clones, models):
                for clone, weight in zip(clones, model.parameters()):
                    clone.lerp_(2 * weight.detach(), 1e-3)
            self._same_but_for_fp32(*self.clones)

    @torch.no_grad()
    def evaluate_average(self, paths):
        """Evaluate with the moving average in the weights' place, and then put the weights back."""
        self.average()
        weights = [*self.model.parameters(), *self.plain.parameters()]
        with self._exactly():
            backups = [weight.clone() for weight in weights]
            for weight, clone in zip(weights, self.clones[0] + self.clones[1]):
                weight.data.copy_(clone)
            self.evaluate(paths)
            for weight, backup in zip(weights, backups):
                weight.copy_(backup)

    def copy(self, paths):
        twin = copy.deepcopy(self.model)
        with torch.no_grad():
            self._same(self._output(twin, paths, rank()), self._output(self._rounded(), paths, rank()))
        self._same(twin.state_dict(), self.plain.state_dict())
        zero.unshard(twin, keep_weights=False)

    # Saving and loading

    def _checkpoint(self, saver):
        return zero.Checkpoint({"model": self.model, "optimizer": self.optimizer, **self.own.objects}, saver)

    def save(self, how):
        self.saves += 1
        theirs = copy.deepcopy([self.plain.state_dict(), self.plain_optimizer.state_dict()])
        if how == "state_dict":
            self.saved = theirs, copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])
            return
        folder = self.folder / str(self.saves)
        saver = zero.ShardedSaver(folder) if how == "sharded" else DiskSaver(folder, require_empty=False)
        handler = self._checkpoint(saver)
        handler(Engine(lambda *_: None))
        self.saved = theirs, handler.last_checkpoint
        self.saved_own = self.own.expected

    def load(self):
        for objects, states in zip(self._both(), self.saved or ()):
            if isinstance(states, list):
                for target, state in zip(objects, copy.deepcopy(states)):
                    target.load_state_dict(state)
            else:
                self._load_checkpoint(states)

    def _load_checkpoint(self, path):
        handler = self._checkpoint(path.parent)
        if self.saves % 2:
            assert handler.resume() == path
        else:
            handler.load_objects(handler.to_save, path)
        self.own.expected = self.saved_own
        self.own.check()

    def come_back(self, what, size, how):
        """Save state that differs by rank, change it, and load it."""
        self.differ(what, size)
        self.save(how)
        self.batches += 1
        self.differ(what, 3)
        self.load()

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
    """Return the message of the named error that the program has ended in, or ``None``."""
    both = None
    gc.freeze()  # so that a collection looks at this program's objects only
    logging.disable(logging.WARNING)  # each resume logs a line
    try:
        with warnings.catch_warnings(), fault():
            warnings.simplefilter("ignore")
            both = Run(program, folder)
            both.perform(program["operations"])
            both.check()
            both.optimizer.destroy(keep_weights=False)
    except (ValueError, RuntimeError) as error:
        allowed = NAMED_WHILE_A_RANK_IS_AHEAD if both and both.a_rank_may_be_ahead else NAMED
        found = allowed.search(str(error))
        if not found:
            raise
        return found.group()
    finally:
        logging.disable(logging.NOTSET)
        gc.unfreeze()
    return None
