"""Building models under Init, and taking them apart again."""

import copy
import ctypes
import os
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as registration

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.memory import collector_off, peak_growth, resident
from tests.support.ranks import rank, world
from tests.support.truth import TIGHT, Net, Pair, adamw, assert_same_weights, batch, net_loss, seeded

MIB = 1 << 20
M_MMAP_THRESHOLD = -3


class Fussy(Net):
    """Its constructor does to its children what real ones do."""

    def __init__(self):
        super().__init__(depth=6)
        view = self.last.weight.data[0]
        self.copies = nn.ModuleList(copy.deepcopy(self.layers[index]) for index in (0, 5, 5))
        self.apply(
            lambda module: nn.init.trunc_normal_(module.weight) is None if isinstance(module, nn.Linear) else None
        )
        view.fill_(0.25)
        nn.init.orthogonal_(self.layers[0].weight)
        self.layers[1].weight.data[2].zero_()
        self.layers[1].weight.data.add_(torch.randn(16, 16))
        self.layers[2] = nn.utils.parametrizations.weight_norm(self.layers[2])
        nn.utils.parametrizations.spectral_norm(self.copies[0])
        self.layers[4].weight = self.layers[3].weight
        self.layers[5].weight = nn.Parameter(self.layers[0].weight.t().contiguous() / self.first.weight.norm())
        self.copies[1].double()
        self.register_buffer("noise", torch.randn(3), persistent=False)


@on_ranks(1, 2, 3, stages=[3])
def test_init_builds_rank_0s_model(settings):
    plain = seeded(Fussy)
    next_number = torch.rand(1) if rank() == 0 else seeded(lambda: torch.rand(1), rank())
    torch.manual_seed(rank())
    with zero.Init(**settings):
        model = Fussy()
    assert torch.equal(torch.rand(1), next_number)  # The ranks' random numbers are their own again.
    assert_same_weights(model, plain, atol=0)
    assert torch.equal(model.noise, plain.noise)
    assert model.layers[4].weight is model.layers[3].weight
    assert not any("__deepcopy__" in vars(parameter) for parameter in model.parameters())

    plain.last = seeded(lambda: nn.Linear(16, 2), 7)
    model.last = seeded(lambda: nn.Linear(16, 2), 7 + rank())
    Pair.of(plain, model).train().check(atol=1e-4)


@pytest.mark.parametrize(
    "changes", [{"stage": 2}, {"chunk_size": 100}, {"offload_optimizer": "cpu", "max_grad_norm": 1e3}], ids=str
)
@on_ranks(2, stages=[3])
def test_settings_can_change_after_init(settings, changes):
    with zero.Init(**settings):
        model = seeded(Net)
    pair = Pair.of(seeded(Net), model, **changes)
    assert pair.optimizer.config == zero.ZeroConfig(**settings | changes)
    pair.train().check()


@on_ranks(2, stages=[3])
def test_init_leaves_no_trace(settings):
    def traces():
        hooks = (registration._global_parameter_registration_hooks, registration._global_module_registration_hooks)
        return [dict(table) for table in (*hooks, vars(nn.Module), vars(nn.Linear), vars(Net), os.environ)]

    before = traces()
    with zero.Init(**settings):
        first = seeded(Net)
        with zero.Init(**settings):
            second = seeded(Net)
        with zero.Init(precision="bf16"):
            third = seeded(Net)
    with pytest.raises(KeyError), zero.Init(**settings):
        Net()
        raise KeyError
    assert traces() == before
    assert type(Net().first.weight) is nn.Parameter
    assert [model(torch.ones(8)).dtype for model in (first, second, third)] == [torch.float32] * 2 + [torch.bfloat16]
    for model in (first, second, third):
        assert_same_weights(model, seeded(Net), atol=0)
        assert zero.memory_stats(model)["device"]["weights"]["current"] > 0


def large(layers=48):
    """4 MiB a layer."""
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))


def large_loss(model, step, rank):
    return model(batch(step, rank, 2, 1024)).square().mean()


