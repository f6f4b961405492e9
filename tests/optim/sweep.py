"""Every optimizer of torch, pytorch-optimizer, schedulefree and madgrad, against plain PyTorch on two ranks.

    python -m tests.optim.sweep [--stage N] [--options] [NAME ...]

Each runs at stages 1 to 3, with warm-ups and periods made short, and is saved and resumed on the way. It must give
plain PyTorch's weights or be refused by name. A name selects those that contain it. With --options, each class that
ignite_zero knows from its table runs once for each switch that it has, at one stage.
"""

import argparse
import collections
import copy
import functools
import inspect
import random
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy
import torch
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch import nn
from torch.utils._pytree import tree_map_only

import ignite_zero as zero
from ignite_zero._optim import published
from tests.support.ranks import Ranks, rank, world
from tests.support.truth import batch

STEPS, SAVED_AT = 10, 4
STAGES = {
    1: {"stage": 1, "chunk_size": 200},
    2: {"stage": 2, "chunk_size": 200},
    3: {"stage": 3, "chunk_size": 200, "param_persistence_threshold": 0, "max_live_parameters": 600},
}
# Given to each constructor that has them, so that every phase of an optimizer begins within the run.
SHORT = (
    {"density": 0.5}
    | dict.fromkeys(
        """warmup_steps warmup_epoch num_warm_up_iterations num_warm_down_iterations update_proj_gap update_period
    precondition_frequency preconditioning_compute_steps start_preconditioning_step inverse_steps lookahead_merge_time
    grad_accu_steps t_alpha_beta3 update_interval keep_num""".split(),  # noqa: SIM905
        3,
    )
    | {"num_iterations": STEPS + 2, "num_data": 100, "rank": 4, "leading_basis": 2}
)
MATRICES_ONLY = ("SpectralSphere", "Alice", "RACS", "LoRARite")
LOW_RANK = {"rank": 4, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
OTHER_OPTIONS = {
    "AdamWSN": [{"group": {"sn": True}}],
    "Conda": [{"projection_type": "random"}],
    "Fira": [{"group": LOW_RANK}],
    "GaLore": [{"group": LOW_RANK}, {"group": LOW_RANK | {"projection_type": "random"}}],
    "StableSPAM": [{"t_max": 20}],
}


@functools.cache
def classes():
    import madgrad
    import pytorch_optimizer
    import schedulefree

    found = {}
    for package in (torch.optim, pytorch_optimizer, schedulefree, madgrad):
        for name, cls in sorted(vars(package).items()):
            own = inspect.isclass(cls) and cls.__module__.startswith(package.__name__)
            if own and issubclass(cls, torch.optim.Optimizer) and name not in ("Optimizer", "BaseOptimizer"):
                found[f"{package.__name__}.{name}"] = cls
    return found


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 12), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 8)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def switches(cls):
    """Settings that each turn one option of a class in the table on, or off if it is on by default."""
    entry = published.requirements_of(cls)
    if entry is None:
        return []
    found = {}
    for name, argument in inspect.signature(cls.__init__).parameters.items():
        if isinstance(argument.default, bool) and not name.startswith(("compile", "fused")):
            found[name] = not argument.default
        elif isinstance(argument.default, float) and not argument.default:
            found[name] = 0.1
    source = inspect.getsource(inspect.getmodule(cls))
    found |= {name: True for name in published._TENSOR_OPTIONS if name not in found and f"get('{name}'" in source}
    return [{name: value} for name, value in found.items()] + OTHER_OPTIONS.get(cls.__name__, [])


