"""A program's model and optimizer twice, sharded and in plain PyTorch, and the comparisons between them."""

import contextlib
import copy

import torch
from torch import nn

import ignite_zero as zero
from tests.differential.model import WIDTH, Model, pick
from tests.differential.optimizers import OPTIMIZERS
from tests.support.ranks import rank, world
from tests.support.transports import using
from tests.support.truth import batch, seeded


def assert_close(ours, theirs, atol, rtol):
    """Compare as ``torch.testing.assert_close`` does. That is slow, so tensors that plainly agree go around it."""
    if not _plainly_agree(ours, theirs, atol, rtol):
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=rtol)


def _plainly_agree(ours, theirs, atol, rtol):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_plainly_agree(ours[key], theirs[key], atol, rtol) for key in ours)
    if type(ours) is torch.Tensor and type(theirs) is torch.Tensor:
        return (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and torch.allclose(ours, theirs, rtol, atol)
    return ours is None and theirs is None


class Twins:
    """The base of ``Run``. Other ranks start from other weights, which rank 0's must replace."""

    def __init__(self, program, folder):
        self.folder = folder
        self.precision = program["precision"]
        self.dtype = torch.bfloat16 if self.precision else torch.float32
        self.make_optimizer, self.optimizer_sharding = OPTIMIZERS[program["model"]["optimizer"]]
        self.plain = seeded(lambda: Model(program["model"]))
        self.model = seeded(lambda: Model(program["model"]), rank())
        self.plain_optimizer = self.make_optimizer(self.plain.parameters())
        self.batches = 0
        self._wrap(program["settings"])

    def _wrap(self, settings):
        settings = dict(settings, precision=self.precision, optimizer_sharding=self.optimizer_sharding)
        with using(settings.pop("transport")) as choice:
            config = zero.ZeroConfig(**settings, **choice, offload_dir=self.folder, timeout=30)
            self.optimizer = zero.ZeroOptimizer(self.model, self.make_optimizer(self.model.parameters()), config)

    # Comparing

    def _both(self):
        return (self.plain, self.plain_optimizer), (self.model, self.optimizer)

    def _both_parameters(self, index):
        return pick(self.plain.parameters(), index), pick(self.model.parameters(), index)

    def _same(self, ours, theirs):
        tolerance = 0.03 if self.precision else 2e-5
        assert_close(ours, theirs, tolerance, tolerance)

    def _check_states(self):
        self._same(self.model.state_dict(), self.plain.state_dict())
        self._same(self.optimizer.state_dict()["state"], self.plain_optimizer.state_dict()["state"])

    def _same_but_for_fp32(self, ours, theirs):
        """Compare lists of tensors that were made inside ``_exactly``, and so are equal up to rounding in fp32."""
        atol, rtol = (1e-7, 1e-6) if self.precision else (2e-5, 2e-5)
        assert_close(dict(enumerate(ours)), dict(enumerate(theirs)), atol, rtol)

    @contextlib.contextmanager
    def _exactly(self):
        """Training under ``precision`` rounds. What is done to the weights between steps must not."""
        if not self.precision:
            yield
            return
        for parameter, master in zip(self.plain.parameters(), self._masters()):
            self._same(master, parameter.data)
            parameter.data.copy_(master)
        yield
        self._same_but_for_fp32(self._masters(), [parameter.data for parameter in self.plain.parameters()])

    def _masters(self):
        state = self.model.state_dict()
        return [state[name] for name, _ in self.model.named_parameters()]

    # Computing

    def _rounded(self):
        """Return the plain model that computes. Under ``precision`` that is a copy, and ``plain`` holds the masters."""
        if not self.precision:
            return self.plain
        copies = {
            id(master): nn.Parameter(master.detach().to(self.dtype), master.requires_grad)
            for master in self.plain.parameters()
        }
        return copy.deepcopy(self.plain, copies)

    def _output(self, model, paths, of_rank, offset=0):
        x = batch(self.batches + offset, of_rank, 3, WIDTH).to(self.dtype).requires_grad_()
        return model(x, pick(paths, of_rank)).float()

    def _loss(self, model, forwards, of_rank):
        outputs = [self._output(model, paths, of_rank, offset) for offset, paths in enumerate(forwards)]
        return 4 * sum(output.sin().mean() for output in outputs)

    def _plain_backward(self, rounded, forwards, of_rank):
        """Add one rank's share to the plain gradients. Return whether its loss has reached any parameter."""
        masters = list(self.plain.parameters())
        sums = [master.grad for master in masters]
        rounded.zero_grad()
        self._loss(rounded, forwards, of_rank).backward()
        gradients = [weight.grad for weight in rounded.parameters()]
        for master, total, gradient in zip(masters, sums, gradients):
            if gradient is not None:
                total = gradient.float() / world() + (0 if total is None else total)
            master.grad = total
        return any(gradient is not None for gradient in gradients)
