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

STEPS = 10
SAVED_AT = 4
STAGES = {
    1: {"stage": 1, "chunk_size": 200},
    2: {"stage": 2, "chunk_size": 200},
    3: {"stage": 3, "chunk_size": 200, "param_persistence_threshold": 0, "max_live_parameters": 600},
}
# Given to each constructor that has them, so that every phase of an optimizer begins within the run.
PERIODS = """
    warmup_steps warmup_epoch num_warm_up_iterations num_warm_down_iterations update_proj_gap update_period
    precondition_frequency preconditioning_compute_steps start_preconditioning_step inverse_steps lookahead_merge_time
    grad_accu_steps t_alpha_beta3 update_interval keep_num
"""
SHORT = dict.fromkeys(PERIODS.split(), 3)
SHORT |= {"density": 0.5, "num_iterations": STEPS + 2, "num_data": 100, "rank": 4, "leading_basis": 2}
NEED_A_CLOSURE = ("LBFGS", "AliG", "BSAM")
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
    """Return all optimizer classes, by names such as ``torch.optim.Adam``."""
    import madgrad
    import pytorch_optimizer
    import schedulefree

    found = {}
    for package in (torch.optim, pytorch_optimizer, schedulefree, madgrad):
        for name, cls in sorted(vars(package).items()):
            is_own = inspect.isclass(cls) and cls.__module__.startswith(package.__name__)
            if is_own and issubclass(cls, torch.optim.Optimizer) and name not in ("Optimizer", "BaseOptimizer"):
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
    """Return settings that each turn one option of a class in the table on, or off if it is on by default."""
    if published.requirements_of(cls) is None:
        return []
    found = {}
    for name, argument in inspect.signature(cls.__init__).parameters.items():
        if isinstance(argument.default, bool) and not name.startswith(("compile", "fused")):
            found[name] = not argument.default
        elif isinstance(argument.default, float) and not argument.default:
            found[name] = 0.1
    source = inspect.getsource(inspect.getmodule(cls))  # some options are only read from the groups
    found |= {name: True for name in published._TENSOR_OPTIONS if name not in found and f"get('{name}'" in source}
    return [{name: value} for name, value in found.items()] + OTHER_OPTIONS.get(cls.__name__, [])


def build(cls, model, switch):
    """Return an optimizer of that class, with whatever arguments its constructor needs."""
    accepted = inspect.signature(cls.__init__).parameters
    options = {name: value for name, value in SHORT.items() if name in accepted} | switch
    first_argument = list(accepted)[1]
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() != 2]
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
    if first_argument == "model":
        return cls(model, **options)
    if "optimizer" in first_argument or first_argument == "base":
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
    """Seed the global generators alike on all ranks, for the optimizers that draw random numbers."""
    torch.default_generator.manual_seed(step)
    random.seed(step)
    numpy.random.seed(step)


class Run:
    """A model and its optimizer: sharded under ``settings``, or else in plain PyTorch.

    Args:
        noise: a relative change of the loss, which shows how much the optimizer amplifies rounding.
        contiguous: whether to make the state contiguous after each step, as sharding does.
        switch: further arguments for the optimizer.
    """

    def __init__(self, cls, settings=None, noise=0.0, contiguous=False, switch=None):
        self.noise = noise
        self.contiguous = contiguous
        self.needs_closure = "Closure" in cls.__name__ or cls.__name__ in NEED_A_CLOSURE
        seed(0)
        self.model = Small()
        seed(0)
        self.optimizer = build(cls, self.model, switch or {})
        self.ranks = range(world()) if settings is None else [rank()]  # whose losses it computes
        if settings is not None:
            self.optimizer = zero.ZeroOptimizer(self.model, self.optimizer, timeout=20, **settings)

    @torch.enable_grad()
    def backward(self, step):
        self.optimizer.zero_grad()
        losses = [(self.model(batch(step, of_rank)) - 0.3).square().mean() for of_rank in self.ranks]
        for loss in losses:
            (loss * (1 + self.noise) / len(losses)).backward()
        return torch.stack(losses).mean().detach()

    def train(self, steps):
        """Take the steps, every other one with a closure. A schedule-free optimizer ends with its average."""
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        for step in steps:
            seed(step)
            if self.needs_closure or step % 2:
                self.optimizer.step(functools.partial(self.backward, step))
            else:
                self.backward(step)
                self.optimizer.step()
            if self.contiguous:
                for state in self.optimizer.state.values():
                    state.update(tree_map_only(torch.Tensor, torch.Tensor.contiguous, dict(state)))
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        return self

    def weights(self):
        return torch.cat([weight.flatten() for weight in self.model.state_dict().values()])


