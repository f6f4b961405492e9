"""``trainable_only``: checkpoints without the frozen weights."""

import zlib

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EMAHandler
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import save, saver
from tests.support.marks import all_savers, both_savers
from tests.support.memory import peak_growth
from tests.support.ranks import barrier, rank


class Adapted(nn.Module):
    """A frozen base with integer codes, tied weights and a channels_last weight, beside what trains."""

    def __init__(self, width=33):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.base[2].weight = self.base[0].weight
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.codes = nn.Parameter(torch.randint(256, (7, 11), dtype=torch.uint8), requires_grad=False)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 2), nn.Linear(2, width))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (self.base(x) + self.adapter(x)).square().mean()


def job(model, stage=3, **settings):
    plain = torch.optim.AdamW(model.adapter.parameters(), 0.01)
    optimizer = zero.ZeroOptimizer(model, plain, stage=stage, **SHARD_ALL | settings)
    trainer = Engine(lambda *_: model(torch.randn(4, model.base[0].in_features)))
    zero.ZeroUpdate(optimizer).attach(trainer)
    torch.manual_seed(rank())
    return {"model": model, "optimizer": optimizer, "trainer": trainer}


def train(objects, handler=None, stop=6):
    trainer = objects["trainer"]
    if handler:
        checkpoint = zero.Checkpoint(objects, handler, trainable_only=True)
        checkpoint.attach(trainer, Events.ITERATION_COMPLETED(once=stop))
        checkpoint.resume()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), trainer.terminate)
    trainer.run(range(6))
    return {name: part.state_dict() for name, part in objects.items() if isinstance(part, nn.Module)}


def resumes(kind, folder, stage):
    train(job(Adapted(), stage), saver(kind, folder), stop=3)
    resumed = train(job(Adapted(), stage), saver(kind, folder))
    torch.testing.assert_close(resumed, train(job(Adapted(), stage)), atol=0, rtol=0)
    return {name: tensor.tolist() for name, tensor in resumed["model"].items()}


@all_savers
@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_resumes_bit_for_bit_and_the_checkpoint_has_the_crc_of_each_frozen_weight(kind, stage, ranks, tmp_path):
    trained = ranks(2).run(resumes, kind, tmp_path, stage)[0]
    opened = open_checkpoint(tmp_path / "checkpoint_6.pt")
    plain = Adapted()
    assert set(opened.state["model"]) == {"calls", *(f"adapter.{name}" for name in plain.adapter.state_dict())}
    for name, weight in plain.named_parameters(remove_duplicate=False):
        if not weight.requires_grad:
            in_memory = weight.permute(0, 2, 3, 1) if weight.dim() == 4 else weight
            assert opened.extras["frozen"]["model"][name][0][2] == zlib.crc32(in_memory.numpy().tobytes())
    zero.Checkpoint.load_objects({"model": plain}, tmp_path / "checkpoint_6.pt")
    assert {name: tensor.tolist() for name, tensor in plain.state_dict().items()} == trained


def save_one(kind, folder):
    train(job(Adapted()), saver(kind, folder), stop=2)


def on_other_bases(folder):
    zero.Checkpoint.load_objects({"model": job(Adapted(), stage=1)["model"]}, folder / "checkpoint_2.pt")
    edits = {
        "frozen weights differ, such as 'base.0.weight'": lambda model: model.base[0].weight[-1, -1].add_(1e-3),
        "frozen weights differ, such as 'codes'": lambda model: model.codes.copy_(model.codes.flip(0)),
        "only the checkpoint has 'conv.bias'": lambda model: delattr(model, "conv"),
        "only the model has 'more.bias'": lambda model: model.add_module("more", nn.Linear(1, 1)),
    }
    for message, edit in edits.items():
        model = Adapted()
        edit(model)
        objects = job(model)
        before = Adapted().adapter[1].weight
        with pytest.raises(ValueError, match=message):
            zero.Checkpoint(objects, folder, trainable_only=True).resume()
        assert torch.equal(model.state_dict()["adapter.1.weight"], before)


@both_savers
def test_another_base_is_refused_on_every_rank_of_any_number(kind, ranks, tmp_path):
    ranks(2).run(save_one, kind, tmp_path)
    ranks(3).run(on_other_bases, tmp_path)


def test_frozen_weights_that_have_changed_are_saved(tmp_path):
    def objects():
        made = job(Adapted())
        ema = EMAHandler(made["model"].adapter, 0.5)
        ema.attach(made["trainer"])
        freeze = made["model"].adapter[1].requires_grad_
        made["trainer"].add_event_handler(Events.COMPLETED, lambda: freeze(False))
        return made | {"ema": ema.ema_model}

    first = objects()
    second = objects()
    checkpoint = zero.Checkpoint(first, tmp_path, trainable_only=True)
    truth = train(first)
    zero.Checkpoint.load_objects(second, save(checkpoint, 6))
    torch.testing.assert_close({name: second[name].state_dict() for name in truth}, truth, atol=0, rtol=0)


def test_a_base_in_16_bits_is_known_at_any_precision(tmp_path):
    def model():
        made = Adapted()
        made.base.bfloat16()
        return made

    checkpoint = zero.Checkpoint({"model": job(model(), precision="bf16")["model"]}, tmp_path, trainable_only=True)
    zero.Checkpoint.load_objects({"model": model()}, save(checkpoint, 1))


def test_trainable_only_must_be_a_bool(tmp_path):
    with pytest.raises(ValueError, match="True or False"):
        zero.Checkpoint({"model": Adapted()}, tmp_path, trainable_only="yes")


@pytest.mark.parametrize("saves_sharded", [False, True])
def test_a_quantised_base_is_known_whether_it_is_sharded_or_not(saves_sharded, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def objects(sharded, scale=1):
        model = Adapted(32)
        model.base = nn.Sequential(model.base[0])
        model.base[0].weight[3] *= scale
        quantize_(model.base, Int8WeightOnlyConfig())
        return {"model": job(model)["model"] if sharded else model}

    path = save(zero.Checkpoint(objects(saves_sharded), tmp_path, trainable_only=True), 1)
    assert not any(name.startswith("base") for name in torch.load(path))
    zero.Checkpoint.load_objects(objects(not saves_sharded), path)
    with pytest.raises(ValueError, match="another base"):
        zero.Checkpoint.load_objects(objects(not saves_sharded, scale=2), path)


def beside_a_large_base(kind, folder):
    train(job(Adapted()), saver(kind, folder / "imports"), stop=1)
    model = Adapted(512)
    model.base = nn.Sequential(*(nn.Linear(512, 512) for _ in range(40))).requires_grad_(False)
    objects = job(model, chunk_size=2**18)
    train(objects, stop=1)
    checkpoint = zero.Checkpoint(objects, saver(kind, folder / "run"), trainable_only=True)
    barrier()
    return peak_growth(lambda: save(checkpoint, 1))


@both_savers
def test_the_base_is_neither_gathered_nor_stored(kind, ranks, tmp_path):
    base = 40 * 512 * 512 * 4
    assert max(ranks(2).run(beside_a_large_base, kind, tmp_path)) < base / 8
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < base / 100