def build(cls, model, switch):
    accepted = inspect.signature(cls.__init__).parameters
    options = {name: value for name, value in SHORT.items() if name in accepted} | switch
    first = list(accepted)[1]
    matrices, vectors = ([each for each in model.parameters() if (each.dim() == 2) == it] for it in (True, False))
    groups = [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
    groups[0] |= options.pop("group", {})
    if cls is torch.optim.Muon or cls.__name__ in MATRICES_ONLY:
        groups = groups[:1]
    if cls.__name__ == "DistributedMuon":  # it gathers tensors of one shape
        groups[0]["params"] = matrices[1:3]
    if cls.__name__ == "LBFGS":
        groups = model.parameters()
    if cls.__name__ == "WSAM":
        return cls(model, groups, torch.optim.SGD, lr=0.01)
    if first == "model":
        return cls(model, **options)
    if "optimizer" in first or first == "base":
        return cls(torch.optim.SGD(model.parameters(), 0.01), **options)
    if cls.__name__ == "GSAM":
        options["base_optimizer"] = torch.optim.SGD(model.parameters(), 0.01)
    elif "base_optimizer" in accepted:
        options |= {"base_optimizer": torch.optim.SGD, "lr": 0.01}
    if "model" in accepted:
        options["model"] = model
    if "rho_scheduler" in accepted:
        options["rho_scheduler"] = mock.Mock(step=lambda: 0.05)
    return cls(groups, **options)


def seed(step):
    """Alike on all ranks, for the optimizers that draw random numbers."""
    for source in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        source(step)


class Run:
    """A model and its optimizer: sharded under ``settings``, or else in plain PyTorch."""

    def __init__(self, cls, settings=None, noise=0.0, contiguous=False, switch=None):
        self.model, self.noise, self.contiguous = seed(0) or Small(), noise, contiguous
        seed(0)
        self.inner = self.optimizer = build(cls, self.model, switch or {})
        self.ranks = range(world()) if settings is None else [rank()]
        if settings is not None:
            self.optimizer = zero.ZeroOptimizer(self.model, self.inner, timeout=20, **settings)

    @torch.enable_grad()
    def backward(self, step):
        self.optimizer.zero_grad()
        losses = [(self.model(batch(step, each)) - 0.3).square().mean() for each in self.ranks]
        for loss in losses:
            (loss * (1 + self.noise) / len(losses)).backward()
        return torch.stack(losses).mean().detach()

    def train(self, steps):
        getattr(self.optimizer, "train", bool)()
        for step in steps:
            seed(step)
            if (
                "Closure" in type(self.inner).__name__
                or type(self.inner).__name__ in ("LBFGS", "AliG", "BSAM")
                or step % 2
            ):
                self.optimizer.step(functools.partial(self.backward, step))
            else:
                self.backward(step)
                self.optimizer.step()
            for state in self.optimizer.state.values() if self.contiguous else ():
                state.update(tree_map_only(torch.Tensor, torch.Tensor.contiguous, dict(state)))
        getattr(self.optimizer, "eval", bool)()
        return self

    def weights(self):
        return torch.cat([each.flatten() for each in self.model.state_dict().values()])


def plain(cls, **options):
    """The weights after an unbroken run, and after one that was resumed. Some optimizers save too little."""
    first, second = Run(cls, **options).train(range(SAVED_AT)), Run(cls, **options)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    return [run.train(range(SAVED_AT, STEPS)).weights() for run in (first, second)]


def sharded(cls, stage, folder, switch):
    """The weights after a run that is resumed at the next stage, and how the optimizer was run at its end."""
    first = Run(cls, STAGES[stage], switch=switch).train(range(SAVED_AT))
    second = Run(cls, STAGES[stage % 3 + 1], switch=switch)
    to_save, to_load = ({"model": run.model, "optimizer": run.optimizer} for run in (first, second))
    saver = zero.ShardedSaver(folder) if stage != 2 else DiskSaver(folder, require_empty=False)
    checkpoint = zero.Checkpoint(to_save, saver)
    try:
        checkpoint(Engine(lambda *_: None))
        zero.Checkpoint.load_objects(to_load, checkpoint.last_checkpoint)
    except ValueError as error:  # its state holds objects, which no file may be trusted with
        if "add_safe_globals" not in str(error):
            raise
        for name, each in to_load.items():
            each.load_state_dict(to_save[name].state_dict())
    return second.train(range(SAVED_AT, STEPS)).weights(), second.optimizer._core.state.kind.name.lower()


def distance(first, second):
    return (first - second).abs().max().item()


def try_one(name, folder, stages=(1, 2, 3), switch=None):
    """Called on every rank. It returns the outcome and a remark, or raises if the result is wrong."""
    cls, start = classes()[name], Run(torch.optim.SGD).weights()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        truths, problem = None, None
        try:
            truths = plain(cls, switch=switch)
        except Exception as raised:
            problem = raised
        for stage in stages:
            try:
                found, kind = sharded(cls, stage, Path(folder, name, str(stage)), switch)
            except Exception as raised:
                if isinstance(raised, ValueError) and str(raised).startswith(cls.__name__):
                    return "refused", str(raised)
                if type(raised) is type(problem):
                    return "fails in plain PyTorch too", repr(problem)
                raise
            assert truths, f"plain PyTorch raised {problem!r}"
            error, moved = min(distance(found, truth) for truth in truths), distance(truths[0], start)
            allowed = 1e-4 * moved + 2e-7
            if error > allowed:  # sharded state is contiguous, and a transposed matrix may be rounded otherwise
                error = min(error, *(distance(found, truth) for truth in plain(cls, contiguous=True, switch=switch)))
            if error > allowed:  # it may be so sensitive that rounding shows, as a loss with another last bit tells
                allowed += min(4 * max(map(distance, truths, plain(cls, noise=2e-7, switch=switch))), 0.05 * moved)
            assert moved > 0 and error <= allowed, f"at stage {stage} it is {error:.1e} off, not {allowed:.1e}"
    reasons = [f"; {text.split('. So every')[0]}" for each in caught if "So every" in (text := str(each.message))]
    return {"recorded": "elementwise"}.get(kind, kind), f"{error:.0e} off" + "".join(reasons[:1])


def main(selection, stages, with_options):
    names = [name for name in classes() if not selection or any(each in name for each in selection)]
    outcomes = collections.defaultdict(list)
    runs = [(name, switch) for name in names for switch in (switches(classes()[name]) if with_options else [None])]
    with Ranks(2) as ranks:
        for name, switch in runs:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    outcome, remark = ranks.run(_try_one, name, folder, stages, switch)[0]
            except AssertionError as error:
                outcome, remark = "WRONG", f"\n{error}"
            label = f"{name} {switch}" if switch else name
            outcomes[outcome].append(label)
            print(f"{label}: {outcome}; {remark}", flush=True)
    for outcome, found in sorted(outcomes.items()):
        print(f"\n{len(found)} {outcome}: {', '.join(found)}")
    return bool(outcomes["WRONG"] or not names)


if __name__ == "__main__":
    from tests.optim.sweep import try_one as _try_one  # under a name that the ranks can import

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--stage", type=int, choices=list(STAGES), action="append", help="by default all")
    parser.add_argument("--options", action="store_true", help="try each switch of the classes in the table")
    arguments = parser.parse_args()
    default_stages = [2] if arguments.options else list(STAGES)
    sys.exit(main(arguments.names, arguments.stage or default_stages, arguments.options))
