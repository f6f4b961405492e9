import subprocess
import sys

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._cli import main
from tests.cli import peaks
from tests.cli.peaks import estimate
from tests.support import simulated

FACTORY = f"{__name__}:network"
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "sgd": torch.optim.SGD,
}


def network():
    """Small and large parameters, a tie, a frozen layer, and a norm that stays in fp32."""
    model = nn.Sequential(nn.Embedding(500, 320), *(nn.Linear(320, 320) for _ in range(12)))
    model.extend([nn.BatchNorm1d(320), nn.Linear(320, 500)])
    model[-1].weight = model[0].weight
    model[1].requires_grad_(False)
    return model


def row_of(report, stage, optimizer=None, params=None):
    names = ("stage", "offload_optimizer", "offload_params")
    return next(row for row in report["rows"] if tuple(map(row["settings"].get, names)) == (stage, optimizer, params))


def train(settings, optimizer, device, folder):
    """The state in each tier by the library's count, and by that of the device's allocator."""
    gauge = torch.get_device_module(device).memory_allocated if device != "cpu" else int
    model = network()
    before = gauge()
    config = zero.ZeroConfig(
        **settings | {"device": device, "offload_dir": folder if "offload_dir" in settings else None}
    )
    optimizer = zero.ZeroOptimizer(model, OPTIMIZERS[optimizer](model.parameters()), config)
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.backward(model(torch.arange(2, device=device)).float().mean() * 1e-3)
        optimizer.step()
    stats = zero.memory_stats(model)
    kinds = ("weights", "gradients", "optimizer")
    state = {tier: sum(stats[tier][kind]["current"] for kind in kinds) for tier in ("device", "host", "disk")}
    allocated = gauge() - before - stats["device"]["buffers"]["current"] - stats["device"]["gathered"]["current"]
    optimizer.destroy(keep_weights=False)
    return state, allocated


@pytest.mark.parametrize(
    "size, options, optimizer",
    [(1, "", "adamw"), (2, "--precision bf16", "adamw"), (2, "--shard-size 1", "sgd"), (2, "", "momentum")],
)
def test_the_state_is_what_training_holds_on_a_device(ranks, tmp_path, size, options, optimizer):
    pool = ranks(size, backend=simulated.BACKEND, prepare=simulated.install)
    for row in estimate(f"{FACTORY} --ranks {size} --optimizer {optimizer} {options}")["rows"]:
        for state, allocated in pool.run(train, row["settings"], optimizer, "sim", tmp_path):
            assert state == pytest.approx(row["state"], rel=0.05), row["settings"]
            assert allocated == pytest.approx(row["state"]["device"], rel=0.05, abs=10_000), row["settings"]


def test_the_state_is_what_training_holds_on_cpu_ranks(ranks, tmp_path):
    for row in estimate(f"{FACTORY} --ranks 3 --device cpu")["rows"]:
        for state, _ in ranks(3).run(train, row["settings"], "adamw", "cpu", tmp_path):
            held = {"device": 0, "host": state["device"] + state["host"], "disk": state["disk"]}
            assert held == pytest.approx(row["state"], rel=0.05), row["settings"]


@pytest.mark.parametrize(
    "device, host, expected",
    [
        (24, 1, (1, None, None)),
        (16, 1, (2, None, None)),
        (9, 16, (2, "cpu", None)),
        (5, 12, (3, "auto", "auto")),
        (4, 4, (3, "disk", "disk")),
    ],
)
def test_the_recommendation_trains_within_the_sizes_given(ranks, tmp_path, device, host, expected):
    report = estimate(f"{FACTORY} --ranks 2 --device-memory {device}MiB --host-memory {host}MiB --overhead 0")
    assert report["recommended"] == row_of(report, *expected)["settings"]
    pool = ranks(2, backend=simulated.BACKEND, prepare=simulated.install)
    for state, _ in pool.run(train, report["recommended"], "adamw", "sim", tmp_path):
        assert state["device"] <= device * 2**20
        assert state["host"] <= host * 2**20


