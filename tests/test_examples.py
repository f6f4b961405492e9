"""Each example as a user runs it, at a tiny size."""

import codecs
import gzip
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from examples import finetune_lm
from tests.support.logs import read_events
from tests.support.ranks import free_port

EXAMPLES = Path(__file__).parents[1] / "examples"
TEXT = "Ça coûte 5 € – déjà vu.\n\nSecond paragraph.\n"


def run(script, *arguments, folder, torchrun=0):
    port = str(free_port())
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={torchrun}", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, *(launcher if torchrun else []), EXAMPLES / script, *map(str, arguments)],
        env={**os.environ, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def numbers(pattern, text):
    found = re.search(pattern.replace("#", r"(-?[\d,.]*\d)"), text)
    assert found, text
    return [float(number.replace(",", "")) for number in found.groups()]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["assignment"]], 400, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    # Wide enough that stage 3 shards the blocks under the default persistence threshold.
    size = {"vocab_size": 400, "n_positions": 64, "n_embd": 192, "n_layer": 4, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder
    )
    return folder


def test_quickstart_learns_and_saves_whole_weights(tmp_path):
    output = run("quickstart.py", 3, folder=tmp_path)
    assert numbers("epoch 3: loss #", output)[0] < numbers("epoch 1: loss #", output)[0]
    (saved,) = tmp_path.glob("runs/quickstart/*.pt")
    assert torch.load(saved, weights_only=True)["model"]["2.weight"].shape == (512, 512)
    assert len((EXAMPLES / "quickstart.py").read_text().splitlines()) < 60


@pytest.mark.long
def test_vision_learns_and_loads_into_a_plain_model(tmp_path):
    output = run("vision.py", "--epochs", 2, folder=tmp_path)
    assert numbers("in a plain model: accuracy #", output)[0] > 0.7  # Chance is 0.25.


@pytest.mark.long
def test_three_limits_give_three_plans_and_the_same_losses(tmp_path):
    sizes = {"hidden_size": 96, "num_hidden_layers": 12, "num_attention_heads": 2, "image_size": 70}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "model")
    output = run("three_limits.py", "--model", "model", "--image-size", 70, folder=tmp_path)
    roomy, tight, too_small = output.split("===")[1:]
    assert numbers("# of # blocks were recomputed", roomy)[0] == 0
    assert numbers("# of # blocks were recomputed", tight)[0] > 0
    assert "offload_optimizer=None" in tight
    assert "offload_optimizer='auto'" in too_small
    losses = [numbers(f"{name}: # # # #", output) for name in ("roomy", "tight", "the state")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert losses[2] == pytest.approx(losses[0], abs=1e-4)


@pytest.mark.long
def test_dpo_learns_within_the_cap(tiny_model, tmp_path):
    output = run("dpo.py", "--model", tiny_model, "--steps", 3, "--max-live-parameters", 700_000, folder=tmp_path)
    assert numbers("step 1: loss #", output) == [pytest.approx(math.log(2), abs=1e-4)]  # The two models start equal.
    assert numbers("gained # nats", output)[0] > 0
    for name in ("policy", "reference"):
        peak, total = numbers(f"{name}: peak gathered weights # of #", output)
        assert 0 < peak <= 700_000 < total


@pytest.mark.long
def test_finetune_lm_trains_and_resumes_under_torchrun_at_another_stage(tiny_model, tmp_path):
    (tmp_path / "notes.txt").write_text(topics["assignment"], encoding="utf-16", newline="\r\n")
    shared = ["--model", tiny_model, "--text", "notes.txt", "--sequence-length", 32, "--validation-rows", 5]
    shared += ["--output", "out", "--lr", 1e-3, "--accumulation-steps", 2, "--save-every", 2]
    first = run("finetune_lm.py", *shared, "--steps", 3, "--stage", 2, folder=tmp_path)
    options = ["--steps", 5, "--stage", 3, "--offload", "disk"]
    second = run("finetune_lm.py", *shared, *options, folder=tmp_path, torchrun=2)

    before, middle = numbers("perplexity: # before, # after 3 steps", first)
    assert "resumed" not in first
    assert numbers("resumed from .* at step #", second) == [3]
    still_before, after = numbers("perplexity: # before, # after 5 steps", second)
    assert still_before == before > middle > after
    assert numbers("rank 1: .* # MiB on disk", second)[0] > 0
    scalars, _, pictures = read_events(tmp_path / "out" / "tensorboard")
    assert list(scalars["training/loss"]) == list(scalars["zero/grad_norm"]) == [1, 2, 3, 4, 5]
    assert list(scalars["validation/perplexity"]) == [0, 2, 3, 4, 5]
    assert pictures

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    (saved,) = tmp_path.glob("out/*.pt")
    model.load_state_dict(torch.load(saved, weights_only=True)["model"])
    rows = torch.tensor(blocks(tiny_model, tmp_path / "notes.txt", "--validation-rows", 5)[1]).long()
    assert model(rows, labels=rows).loss.exp().item() == pytest.approx(after, abs=0.02)


def parse(model, path, *more):
    arguments = ["--model", model, "--text", path, "--sequence-length", 32, "--ranks", 2, *more]
    return finetune_lm.make_parser().parse_args(list(map(str, arguments)))


def blocks(model, path, *more):
    return finetune_lm.load_blocks(parse(model, path, *more))


@pytest.mark.parametrize(
    ("raw", "encoding"),
    [
        (TEXT.encode(), None),
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.encode("utf-8-sig"), "cp1252"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), None),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), None),
        (TEXT.encode("utf-32"), None),
        (TEXT.replace("\n", "\r").encode(), None),
        (TEXT.replace("é", "e\u0301").encode(), None),
        (TEXT.encode("cp1252") + b"\x1a", "cp1252"),
        (TEXT.encode("utf-16-le"), "utf-16-le"),
        (codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"), None),
        (TEXT.encode("utf-16"), "utf-8"),
        (TEXT.encode("utf-32"), "utf-16"),
        ((TEXT + "\x1a").encode("utf-16"), None),
    ],
)
def test_text_is_read_as_people_save_it(raw, encoding, tmp_path):
    (tmp_path / "text").write_bytes(raw)
    assert finetune_lm.read_text(tmp_path / "text", encoding) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "gb18030"])
