"""``recompute``: the results are those of plain PyTorch, which recomputes nothing."""

import copy
import gc
import pickle
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from ignite_zero._model.recompute.selection import select_blocks
from tests.support.ranks import rank, world
from tests.support.truth import TIGHT, adamw, batch, seeded

WIDTH = 8
STAGES = {"stage 2": {"stage": 2}, "stage 3": TIGHT | {"max_live_parameters": None}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x, **options):
        self.calls += 1
        return x + self.down(self.middle(self.up(x), **options).tanh())

    def middle(self, hidden):
        return hidden.sin()


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class WithDropout(Block):
    def middle(self, hidden):
        return nn.functional.dropout(hidden, 0.5)


class WithPythonsGenerators(Block):
    def middle(self, hidden):
        return hidden * random.random() * np.random.rand()


class WithOwnGenerator(Block):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def middle(self, hidden):
        return hidden * torch.rand(hidden.shape, generator=self.generator)


class WithOwnNumpyGenerators(Block):
    def __init__(self):
        super().__init__()
        self.modern = np.random.default_rng(1)
        self.legacy = np.random.RandomState(2)

    def middle(self, hidden):
        return hidden * self.modern.random() * self.legacy.rand()


class WithLazyGenerator(Block):
    generator = None

    def middle(self, hidden):
        if self.generator is None:
            self.generator = torch.Generator().manual_seed(1)
        return hidden * torch.rand(hidden.shape, generator=self.generator)


class WithGivenGenerator(Block):
    def middle(self, hidden, generator):
        return hidden * generator.random()


class GeneratorStack(Stack):
    def __init__(self):
        super().__init__(WithGivenGenerator)
        self.generator = np.random.default_rng(1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x, generator=self.generator)
        return x


class WithStatistics(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2 * WIDTH)

    def middle(self, hidden):
        return self.norm(hidden)


class WithSpectralNorm(Block):
    """Its forward changes a buffer, and then computes with it."""

    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(self.up)


class WithLargeBufferEditedUnseen(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1 << 17))

    def middle(self, hidden):
        self.table.data.mul_(1.1)
        return hidden * self.table[:1].clone()


class WithMemory(Block):
    """It keeps a tensor from call to call in a plain attribute."""

    memory = 1.0

    def middle(self, hidden):
        result = hidden * self.memory
        self.memory = hidden.detach().mean().exp()
        return result


class WithNestedState(Block):
    """It computes with numbers that it changes inside other objects, and with a generator inside one."""

    def __init__(self):
        super().__init__()
        self.state = types.SimpleNamespace(scales=[1.0], generator=random.Random(1))
        self.counts = {"batches": 0}
        self.array = np.ones(1)

    def middle(self, hidden):
        self.state.scales[0] *= 0.9
        self.counts["batches"] += 1
        self.array += 0.1
        return hidden * self.state.scales[0] * self.state.generator.random() * self.array[0] / self.counts["batches"]


class WithWarmUp(Block):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def middle(self, hidden):
        self.steps += 1
        return hidden * min(1, 0.1 * self.steps)


class WithAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.2)
        self.calls = 0

    def forward(self, query, key, *, scale):
        self.calls += 1
        return query + scale["factor"] * self.attention(query, key, key)[0].tanh()


class AttentionStack(Stack):
    def __init__(self):
        super().__init__(WithAttention)

    def forward(self, x):
        for block in self.blocks:
            x = block(x, x, scale={"factor": x.mean()})
        return x


class Cache:
    def __init__(self):
        self.entries = []


class WithCache(Block):
    def middle(self, hidden, cache):
        cache.entries.append(hidden)
        return hidden * sum(cache.entries)


class CacheStack(Stack):
    def __init__(self):
        super().__init__(WithCache)

    def forward(self, x):
        cache = Cache()
        for block in self.blocks:
            x = block(x, cache=cache)
        return x


class UnderAutocast(Stack):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


def with_a_frozen_start():
    model = Stack()
    model.blocks[0].up.requires_grad_(False)
    return model


class ChangesItsInput(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.9))


class InputChangingStack(Stack):
    def __init__(self):
        super().__init__(ChangesItsInput)

    def forward(self, x):
        return super().forward(x.clone())


class KeepsAList(Block):
    def __init__(self):
        super().__init__()
        self.history = []

    def middle(self, hidden):
        self.history.append(hidden.detach().mean())
        return hidden * sum(self.history)


class ChangesAWeight(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.bias.add_(0.01)
        return super().forward(x)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def train(model, optimizer, steps=3):
    """Every rank has the same batches and random numbers, so one process gives the truth for the buffers too."""
    seed_all(1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step, 0)).float().square().mean().backward()
        optimizer.step()
    return torch.rand(1).item(), random.random(), np.random.rand()


