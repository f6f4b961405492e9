"""The command that checks a host's GPUs, and the selection of the GPU tests that it rests on."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import selects_only_gpu_tests

ROOT = Path(__file__).parents[1]
OPTIONAL = (
    *("accelerate", "bitsandbytes", "chardet", "datasets", "hypothesis", "monai", "peft", "s3fs", "safetensors"),
    *("tokenizers", "torchao", "torchdata", "transformers", "yaml"),
)


@pytest.fixture
def check_gpus(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "benchmarks")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return importlib.import_module("check_gpus")


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("gpu", True),
        ("gpu and long", True),
        ("not long and gpu", True),
        ("", False),
        ("not gpu", False),
        ("gpu or long", False),
    ],
)
def test_the_gpu_is_shown_when_only_its_tests_are_selected(expression, shown):
    config = SimpleNamespace(option=SimpleNamespace(markexpr=expression))
    assert selects_only_gpu_tests(config) == shown


def test_the_gpu_tests_are_collected_without_the_optional_packages(monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({OPTIONAL})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", program, "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_training_gives_the_plain_result[nccl" in done.stdout
    assert "test_nccl_collectives" in done.stdout


@pytest.mark.parametrize(("gib", "size"), [(141, "1b"), (80, "1b"), (24, "400m"), (8, "100m"), (2, "tiny")])
def test_the_size_follows_the_gpus_memory(check_gpus, gib, size):
    assert check_gpus.size_that_fits(gib << 30) == size


def test_a_failed_test_is_named(check_gpus, tmp_path):
    lines = ["import pytest", "def test_good(): pass", "def test_bad(): 1 / 0", "def test_unfit(): pytest.skip()"]
    (tmp_path / "test_some.py").write_text("\n".join(lines))
    passed, rows = check_gpus.run_tests([str(tmp_path)], seconds=120)
    assert not passed
    assert rows == [["tests", "1 passed, 1 failed, 1 skipped"], ["`test_bad`", "failed"]]


def test_skipped_tests_alone_are_no_success(check_gpus, tmp_path):
    (tmp_path / "test_some.py").write_text("import pytest\ndef test_unfit(): pytest.skip()")
    passed, _ = check_gpus.run_tests([str(tmp_path)], seconds=120)
    assert not passed


def test_a_test_that_hangs_is_stopped(check_gpus, tmp_path):
    (tmp_path / "test_some.py").write_text("import signal\ndef test_hangs(): signal.pause()")
    passed, rows = check_gpus.run_tests([str(tmp_path)], seconds=2)
    assert not passed
    assert rows == [["tests", "0 passed, 0 failed, 0 skipped; the rest ran out of time, so raise --minutes"]]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(4.1, "trained"), (7.0, "the loss differs from fsdp2's"), (float("nan"), "the loss did not fall")],
)
def test_a_stage_is_held_to_the_loss_of_a_peer(check_gpus, loss, expected):
    ours = {"system": "stage-3", "first_loss": 12.0, "loss": loss}
    peers = [{"system": "ddp", "failure": "out of memory"}, {"system": "fsdp2", "first_loss": 12.0, "loss": 4.0}]
    assert check_gpus.verdict(ours, [*peers, ours]) == expected