@pytest.mark.parametrize("precision, stage, per_parameter", [("fp32", 2, 4 + 12 / 8), ("bf16", 3, 16 / 8)])
def test_a_count_follows_the_arithmetic(precision, stage, per_parameter):
    row = row_of(estimate(f"70B --ranks 8 --precision {precision}"), stage)
    assert row["state"] == pytest.approx({"device": 70e9 * per_parameter, "host": 0, "disk": 0}, rel=0.001)


@pytest.mark.parametrize(
    "text, count",
    [("7B", 7e9), ("1.3b", 13e8), ("125M", 125e6), (".5B", 5e8), ("7e9", 7e9), ("1,234,567", 1234567), ("5", 5)],
)
def test_a_count_may_be_spelt_in_many_ways(text, count):
    assert estimate(text)["parameters"] == count


def test_a_hugging_face_model_is_not_allocated(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path)
    assert estimate(str(tmp_path))["parameters"] == 68_976_648_192  # Llama 2 70B


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    peaks.save_config(folder)
    return folder


@pytest.mark.parametrize(
    "case, choice",
    [(0, (2, "cpu")), (2, (3,)), (3, (1,)), (4, (3,)), (7, (3,)), (8, (2,))],
    ids=lambda value: peaks.CASES[value] if isinstance(value, int) else str(value),
)
@pytest.mark.long
def test_the_peak_is_that_of_training_on_a_device(ranks, llama, case, choice):
    row = row_of(estimate(f"{llama} {peaks.CASES[case]}"), *choice)
    pool = ranks(2, backend=simulated.BACKEND, prepare=simulated.install)
    assert row["peak"] == pytest.approx(
        max(pool.run(peaks.measure, llama, peaks.CASES[case], row["settings"])), rel=0.1
    )


def train_on_a_small_device(size, *arguments):
    simulated.set_limit(torch.sim.memory_allocated() + size)
    try:
        return peaks.measure(*arguments)
    finally:
        simulated.set_limit(None)


def test_the_recommendation_leaves_room_for_activations(ranks, llama):
    words = "--ranks 2 --length 64 --batch-size 2 --device-memory 56MiB --overhead 0"
    settings = estimate(f"{llama} {words}")["recommended"]
    assert settings["offload_optimizer"] == "cpu"
    ranks(2, simulated.BACKEND, simulated.install).run(train_on_a_small_device, 56 << 20, llama, words, settings)


def images():
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.Dropout()) for _ in range(6)))


def test_activations_of_other_input_are_what_autograd_saves():
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.setdefault(tensor.data_ptr(), tensor), lambda tensor: tensor
    ):
        images()(torch.randn(4, 8, 64, 64))
    whole, recomputed = (
        estimate(f"{__name__}:images --sample-shape 8,64,64 --batch-size 4 {option}")["activations"]
        for option in ("", "--recompute")
    )
    assert 1 <= whole / sum(tensor.nbytes for tensor in saved.values()) < 1.2
    assert recomputed < 0.65 * whole


@pytest.mark.long
def test_qlora_of_llama_3_70b_fits_two_cards(tmp_path):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    words = "--ranks 2 --precision bf16 --lora 16 --quantize nf4 --device-memory 24GiB --activations 1GiB"
    report = estimate(f"{tmp_path} {words} --length 2048 --recompute")
    with torch.device("meta"):
        model = peft.get_peft_model(
            transformers.LlamaForCausalLM(config), peft.LoraConfig(r=16, target_modules="all-linear")
        )
    assert (report["trainable"], report["parameters"]) == model.get_nb_trainable_parameters()
    layers = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    tables = 2 * 128256 * 8192
    weights = (layers / 2 + 2 * tables + 4 * report["trainable"]) / 2 + layers / 64 * (1 + 4 / 256)
    training = 12 * report["trainable"] / 2  # the gradient and Adam's two moments
    held = row_of(report, 3)["state"]["device"] + report["model_buffers"] - training
    assert held == pytest.approx(weights, rel=0.01)
    assert held <= 21 * 2**30
    best = next(row for row in report["rows"] if row["settings"] == report["recommended"])
    assert best["settings"]["stage"] == 3
    assert best["peak"] <= 23 * 2**30