def compare_with_plain(build, settings, **recompute):
    plain = seeded(build)
    model = seeded(build)
    optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), **settings, **{"recompute": True} | recompute)
    assert train(model, optimizer) == train(plain, adamw(plain.parameters()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-5, rtol=1e-4)
    return model


def calls_of(model):
    return [block.calls for block in model.blocks]


REPEATABLE = {
    "dropout": lambda: Stack(WithDropout),
    "generators of Python and NumPy": lambda: Stack(WithPythonsGenerators),
    "a generator of its own": lambda: Stack(WithOwnGenerator),
    "NumPy generators of its own": lambda: Stack(WithOwnNumpyGenerators),
    "a generator that its first call makes": lambda: Stack(WithLazyGenerator),
    "a NumPy generator among the arguments": GeneratorStack,
    "running statistics": lambda: Stack(WithStatistics),
    "spectral norm": lambda: Stack(WithSpectralNorm),
    "a large buffer edited through data": lambda: Stack(WithLargeBufferEditedUnseen),
    "a tensor in an attribute": lambda: Stack(WithMemory),
    "state inside other objects": lambda: Stack(WithNestedState),
    "a counter that it computes with": lambda: Stack(WithWarmUp),
    "keyword arguments, and one tensor twice": AttentionStack,
    "a cache among the arguments": CacheStack,
    "autocast": UnderAutocast,
    "frozen inputs and weights": with_a_frozen_start,
}


def recomputes_exactly(name, stage):
    model = compare_with_plain(REPEATABLE[name], STAGES[stage])
    assert calls_of(model) == [6, 6, 6]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", REPEATABLE)
def test_a_recomputed_block_gives_the_plain_result(ranks, name, stage):
    ranks(2).run(recomputes_exactly, name, stage)


UNREPEATABLE = {
    "inputs": InputChangingStack,
    "history": lambda: Stack(KeepsAList),
    "weights": lambda: Stack(ChangesAWeight),
}


def leaves_alone(word, stage):
    model = compare_with_plain(UNREPEATABLE[word], STAGES[stage])
    assert calls_of(model) == [3, 3, 3]
    (line,) = [line for line in zero.explain(model).splitlines() if "blocks.1 is left alone" in line]
    assert word in line


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("word", UNREPEATABLE)
def test_a_block_that_cannot_run_twice_is_left_alone_and_named(ranks, word, stage):
    ranks(2).run(leaves_alone, word, stage)


class CheckpointsItsBlocks(Stack):
    reentrant = False

    def forward(self, x):
        x = x.clone().requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class CheckpointsInside(nn.Module):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.inner = Block()
        self.norm = nn.LayerNorm(WIDTH)

    @property
    def calls(self):
        return self.inner.calls

    def forward(self, x):
        return checkpoint(self.inner, self.norm(x), use_reentrant=self.reentrant)


def is_not_doubled(inside, reentrant):
    CheckpointsItsBlocks.reentrant = reentrant
    CheckpointsInside.reentrant = reentrant
    model = compare_with_plain((lambda: Stack(CheckpointsInside)) if inside else CheckpointsItsBlocks, TIGHT)
    assert calls_of(model) == [6, 6, 6]


@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
@pytest.mark.parametrize("inside", [False, True], ids=["around the blocks", "inside the blocks"])
def test_a_models_own_checkpointing_is_not_doubled(ranks, inside, reentrant):
    ranks(2).run(is_not_doubled, inside, reentrant)


def sharded(build=Stack, **settings):
    model = seeded(build)
    return model, zero.ZeroOptimizer(model, adamw(model.parameters()), **{"recompute": True} | settings)


def frees_activations():
    model, _ = sharded(**TIGHT)
    storages = []
    for block in model.blocks:
        block.up.register_forward_hook(lambda _, __, hidden: storages.append(weakref.ref(hidden.untyped_storage())))
    loss = model(batch(0, rank())).sum()
    assert [storage() for storage in storages] == [None] * 3
    loss.backward(retain_graph=True)
    assert [storage() for storage in storages] == [None] * 6


def test_no_activation_of_a_block_outlives_its_forward_or_its_backward(ranks):
    ranks(2).run(frees_activations)


def penalises_gradients():
    results = []
    for recompute in (False, True):
        model, _ = sharded(**TIGHT, recompute=recompute)
        x = batch(0, rank()).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        results.append([block.up.weight.grad.clone() for block in model.blocks])
    torch.testing.assert_close(*results)


def test_a_gradient_penalty_passes_through_recomputed_blocks(ranks):
    ranks(2).run(penalises_gradients)


def computes_in_bf16(stage):
    states = []
    for recompute in (False, True):
        model, optimizer = sharded(lambda: Stack(WithDropout), **STAGES[stage], precision="bf16", recompute=recompute)
        train(model, optimizer)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert calls_of(model) == [6, 6, 6]


@pytest.mark.parametrize("stage", STAGES)
def test_recomputing_changes_no_bit_under_precision(ranks, stage):
    ranks(2).run(computes_in_bf16, stage)


def test_a_change_of_mode_before_backward_does_not_reach_the_second_call():
    gradients = []
    for recompute in (False, True):
        model, _ = sharded(lambda: Stack(WithStatistics), recompute=recompute)
        loss = model(batch(0, 0)).square().sum()
        model.eval()
        loss.backward()
        assert not model.blocks[0].norm.training
        gradients.append(model.blocks[0].up.weight.grad.clone())
    torch.testing.assert_close(*gradients)


def test_a_step_between_forward_and_backward_is_refused_by_name():
    model, optimizer = sharded()
    stale = model(batch(0, 0)).sum()
    train(model, optimizer, steps=1)
    with pytest.raises(RuntimeError, match="'blocks.2' cannot be recomputed, because one of its weights"):
        stale.backward()


def test_a_change_of_a_tensor_attribute_before_backward_is_refused_by_name():
    class Shifted(Block):
        def __init__(self):
            super().__init__()
            self.shift = torch.zeros(2 * WIDTH)

        def middle(self, hidden):
            return hidden + self.shift

    model, _ = sharded(lambda: Stack(Shifted))
    loss = model(batch(0, 0)).sum()
    model.blocks[2].shift.fill_(1)
    with pytest.raises(RuntimeError, match="'blocks.2' cannot be recomputed, because a tensor in one of its attr"):
        loss.backward()


def test_a_statistic_with_a_graph_does_not_keep_earlier_steps_alive():
    class Measuring(Block):
        def middle(self, hidden):
            self.energy = hidden.square().mean()  # no backward frees this part of the graph
            return hidden.sin()

    model, optimizer = sharded(lambda: Stack(Measuring))
    train(model, optimizer, steps=1)
    first = weakref.ref(model.blocks[0].energy)
    train(model, optimizer, steps=2)
    assert first() is None


def test_a_list_of_statistics_with_graphs_does_not_keep_earlier_steps_alive():
    class Measuring(Block):
        def middle(self, hidden):
            self.energies = [hidden.square().mean()]
            return hidden.sin()

    model, optimizer = sharded(lambda: Stack(Measuring))
    train(model, optimizer, steps=1)
    first = weakref.ref(model.blocks[0].energies[0])
    train(model, optimizer, steps=2)
    assert first() is None


def test_a_change_of_a_shared_configuration_before_backward_does_not_reach_the_second_call():
    class Configured(Block):
        def middle(self, hidden):
            return hidden * self.config.scale

    plain = seeded(lambda: Stack(Configured))
    model, _ = sharded(lambda: Stack(Configured))
    for side in (plain, model):
        config = types.SimpleNamespace(scale=2)
        for block in side.blocks:
            block.config = config
        loss = side(batch(0, 0)).sum()
        config.scale = 3
        loss.backward()
        assert side.blocks[0].config is config
        assert config.scale == 3
    torch.testing.assert_close(model.blocks[0].up.weight.grad.clone(), plain.blocks[0].up.weight.grad)


def test_a_block_does_not_go_through_a_data_set_in_its_attributes_at_every_step():
    class Sample(list):
        def __iter__(self):
            pytest.fail("a sample was read")

    model, optimizer = sharded(Stack)
    train(model, optimizer, steps=1)  # the first call searches all attributes for caches
    model.blocks[0].data = types.SimpleNamespace(samples=[Sample() for _ in range(5000)])
    train(model, optimizer, steps=1)
    assert model.blocks[0].calls == 4


def test_a_key_that_is_renamed_before_backward_keeps_its_name_in_the_second_call():
    class Switched(Block):
        def middle(self, hidden):
            return hidden.sin() * (2 if "double" in self.switches else 3)

    plain = seeded(lambda: Stack(Switched))
    model, _ = sharded(lambda: Stack(Switched))
    for side in (plain, model):
        switches = {"double": True}
        for block in side.blocks:
            block.switches = switches
        loss = side(batch(0, 0)).sum()
        switches["triple"] = switches.pop("double")
        loss.backward()
    torch.testing.assert_close(model.blocks[0].up.weight.grad.clone(), plain.blocks[0].up.weight.grad)


def test_a_block_that_takes_another_path_the_second_time_is_refused_by_name():
    switch = [True]

    class Fickle(Block):
        def middle(self, hidden):
            return hidden[:1].sin() if switch[0] else hidden.sin()

    model, _ = sharded(lambda: Stack(Fickle))
    loss = model(batch(0, 0)).sum()
    switch[0] = False
    with pytest.raises(RuntimeError, match="'blocks.2' ran other operators"):
        loss.backward()


def test_a_model_without_blocks_says_so():
    with pytest.warns(UserWarning, match="finds no block in this Sequential"):
        sharded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))