@on_ranks(2)
def test_no_rank_holds_the_whole_model_while_building(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def under_init(build, **settings):
        with zero.Init(chunk_size=1 << 20, **settings):
            models.append(build())

    def clones():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 4, 1024, batch_first=True), 24)

    config = LlamaConfig(vocab_size=1024, hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    if rank() == 0:
        LlamaForCausalLM(config).save_pretrained(tmp_path / "large")
        LlamaForCausalLM(LlamaConfig(**config.to_dict() | {"num_hidden_layers": 1})).save_pretrained(tmp_path / "small")
    dist.barrier()
    models = []
    under_init(lambda: LlamaForCausalLM.from_pretrained(tmp_path / "small"))  # imports are not the model's cost
    disk = {"offload_params": "disk", "offload_dir": tmp_path}
    for build in (large, clones, lambda: LlamaForCausalLM.from_pretrained(tmp_path / "large")):  # 192 MiB each
        in_memory, on_disk = (peak_growth(partial(under_init, build, **place)) / MIB for place in ({}, disk))
        assert in_memory < 192 / world() + 45, (build, in_memory, on_disk)
        assert on_disk < 45, (build, in_memory, on_disk)
        models.clear()


@on_ranks(2, fresh=True)
def test_stage_3_frees_weights_however_many_forwards_a_step_has():
    def second_forward(model, *key):
        with torch.no_grad():
            reference = model(batch(*key, 2, 1024))
        return large_loss(model, *key) + reference.mean()

    def both_train(model, *key):
        return large_loss(model, *key) + large_loss(model, 9, 9)

    def train(loss):
        for step in range(2):
            loss(model, step, rank()).backward()
            optimizer.step()
            optimizer.zero_grad()

    # glibc's heap keeps a random number of freed gradients. With this, it keeps none.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    Pair(**TIGHT).train(1)
    start = resident()
    with zero.Init():
        model = large(32)
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    peaks = []
    for loss in (large_loss, second_forward, both_train):
        before = resident()
        peaks.append(before - start + peak_growth(lambda: train(loss)))  # noqa: B023
    assert peaks[0] < (2 * 128 / world() + 35) * MIB, peaks  # shards of the weights and of the gradient
    assert max(peaks) < 1.1 * peaks[0], peaks


@on_ranks(1, 2)
def test_destroy_leaves_an_ordinary_model(settings):
    pair = Pair(**settings)
    parameters = list(pair.model.parameters())
    with pair.optimizer:
        pair.train()
        view = pair.model.last.weight.grad
    pair.optimizer.destroy()
    assert all(
        first is second and type(first) is nn.Parameter for first, second in zip(parameters, pair.model.parameters())
    )
    assert b"ignite_zero" not in pickle.dumps(pair.model)
    assert_same_weights(pickle.loads(pickle.dumps(pair.model)), pair.plain)
    with pytest.raises(RuntimeError, match="destroy"):
        view.sum()
    with pytest.raises(RuntimeError, match="destroyed"):
        pair.optimizer.step()
    net_loss(pair.model, 0, 0).backward()
    assert type(pair.model.last.weight.grad) is torch.Tensor

    pair.plain_optimizer = adamw(pair.plain.parameters())
    pair.optimizer = zero.ZeroOptimizer(pair.model, pair.inner, stage=settings["stage"] % 3 + 1)
    pair.train().check().optimizer.destroy(keep_weights=False)
    assert all(parameter.is_meta for parameter in pair.model.parameters())


@on_ranks(2)
def test_an_exception_makes_leaving_communicate_nothing(settings):
    pair = Pair(**settings).train()
    if rank() == 0:
        with pytest.raises(KeyError), pair.optimizer:
            raise KeyError
        if settings["stage"] < 3:
            assert_same_weights(pair.model, pair.plain)
        else:
            assert all(parameter.is_meta for parameter in pair.model.parameters())
    dist.barrier()


@on_ranks(2)
def test_dropping_the_optimizer_keeps_the_weights(settings):
    pair = Pair(**settings).train()
    with collector_off():
        pair.optimizer = None
        stats = zero.memory_stats(pair.model)["device"]
        assert stats["total"]["current"] == stats["weights"]["current"] > 0
    assert_same_weights(pair.model, pair.plain)
    pair.new_optimizers(stage=settings["stage"] % 3 + 1)
    pair.train().check()


@on_ranks(2)
def test_memory_returns_without_the_collector(settings):
    def live(destroy):
        model = large(8)
        optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), stage=settings["stage"])
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        large_loss(model, 0, rank()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.consolidate_state_dict()
        large_loss(model, 1, rank())
        account = weakref.ref(optimizer._core.sharded_models[0].pool)
        if destroy:
            optimizer.destroy()
        return account

    live(False)
    with collector_off():
        before = resident()
        for destroy in (False, True, False, True):
            assert live(destroy)() is None
        assert resident() - before < 50 * MIB  # one run holds about 100


@on_ranks(2, stages=[3])
def test_parts_that_were_built_apart_share_one_cap(settings):
    def part():
        return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))

    def sharded_part():
        with zero.Init(**settings):
            return part()

    plain = seeded(lambda: nn.Sequential(*(part() for _ in range(4))))
    model = seeded(lambda: nn.Sequential(*(sharded_part() for _ in range(4))))
    pair = Pair.of(plain, model).train().check()
    assert zero.memory_stats(pair.model)["gathered_parameters"]["peak"] <= settings["max_live_parameters"]
