"""Random programs, as plain data: a model, a number of ranks, settings and a list of operations."""

from hypothesis import strategies as st

from tests.support.transports import TRANSPORTS

choice = lambda *values: st.sampled_from(values)  # noqa: E731
index = st.integers(0, 11)  # of a layer or parameter, taken modulo their number
path = st.lists(index, min_size=1, max_size=4)  # the layers that a forward calls
paths = st.lists(path, min_size=1, max_size=3)  # by rank, taken modulo their number
edit = choice(
    "scale", "data", "row", "assign", "copy", "clamp", "nudge", "copy_data", "rewrite", "restore", "state_dict"
)
collective = choice("barrier", "all_reduce", "asynchronous", "objects")

layers = st.fixed_dictionaries(
    {"kind": choice("linear", "gated", "norm", "outside", "custom"), "recompute": choice(None, None, False, True)}
)
models = st.fixed_dictionaries(
    {
        "layers": st.lists(layers, min_size=2, max_size=5),
        "ties": st.lists(st.tuples(index, index), max_size=2),
        "frozen": st.lists(index, max_size=3),
        "optimizer": choice("sgd", "adamw", "adafactor"),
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


simple = st.one_of(
    operation("train", paths, st.integers(1, 4)),
    operation("backward", st.lists(paths, min_size=1, max_size=2), st.booleans()),
    operation("step"),
    operation("edit", index, edit),
    operation("evaluate", paths),
    operation("zero_grad", choice("optimizer", "model", "zeros")),
    operation("clip", choice("ours", "torch", "value")),
    operation("edit_gradient", index, choice("scale", "assign", "drop")),
    operation("read", index),
    operation("average"),
    operation("freeze", index),
    operation("save", choice("state_dict", "whole", "sharded")),
    operation("load"),
    operation("differ", choice("buffer", "weight"), choice(3, 3, 300_000)),
    operation("keep_view", index),
    operation("copy", paths),
)
operations = st.one_of(
    *simple.element_strategies,
    operation("train", paths, st.integers(1, 4)),
    operation("uneven", paths),
    operation("alone", index, choice("evaluate", "save", "log"), paths, collective),
    operation("validate", paths, collective),
    operation("constant_loss", paths, index),
    operation("train_with_synchronised_layers", st.lists(st.tuples(paths, st.integers(1, 3)), min_size=1, max_size=2)),
    operation("gathered", st.none() | index, st.lists(simple, max_size=2)),
    operation("edit_on_rank_0", index, edit),
    operation("reshard", settings()),
    operation("destroy", settings()),
)
programs = st.fixed_dictionaries(
    {
        "ranks": choice(2, 2, 2, 2, 1, 3, 3, 4),
        "precision": choice(None, None, "bf16"),
        "model": models,
        "settings": settings(),
        "operations": st.lists(operations, min_size=3, max_size=14),
    }
)