@pytest.mark.parametrize(
    ("words", "mebibytes"),
    [
        ("--ranks 1 --precision bf16", 512),
        ("--ranks 8", 1536),
        ("--ranks 8 --precision bf16", 1536 + 7 * 448),
        ("--ranks 16 --precision bf16", 1536),
        ("--ranks 8 --overhead 2GiB", 2048),
    ],
)
def test_cuda_and_nccl_are_kept_out_of_the_recommended_budget(words, mebibytes):
    report = estimate(f"125M --device-memory 80GiB {words}")
    assert report["overhead"] == mebibytes << 20
    assert report["recommended"]["device_memory"] == (80 << 30) - report["overhead"]


def test_a_factory_in_the_current_folder_is_found_and_described(tmp_path):
    (tmp_path / "mine.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(2**15, 2**15, False)\n")
    words = "-m ignite_zero estimate mine:build --ranks 64 --device-memory 80GiB --activations 60GiB"
    text = subprocess.run([sys.executable, *words.split()], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1,073,741,824 parameters" in text
    assert "Activations come on top" in text
    assert 'ZeroConfig(stage=1, device_memory="18944MiB")' in text
    assert "1.50 GiB is kept free for CUDA" in text
    assert estimate(f"{tmp_path}/mine.py:build")["parameters"] == 2**30


@pytest.mark.parametrize(
    "words, advice",
    [
        ("7B", "Give --device-memory"),
        ("7B --device-memory 40GiB", "give --host-memory to check it"),
        ("7B --device-memory 8GiB --host-memory 8GiB --disk-space 8GiB", "Nothing fits"),
    ],
)
def test_it_says_what_it_could_not_check(capsys, words, advice):
    assert main(["estimate", *words.split()]) == 0
    assert advice in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, problem",
    [
        ("1,3B", "names no model"),
        ("7GB", "names no model"),
        ("1.5", "not a parameter count"),
        ("0", "not a parameter count"),
        ("1e999", "not a parameter count"),
        ("7B --ranks 0", "--ranks=0"),
        ("7B --ranks 4 --shard-size 3", "divisor"),
        ("7B --device-memory 24", "Give a unit"),
        ("7B --host-memory lots", "--host-memory='lots'"),
        ("7B --device cpu --device-memory 1GiB", "--host-memory"),
        ("7B --device-memory 1GiB --activations 2GiB", "larger --device-memory"),
        ("absent_module:build", "No module named"),
        ("torch.nn:absent", "has no 'absent'"),
        ("torch.nn:Linear", "without arguments"),
        ("torch.nn:ReLU", "no parameters"),
        ("torch.nn:LazyBatchNorm1d", "lazy layers"),
        ("builtins:dict", "returned a dict"),
        ("7B --overhead 1GiB", "without --device-memory"),
        ("7B --device-memory 1GiB --overhead 2GiB", "--overhead=2GiB needs a larger"),
        ("7B --lora 0", "--lora=0"),
        ("7B --quantize nf4", "without --lora"),
        ("7B --recompute", "without --length or --sample-shape"),
        ("7B --length 8 --sample-shape 3", "Give one of them"),
        ("7B --sample-shape 3x4", "such as 3,224,224"),
        (f"{FACTORY} --lora 4 --lora-targets query", "no linear layer named 'query'"),
        (f"{FACTORY} --sample-shape 5,5", "cannot run on the meta device"),
    ],
)
def test_bad_input_is_one_clear_error(capsys, words, problem):
    assert main(["estimate", *words.split()]) == 1
    output = capsys.readouterr()
    assert problem in output.err
    assert "Traceback" not in output.err
    assert not output.out
