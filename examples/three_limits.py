"""Train one model under three limits on memory, with no other change, and print the three plans and their losses.

    python examples/three_limits.py
    python examples/three_limits.py --model HuggingFaceTB/SmolLM2-135M-Instruct

It runs on two CPU ranks, where ``host_memory`` stands for the size of a card and a folder for the host. On GPUs no
limit is needed, since ``stage="auto"`` measures them.
"""

import argparse
import tempfile

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from transformers import AutoModelForCausalLM

import ignite_zero as zero

STATE_BYTES = 16  # for each parameter: its weight, its gradient and AdamW's two moments, in fp32
LIMITS = {"roomy": 4.0, "tight": 1.0, "too small for the state": 0.45}  # multiples of the whole model's state


def train(args: argparse.Namespace, limit: float, folder: str) -> tuple[list[float], str]:
    """Return this rank's losses, and the library's account of the run."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    vocabulary = model.config.vocab_size
    memory = int(limit * STATE_BYTES * model.num_parameters())

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer = zero.ZeroOptimizer(
        model, optimizer, stage="auto", recompute="auto", host_memory=memory, offload_dir=folder, device="cpu"
    )

    torch.manual_seed(1 + idist.get_rank())
    batches = [torch.randint(vocabulary, (args.batch_size, args.length))] * args.steps
    trainer = Engine(lambda engine, tokens: model(tokens, labels=tokens).loss)
    zero.ZeroUpdate(optimizer).attach(trainer)
    losses = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(float(trainer.state.output)))
    trainer.run(batches)

    explanation = zero.explain(model)
    optimizer.destroy(keep_weights=False)
    return losses, explanation


def main(local_rank: int, args: argparse.Namespace) -> None:
    losses = {}
    for name, limit in LIMITS.items():
        with tempfile.TemporaryDirectory() as folder:
            losses[name], explanation = train(args, limit, folder)
        if idist.get_rank() == 0:
            print(f"=== {name}\n{explanation}\n")
    if idist.get_rank() == 0:
        for name, values in losses.items():
            print(f"{name:>24}: {' '.join(f'{value:.6f}' for value in values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    with idist.Parallel(backend="gloo", nproc_per_node=2) as parallel:
        parallel.run(main, parser.parse_args())
