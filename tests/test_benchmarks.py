"""The benchmarks that need no root and no download, at a tiny size. Nothing here asserts on speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "examples" / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture
def run(tmp_path):
    def run(command, as_text=False):
        script, *arguments = command.split()
        command = [sys.executable, FOLDER / script, *arguments]
        if not as_text:
            command.append("--json")
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        if as_text:
            return done.stdout
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(("{", "["))]

    return run


@pytest.mark.long
def test_the_step_benchmark_matches_ddps_loss_and_counts_the_traffic(run):
    [(ddp, ours)] = run("step.py ddp stage-3-sockets --width 64 --depth 1 --steps 2")
    assert ours["loss"] == pytest.approx(ddp["loss"], rel=1e-5)
    assert ddp["ratio"] == 1
    assert ddp["sent"] == pytest.approx(4, abs=0.1)
    assert 4 <= ours["sent"] <= 6.2
    assert ddp["peak"] > 16
    assert ours["peak"] > 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.long
def test_the_gpu_benchmark_trains_every_system_to_one_loss(run, device):
    sizes = "--width 64 --depth 1 --tokens 8 --steps 1 --largest-width 64 --largest-depths 2 1 --largest-tokens 8"
    rows = run(f"gpu.py --device {device} --systems plain fsdp2-offload ours {sizes}")
    assert [row["system"] for row in rows] == ["plain", "fsdp2-offload", "ours", "largest"]
    assert all(row["tokens_per_second"] > 0 for row in rows), rows
    assert [row["loss"] for row in rows[:3]] == pytest.approx([rows[0]["loss"]] * 3, abs=0.05)
    assert rows[3]["parameters"] > rows[0]["parameters"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.long
def test_the_llama_benchmark_trains_every_system_to_one_loss(run, device):
    systems = ["ddp", "fsdp2", "stage-3"]
    if device == "cuda":
        systems += ["fsdp2-kept", "stage-2"]
    sizes = "--size tiny --sequence 32 --recompute --warm-up 1 --steps 15"
    conditions, *rows = run(f"llama.py --device {device} {sizes} --systems {' '.join(systems)}")
    assert torch.__version__ in conditions["Versions"]
    assert [row["system"] for row in rows] == systems
    assert all(row.get("peak_bytes") for row in rows), rows
    tokens = 32 * (torch.cuda.device_count() if device == "cuda" else 2)
    for row in rows:
        assert row["tokens_per_second"] * row["step_ms"] == pytest.approx(1000 * tokens)
        assert row["loss"] == pytest.approx(rows[0]["loss"], abs=0.005)
        assert row["loss"] < row["first_loss"] - 0.03


@pytest.mark.long
def test_llama_reports_a_system_that_runs_out_of_memory(run):
    report = run("llama.py --device cpu --size tiny --ranks 1 --systems stage-2 --set host_memory=1KiB", as_text=True)
    assert "| System | Step, ms | Tokens/s |" in report
    assert "| stage-2 | out of memory |" in report


@pytest.mark.long
def test_the_disk_benchmark_resumes_and_leaves_nothing(run, tmp_path):
    [figures] = run("disk.py --width 64 --depth 2 --steps 1 --checkpoint")
    assert figures["resumed_loss"] == figures["loss"]
    assert figures["resumed_steps"] == 1
    assert min(figures["on_disk"], figures["disk_to_host"], figures["host_to_disk"]) > 10 * figures["parameters"]
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_70b_parameters_on_1024_ranks_take_the_predicted_memory_and_few_meetings(run):
    default, figures = run("scale.py ranks")
    assert figures["parameters"] > 70e9
    assert figures["ratio"] == pytest.approx(1, abs=0.02)
    assert figures["rounds"] == 10
    assert figures["meetings"] <= 6
    small = (87 * 13 + 2) * 8192  # biases and norms, which the default keeps whole
    assert default["state"] - figures["state"] == pytest.approx(4 * small, rel=0.01)


@pytest.mark.long
def test_memory_is_steady_over_many_steps(run):
    growth, steady = run(
        "scale.py growth steady --ranks 1 --stages 3 --layers 2 --hidden 20 --timed-steps 1 --steps 30"
    )
    assert growth["both"] > 0
    assert steady["late"] < 1.05 * steady["early"]