def test_copies_pickles_and_the_unsharded_model_are_ordinary():
    model, optimizer = sharded()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    optimizer.destroy()
    for ordinary in (*twins, model):
        ordinary(batch(0, 0)).sum().backward()
        assert calls_of(ordinary) == [1, 1, 1]


def test_a_dropped_model_goes_without_the_collector():
    model, optimizer = sharded()
    train(model, optimizer)
    block = weakref.ref(model.blocks[0])
    gc.collect()
    gc.disable()
    try:
        del model, optimizer
        assert block() is None
    finally:
        gc.enable()


def compile_in_place(model):
    for block in model.blocks:
        block.compile(backend="aot_eager")


def compile_by_wrapping(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="aot_eager")


class Uncounted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x):
        return x + self.inner(x)


def recomputes_compiled_blocks(compile_blocks, after_sharding):
    torch.compiler.reset()
    plain = seeded(lambda: Stack(Uncounted))
    model = copy.deepcopy(plain)
    if not after_sharding:
        compile_blocks(model)
    optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), **TIGHT, recompute=True)
    if after_sharding:
        compile_blocks(model)
    train(model, optimizer)
    train(plain, adamw(plain.parameters()))
    torch.testing.assert_close(list(model.state_dict().values()), list(plain.state_dict().values()))
    assert "3 of 3 blocks were recomputed" in zero.explain(model)


