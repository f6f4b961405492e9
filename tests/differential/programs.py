"""Random programs, as plain data: a model, a number of ranks, settings and a list of operations."""

from hypothesis import strategies as st

from tests.differential.optimizers import OPTIMIZERS
from tests.support.transports import TRANSPORTS


def choice(*values):
    return st.sampled_from(values)


index = st.integers(0, 11)  # of a layer or parameter, taken modulo their number
path = st.lists(index, min_size=1, max_size=4)  # the layers that a forward calls
paths = st.lists(path, min_size=1, max_size=3)  # by rank, taken modulo their number
edit = choice(
    "scale", "data", "row", "assign", "copy", "clamp", "nudge", "copy_data", "rewrite", "restore", "state_dict"
)
collective = choice("barrier", "all_reduce", "asynchronous", "objects")
own_state = choice("buffer", "weight", "object")
own_size = choice(3, 3, 300_000)  # in elements. The large size is over 1 MiB.

layers = st.fixed_dictionaries(
    {"kind": choice("linear", "gated", "norm", "outside", "custom"), "recompute": choice(None, None, False, True)}
)
models = st.fixed_dictionaries(
    {
        "layers": st.lists(layers, min_size=2, max_size=5),
        "ties": st.lists(st.tuples(index, index), max_size=2),
        "frozen": st.lists(index, max_size=3),
        "optimizer": choice("sgd", "adamw", *OPTIMIZERS),
    }
)


@st.composite
def settings(draw):
    drawn = {"stage": draw(choice(3, 3, 3, 2, 1)), "chunk_size": draw(choice(1, 50, 100, 1000))}
    optional = {
        "transport": choice(*TRANSPORTS),
        "offload_optimizer": choice(None, None, "cpu", "disk"),
        "shard_size": choice(None, None, None, 1),
        "max_grad_norm": choice(None, None, 0.5),
    }
    if drawn["stage"] == 3:
        optional["param_persistence_threshold"] = choice(0, 0, 6, 100)
        optional["max_live_parameters"] = choice(None, None, 150, 100_000, "auto")
        optional["offload_params"] = choice(None, None, None, "disk")
    return drawn | draw(st.fixed_dictionaries(optional))


def operation(name, *arguments):
    return st.tuples(st.just(name), *arguments)


clip = operation("clip", choice("ours", "torch", "value"))
backward = operation("backward", st.lists(paths, min_size=1, max_size=2), st.booleans())
# A rank with a constant loss is a backward ahead until it clips or steps. Other operations in that time may raise.
after_constant_loss = st.one_of(
    st.tuples(operation("step")),
    st.tuples(clip, operation("step")),
    st.tuples(backward, operation("step")),
)
simple = st.one_of(
    operation("train", paths, st.integers(1, 4)),
    backward,
    operation("step"),
    operation("edit", index, edit),
    operation("evaluate", paths),
    operation("zero_grad", choice("optimizer", "model", "zeros")),
    clip,
    operation("edit_gradient", index, choice("scale", "assign", "drop")),
    operation("read", index),
    operation("average"),
    operation("evaluate_average", paths),
    operation("freeze", index),
    operation("save", choice("state_dict", "whole", "sharded")),
    operation("load"),
    operation("differ", own_state, own_size),
    operation("keep_view", index),
    operation("copy", paths),
)
operations = st.one_of(
    *simple.element_strategies,
    operation("train", paths, st.integers(1, 4)),
    operation("uneven", paths),
    operation("alone", index, choice("evaluate", "save", "log"), paths, collective),
    operation("validate", paths, collective),
    operation("constant_loss", paths, index, after_constant_loss),
    operation("train_beside_thread", paths, st.integers(1, 3)),
    operation("in_thread", st.lists(simple, min_size=1, max_size=2)),
    operation("come_back", own_state, own_size, choice("whole", "sharded")),
    operation("train_with_synchronised_layers", st.lists(st.tuples(paths, st.integers(1, 3)), min_size=1, max_size=2)),
    operation("gathered", st.none() | index, st.lists(simple, max_size=2)),
    operation("edit_on_rank_0", index, edit),
    operation("reshard", settings()),
    operation("destroy", settings()),
)


def programs(sizes):
    """Return a strategy for programs whose number of ranks is drawn from ``sizes``."""
    return st.fixed_dictionaries(
        {
            "ranks": choice(*sizes),
            "precision": choice(None, None, "bf16"),
            "model": models,
            "settings": settings(),
            "operations": st.lists(operations, min_size=3, max_size=14),
        }
    )
