"""Fine-tune a pretrained language model in fp32, bf16 and fp16 on the same batches, and plot the three loss curves.

    python examples/benchmarks/precision.py --output precision.png

The text is the documentation that ships with Python, and the runs make several passes over a few batches of it. Dropout
is off, so precision is the only difference between them. A step that fp16 skips for overflow is tried again on the
same batch, at the lower loss scale. Needs transformers.

Most CPUs multiply 16-bit matrices ten times slower than fp32 ones. So on a CPU each such product is summed in fp32 and
rounded to 16 bits once, as a GPU does it. Weights, activations and gradients are 16-bit all the same.
"""

import argparse
import contextlib
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import workload
from ignite.engine import Engine, Events
from matplotlib.figure import Figure
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import ignite_zero as zero

STYLES = {"fp32": ("#555555", "-"), "bf16": ("#0072b2", "--"), "fp16": ("#d55e00", ":")}


class QuickProducts(TorchDispatchMode):
    """Computes each product of 16-bit matrices in fp32, and rounds the result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def batches(options):
    """Return this rank's batch for each step."""
    ids = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, options.tokens, options.tokens)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    own_rows = rows[order][dist.get_rank() :: dist.get_world_size()]
    own_rows = own_rows[: options.batches]
    return [own_rows[step % len(own_rows)][None] for step in range(options.steps)]


def fine_tune(precision, options):
    """Return this rank's loss at each step, and how many steps were skipped for overflow."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    settings = {"stage": 3, "precision": None if precision == "fp32" else precision, "max_grad_norm": 1.0}
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=options.lr), **settings)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    data = batches(options)
    losses = []

    def loss(engine, _):
        ids = data[len(losses)].to(device)
        return model(input_ids=ids, labels=ids).loss

    trainer = Engine(loss)
    zero.ZeroUpdate(optimizer).attach(trainer)

    @trainer.on(zero.ZeroEvents.STEP_COMPLETED)
    def note_loss():
        losses.append(float(trainer.state.output))

    @trainer.on(Events.ITERATION_COMPLETED)
    def stop_after_last_step():
        if len(losses) == options.steps:
            trainer.terminate()

    with QuickProducts() if device == "cpu" and precision != "fp32" else contextlib.nullcontext():
        trainer.run(range(100 + 2 * options.steps))  # with room for skipped steps
    return losses, trainer.state.iteration - len(losses)


def plot(curves, options):
    figure = Figure(figsize=(8, 5), layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    steps = range(1, options.steps + 1)
    for precision, curve in curves.items():
        color, dashes = STYLES[precision]
        losses.plot(steps, curve, dashes, color=color, label=precision)
        gaps.plot(steps, [ours - exact for ours, exact in zip(curve, curves["fp32"])], dashes, color=color)
    title = (
        f"{options.model}, stage 3, {options.ranks} x {options.tokens} tokens a step, {options.batches} steps a pass"
    )
    losses.set(title=title, ylabel="training loss")
    gaps.set(xlabel="step", ylabel="loss minus fp32's")
    losses.legend()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", type=Path, default=Path("precision.png"))
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="for each rank and step")
    parser.add_argument("--batches", type=int, default=10, help="in one pass")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    curves = {}
    for precision in STYLES:
        results = workload.launch(fine_tune, options.ranks, precision, options, backend=backend)
        losses_by_rank, skipped_by_rank = zip(*results)
        curve = [statistics.mean(losses) for losses in zip(*losses_by_rank)]
        curves[precision] = curve
        gaps = [abs(ours - exact) for ours, exact in zip(curve, curves["fp32"])]
        print(
            f"{precision}: mean loss {statistics.mean(curve[:10]):.3f} over the first ten steps and "
            f"{statistics.mean(curve[-10:]):.3f} over the last ten; from fp32 by {statistics.mean(gaps):.4f} on "
            f"average and {max(gaps):.4f} at most; {skipped_by_rank[0]} steps skipped",
            flush=True,
        )
    plot(curves, options)


if __name__ == "__main__":
    main()