def plain(cls, **options):
    """Return the weights after an unbroken run, and after one that was resumed. Some optimizers save too little."""
    unbroken = Run(cls, **options).train(range(SAVED_AT))
    resumed = Run(cls, **options)
    resumed.model.load_state_dict(unbroken.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
    return [run.train(range(SAVED_AT, STEPS)).weights() for run in (unbroken, resumed)]


def sharded(cls, stage, folder, switch):
    """Return the weights after a run that is resumed at the next stage, and how the optimizer was run at its end."""
    first = Run(cls, STAGES[stage], switch=switch).train(range(SAVED_AT))
    resumed = Run(cls, STAGES[stage % 3 + 1], switch=switch)
    to_save = {"model": first.model, "optimizer": first.optimizer}
    to_load = {"model": resumed.model, "optimizer": resumed.optimizer}
    saver = zero.ShardedSaver(folder) if stage != 2 else DiskSaver(folder, require_empty=False)
    checkpoint = zero.Checkpoint(to_save, saver)
    try:
        checkpoint(Engine(lambda *_: None))
        zero.Checkpoint.load_objects(to_load, checkpoint.last_checkpoint)
    except ValueError as error:  # its state holds objects, which no file may be trusted with
        if "add_safe_globals" not in str(error):
            raise
        for name, target in to_load.items():
            target.load_state_dict(to_save[name].state_dict())
    resumed.train(range(SAVED_AT, STEPS))
    kind = resumed.optimizer._core.state.kind
    return resumed.weights(), "elementwise" if kind.in_pieces else kind.value


def distance(first, second):
    return (first - second).abs().max().item()


def check_weights(found, truths, cls, switch, stage):
    """Return how far the weights are from plain PyTorch's, or raise if rounding does not explain that."""
    moved = distance(truths[0], Run(torch.optim.SGD).weights())
    allowed = 1e-4 * moved + 2e-7
    error = min(distance(found, truth) for truth in truths)
    if error > allowed:  # sharded state is contiguous, and a transposed matrix may be rounded otherwise
        error = min(error, *(distance(found, truth) for truth in plain(cls, contiguous=True, switch=switch)))
    if error > allowed:  # the optimizer may amplify rounding, as a loss with another last bit tells
        sensitivity = max(map(distance, truths, plain(cls, noise=2e-7, switch=switch)))
        allowed += min(4 * sensitivity, 0.05 * moved)
    assert moved > 0 and error <= allowed, f"at stage {stage} it is {error:.1e} off, not {allowed:.1e}"
    return error


def try_one(name, folder, stages=(1, 2, 3), switch=None):
    """Called on every rank: return the outcome and a remark, or raise if the result is wrong."""
    cls = classes()[name]
    truths = None
    plain_error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            truths = plain(cls, switch=switch)
        except Exception as raised:
            plain_error = raised
        for stage in stages:
            try:
                found, kind = sharded(cls, stage, Path(folder, name, str(stage)), switch)
            except Exception as raised:
                if isinstance(raised, ValueError) and str(raised).startswith(cls.__name__):
                    return "refused", str(raised)
                if type(raised) is type(plain_error):
                    return "fails in plain PyTorch too", repr(plain_error)
                raise
            assert truths, f"plain PyTorch raised {plain_error!r}"
            error = check_weights(found, truths, cls, switch, stage)
    for warning in caught:
        why_replicated, separator, _ = str(warning.message).partition(". So every")
        if separator:
            return kind, f"{error:.0e} off; {why_replicated}"
    return kind, f"{error:.0e} off"


def main(selection, stages, with_options):
    """Print the outcome of each run, and return whether any was wrong or none was selected."""
    names = [name for name in classes() if not selection or any(part in name for part in selection)]
    if with_options:
        runs = [(name, switch) for name in names for switch in switches(classes()[name])]
    else:
        runs = [(name, None) for name in names]
    outcomes = collections.defaultdict(list)
    with Ranks(2) as ranks:
        for name, switch in runs:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    outcome, remark = ranks.run(_try_one, name, folder, stages, switch)[0]
            except AssertionError as error:
                outcome = "WRONG"
                remark = f"\n{error}"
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