@pytest.mark.parametrize(
    "text",
    [
        *("", "é", "😀", "日本語の文章", "＊ a note", "cafÃ©", "\x01\x02\x03", "\x1b[31mred\x1b[0m\f"),
        *("BMW", "MZ\f", "ID3\x1b[0m", "GIF89a is a format", "+/v8 is a path", "%!TEX root", "~{<:Ky2;S{#,~}"),
        '<meta charset="iso-8859-1">é',
    ],
)
def test_what_a_text_says_does_not_change_how_it_is_read(text, encoding, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    named = encoding if encoding in ("utf-16-be", "gb18030") else None
    assert finetune_lm.read_text(tmp_path / "text", named) == text


@pytest.mark.parametrize(
    ("raw", "more", "reason"),
    [
        (b"one\ntwo\n" + TEXT.encode("cp1252"), [], "line 3 has the byte 0xc7.*--encoding cp1252"),
        ("plain words".encode("utf-16-le"), [], "--encoding utf-16-le"),
        (b"words", ["--encoding", "klingon"], "not a text encoding"),
        (b"%PDF-1.7 words", [], "is a PDF"),
        (b"{\\rtf1 words}", [], "is rich text"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3", ["--encoding", "cp1252"], "is a PDF.*export its text"),
        (b"PK\x03\x04\x14\0\0\0", [], "is a ZIP file.*Extract"),
        (gzip.compress(b"words", mtime=0), ["--encoding", "latin-1"], "is a GZIP file.*Extract"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", [], "not utf-8 text: line 1 has the byte 0x89"),
        (b"\x7fELF\x02\x01\x01\0", [], "has zero bytes"),
        ("日本語の文章".encode("shift-jis"), [], "not utf-8 text.*name its encoding"),
        (codecs.BOM_UTF8 + b"one\ntwo\n\xc7a", ["--encoding", "cp1252"], "line 3 has the byte 0xc7"),
        (TEXT.encode("utf-16")[:-1], [], "not utf-16 text: line 3"),
        (b"", [], "has 0 tokens, and 96 are needed"),
        (b"words " * 999, ["--sequence-length", 65], "from 2 to 64"),
    ],
)
def test_unusable_text_is_refused_with_the_reason(raw, more, reason, tiny_model, tmp_path):
    (tmp_path / "text").write_bytes(raw)
    with pytest.raises(ValueError, match=reason):
        blocks(tiny_model, tmp_path / "text", *more)


def test_a_huge_text_is_refused_unread(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(ValueError, match="larger than 200 MB"):
        finetune_lm.read_text(tmp_path / "text")


def test_all_of_the_text_stays_text(tiny_model, tmp_path):
    text = "A line that names <|endoftext|> in passing.\n" * 3000
    (tmp_path / "text").write_text(text)
    tokens = [token for part in blocks(tiny_model, tmp_path / "text") for token in part.flatten().tolist()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    decoded = tokenizer.decode(tokens)
    assert tokenizer.eos_token_id not in tokens
    assert text.startswith(decoded)
    assert len(text) - len(decoded) < 200


def test_a_checkpoint_of_another_text_is_not_resumed(tiny_model, tmp_path):
    args = parse(tiny_model, tmp_path / "text", "--output", tmp_path)
    (tmp_path / "text").write_text(topics["assignment"])
    finetune_lm.claim_output(args, *finetune_lm.load_blocks(args))
    (tmp_path / "checkpoint_1.pt").touch()
    (tmp_path / "text").write_text(topics["class"])
    with pytest.raises(ValueError, match="another --text.*Choose another --output"):
        finetune_lm.claim_output(args, *finetune_lm.load_blocks(args))
