"""Does it work on my GPUs? Runs the GPU tests and a short benchmark, and prints one table to paste into a report.

    pip install . pytest
    python examples/benchmarks/check_gpus.py

The tests are those of `pytest -m gpu`. The benchmark is llama.py's: DDP, FSDP2 and stages 2 and 3 on all GPUs of this
host, at the largest of a few sizes at which DDP fits. Both together are stopped after --minutes. Progress goes to
standard error, and the report to standard output.

The exit status is 0 if every test passed and both stages trained as DDP and FSDP2 did.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import llama
import torch

ROOT = Path(__file__).resolve().parents[2]
SIZES = ("1b", "400m", "100m", "tiny")
SEQUENCE = 2048
SHARE_OF_TESTS = 0.6  # of the time. The benchmark gets what they leave.
SECONDS_TO_STOP = 10
MOST_FAILURES_SHOWN = 10
COLUMNS = ("Check", "Result", "Step, ms", "x DDP", "Tokens/s", "Peak GPU memory, GiB", "Loss")


def bytes_for_ddp(shape):
    """Return a generous estimate of DDP's peak memory, which is the largest of all the systems'."""
    # In fp32 a weight, a gradient, two moments, and the buckets that DDP rebuilds. In bf16 autocast's copy.
    state = 22 * llama.count_parameters(shape)
    activations = SEQUENCE * shape.layers * (48 * shape.width + 8 * shape.hidden)
    logits = 16 * SEQUENCE * shape.vocabulary
    return state + activations + logits


def size_that_fits(gpu_bytes):
    """Return the name of the largest size that leaves a fifth of the GPU to the CUDA context and to NCCL."""
    for size in SIZES:
        if bytes_for_ddp(llama.SIZES[size]) <= 0.8 * gpu_bytes:
            return size
    return SIZES[-1]


def run_tests(arguments, seconds):
    """Run pytest for at most ``seconds``. Return whether all went well, and the table's rows."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", *arguments]
        status = run_within(command, seconds)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    # pytest gives the test that was interrupted no name, and a file that it skipped whole no class name.
    tests = [case for case in cases if case.get("classname") and case not in failed]
    skipped = [case for case in tests if case.find("skipped") is not None]
    passed = len(tests) - len(skipped)

    summary = f"{passed} passed, {len(failed)} failed, {len(skipped)} skipped"
    if status is None:
        summary += "; the rest ran out of time, so raise --minutes"
    elif status != 0 and not failed:
        summary += f"; pytest ended with status {status}"
    rows = [["tests", summary]]
    rows += [[f"`{case.get('name')}`", "failed"] for case in failed[:MOST_FAILURES_SHOWN]]
    return status == 0 and passed > 0, rows


def run_within(command, seconds):
    """Return the command's exit status, or ``None`` if it ran out of time. No process of the command is left."""
    process = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the tests that have run
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_benchmark(options, deadline):
    """Return each system's figures. A system may take twice its share of the time that is left, but not all of it."""
    results = []
    for index, system in enumerate(options.systems):
        systems_left = len(options.systems) - index
        options.minutes = (deadline - time.monotonic()) / 60 * 2 / (systems_left + 1)
        results.append(llama.measure(system, options))
        print(llama.show(results[-1]), file=sys.stderr, flush=True)
    return results


def is_ours(result):
    return result["system"].startswith("stage")


def verdict(result, results):
    """Return "trained", or what went wrong. This library's loss is held to that of the first peer that ran."""
    if "failure" in result:
        return result["failure"]
    if not result["loss"] < result["first_loss"]:
        return "the loss did not fall"
    peers = [peer for peer in results if not is_ours(peer) and "failure" not in peer]
    if is_ours(result) and peers:
        peer = peers[0]
        # The systems round differently in bf16, so the tolerance grows with how far the loss has fallen.
        tolerance = 0.01 + 0.1 * abs(peer["first_loss"] - peer["loss"])
        if not abs(result["loss"] - peer["loss"]) <= tolerance:
            return f"the loss differs from {peer['system']}'s"
    return "trained"


def row_of(result, results):
    row = [result["system"], verdict(result, results)]
    if "failure" in result:
        return row
    ddp_ms = next((peer.get("step_ms") for peer in results if peer["system"] == "ddp"), None)
    return [
        *row,
        f"{result['step_ms']:,.1f}",
        f"{result['step_ms'] / ddp_ms:.2f}" if ddp_ms else "",
        f"{result['tokens_per_second']:,.0f}",
        f"{result['peak_bytes'] / 2**30:.2f}",
        f"{result['first_loss']:.3f} to {result['loss']:.3f}",
    ]


def print_report(conditions, rows):
    for heading, text in conditions.items():
        print(f"- {heading}: {text}")
    print()
    alignment = ["---", "---"] + ["--:"] * (len(COLUMNS) - 2)
    for row in (COLUMNS, alignment, *rows):
        padding = [""] * (len(COLUMNS) - len(row))
        print("|", " | ".join([*row, *padding]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=llama.SIZES, help="the benchmark's model (default: one that fits)")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for everything (default: 7.5)")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")

    start = time.monotonic()
    seconds = 60 * args.minutes
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    size = args.size or size_that_fits(min(gpu.total_memory for gpu in gpus))
    options = llama.parse(["--size", size, "--sequence", str(32 if size == "tiny" else SEQUENCE)])
    conditions = llama.conditions(options)

    tests_passed, rows = run_tests(["-m", "gpu"], SHARE_OF_TESTS * seconds)
    results = run_benchmark(options, start + seconds)
    rows += [row_of(result, results) for result in results]
    works = tests_passed and all(verdict(result, results) == "trained" for result in results if is_ours(result))

    answer = "it works" if works else "NOT all checks passed"
    heading = {"Result": f"{answer}, after {time.monotonic() - start:.0f} s", "Benchmark": conditions.pop("Command")}
    print_report(heading | conditions, rows)
    return 0 if works else 1


if __name__ == "__main__":
    sys.exit(main())