@pytest.mark.parametrize("after_sharding", [False, True], ids=["before sharding", "after sharding"])
@pytest.mark.parametrize("compile_blocks", [compile_in_place, compile_by_wrapping])
def test_compiled_blocks_are_recomputed(ranks, compile_blocks, after_sharding):
    ranks(2).run(recomputes_compiled_blocks, compile_blocks, after_sharding)


def test_blocks_are_recomputed_in_a_model_that_is_compiled_as_a_whole():
    plain = seeded(Stack)
    model, optimizer = sharded()
    train(torch.compile(model, backend="aot_eager"), optimizer)
    train(plain, adamw(plain.parameters()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert calls_of(model) == [6, 6, 6]


class WithCollective(Block):
    def middle(self, hidden):
        total = hidden.detach().mean()
        torch.distributed.all_reduce(total)
        return hidden * total / world()


class WithSynchronisedNorm(WithCollective):
    """torch's own does not run on the CPU, so another collective stands in for its."""

    def __init__(self):
        super().__init__()
        self.norm = nn.SyncBatchNorm(WIDTH, affine=False)


def treats_collectives_alike(block, calls):
    model = compare_with_plain(lambda: Stack(block), TIGHT, recompute="auto")
    assert calls_of(model) == [calls] * 3


@pytest.mark.parametrize(("block", "calls"), [(WithCollective, 3), (WithSynchronisedNorm, 6)])
def test_under_auto_a_block_with_a_collective_is_recomputed_on_all_ranks_or_none(ranks, block, calls):
    ranks(2).run(treats_collectives_alike, block, calls)


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=3, attention_dropout=0.1))


def test_a_llama_is_recomputed_although_it_fills_a_cache():
    tokens = torch.arange(12).view(2, 6)
    plain = seeded(small_llama)
    model, _ = sharded(small_llama, stage=3, param_persistence_threshold=0)
    for trained in (plain, model):
        torch.manual_seed(1)
        output = trained(tokens, labels=tokens)
        output.loss.backward()
        assert output.past_key_values.get_seq_length() == 6
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad)
    assert "3 of 3 blocks were recomputed" in zero.explain(model)


def names_of_blocks(model):
    return [place.name for place in select_blocks(model)]


def test_the_blocks_of_an_encoder_and_a_decoder_are_their_layers():
    names = names_of_blocks(nn.Transformer(8, 2, 2, 2, 8, batch_first=True))
    assert names == ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0", "decoder.layers.1"]


def test_the_blocks_of_a_vit_include_each_layer():
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=4, num_attention_heads=2))
    classes = [type(place.module).__name__ for place in select_blocks(model)]
    assert classes.count("ViTLayer") == 4


@pytest.mark.parametrize("residual_units", [0, 2])
def test_the_blocks_of_a_nested_unet_are_small_and_cover_its_convolutions(residual_units):
    from monai.networks.nets import UNet

    model = UNet(2, 1, 1, (2, 4, 8, 16), (2, 2, 2), num_res_units=residual_units)
    blocks = [place.module for place in select_blocks(model)]
    inside = {module for block in blocks for module in block.modules()}
    assert all(norm in inside for norm in model.modules() if isinstance(norm, nn.InstanceNorm2d))
    assert max(len(list(block.modules())) for block in blocks) <= len(list(model.modules())) / 3
