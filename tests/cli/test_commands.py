"""``ignite-zero inspect`` and ``ignite-zero export``."""

import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._cli import main
from tests.support.awkward import build, plain_state, trained
from tests.support.checkpoints import assert_state, engine_at, flip_weight, save, saver
from tests.support.marks import both_savers


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run


def two_checkpoints(kind, folder):
    objects = {**trained(2), "trainer": engine_at(0)}
    checkpoint = zero.Checkpoint(objects, saver(kind, folder), n_saved=2)
    save(checkpoint, 1)
    return save(checkpoint, 2), objects["model"].state_dict()["mix.weight"]


@both_savers
def test_inspect_lists_and_verifies(kind, command, ranks, tmp_path):
    path, weight = ranks(2).run(two_checkpoints, kind, tmp_path)[0]
    status, text = command("inspect", path)
    words = " ".join(text.split())
    assert status == 0
    assert "format version 1, saved at world size 2" in text
    assert "OK" in text
    assert "conv.weight float32 (7, 7, 3, 3)" in words
    assert "iteration=0" in text
    assert f"model: 11 tensors, {sum(p.numel() for p in build()[0].parameters()) + 7} elements" in text
    file = flip_weight(path, weight)
    status, text = command("inspect", path)
    assert status == 1
    assert f"{file} is damaged" in text
    assert "OK" not in text
    status, text = command("inspect", tmp_path)
    assert status == 1
    assert "1 of 2 checkpoints can be loaded" in text
    assert command("export", path, tmp_path / "out.pt")[0] == 1
    assert not (tmp_path / "out.pt").exists()


@both_savers
def test_exports_load_strictly_in_plain_torch(kind, command, ranks, tmp_path):
    path, _ = ranks(3).run(two_checkpoints, kind, tmp_path)[0]
    for name, read in [("a.pt", torch.load), ("a.safetensors", safetensors.torch.load_file)]:
        status, text = command("export", path, tmp_path / name)
        assert status == 0
        assert "100%" in text
        model = build(seed=1)[0]
        model.load_state_dict(read(tmp_path / name), strict=True)
        assert_state({"model": model.state_dict()}, plain_state(2))
        assert command("export", path, tmp_path / name, "--dtype", "bf16", "--force")[0] == 0
        rounded = {key: value.bfloat16() for key, value in model.state_dict().items()}
        assert_state({"model": read(tmp_path / name)}, {"model": rounded}, exact=True)
    state = torch.load(tmp_path / "a.pt", weights_only=True)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("output", ["folder", "folder/pytorch_model.bin"])
def test_from_pretrained_loads_an_export(output, command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.arange(8)[None]
    expected = model(ids).logits
    path = save(zero.Checkpoint({"model": zero.shard(model)}, saver("sharded", tmp_path)), 1)
    assert command("export", path, tmp_path / output)[0] == 0
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded(ids).logits, expected)


def test_a_wrapped_model_is_not_exported_as_the_one_inside_it(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(fan_in_fan_out=True))
    path = save(zero.Checkpoint({"model": model}, saver("disk", tmp_path)), 1)
    assert "--like" in command("export", path, tmp_path / "folder")[1]
    assert not (tmp_path / "folder" / "config.json").exists()


@pytest.fixture
def plain_files(tmp_path):
    """Write files as people save them into ``tmp_path``, and return the state of the model to be found in them."""
    state = nn.BatchNorm1d(3).state_dict()
    other = nn.Linear(2, 2)
    torch.save(state, tmp_path / "bare.pt")
    torch.save({"net": state, "loss": torch.tensor(1.0)}, tmp_path / "one.pt")
    torch.save({"g": other.state_dict(), "d": state}, tmp_path / "two.pt")
    torch.save({"optimizer": torch.optim.SGD(other.parameters()).state_dict()}, tmp_path / "none.pt")
    return dict(state)


@pytest.mark.parametrize("words", ["bare.pt", "one.pt", "two.pt --key d"])
def test_export_finds_the_model(words, plain_files, command, tmp_path):
    source, *options = words.split()
    output = tmp_path / "out.safetensors"
    assert command("export", tmp_path / source, output, *options)[0] == 0
    torch.testing.assert_close(safetensors.torch.load_file(output), plain_files)


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("two.pt", "out.pt", "several models. Choose one with --key: 'g', 'd'"),
        ("none.pt", "out.pt", "holds no model's weights"),
        ("bare.pt", "one.pt", "exists already"),
        ("bare.pt", "bare.pt", "would change the checkpoint itself"),
        ("bare.pt", "out.onnx", "Cannot write a .onnx file"),
        ("missing.pt", "out.pt", "There is no checkpoint"),
    ],
)
def test_export_says_why_it_writes_nothing(source, output, message, plain_files, command, tmp_path):
    status, text = command("export", tmp_path / source, tmp_path / output)
    assert status == 1
    assert message in text
    assert not (tmp_path / "out.pt").exists()
