"""Train one model under three limits on memory, with no other change, and print the three plans and their losses.

    python examples/three_limits.py

It runs on two CPU ranks, where ``device_memory`` stands for the size of a card. On GPUs no limit is needed, since
``stage="auto"`` measures them. It needs transformers.
"""

import argparse

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from transformers import AutoModelForImageClassification

import ignite_zero as zero

RANKS = 2
CLASSES = 10
STATE_BYTES = 16  # for each parameter: its weight, its gradient and AdamW's two moments, in fp32
LIMITS = {"roomy": 16.0, "tight": 1.5, "too small for the state": 0.8}  # multiples of a rank's share of the state


def train(args, limit):
    """Return this rank's losses, and the library's account of the run."""
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(args.model, num_labels=CLASSES).train()
    card = int(limit * STATE_BYTES * model.num_parameters() / RANKS)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    optimizer = zero.ZeroOptimizer(model, optimizer, stage="auto", recompute="auto", device_memory=card, device="cpu")

    torch.manual_seed(1 + idist.get_rank())
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size)
    labels = torch.randint(CLASSES, (args.batch_size,))
    trainer = Engine(lambda engine, _: model(images, labels=labels).loss)
    zero.ZeroUpdate(optimizer).attach(trainer)
    losses = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(float(trainer.state.output)))
    trainer.run(range(args.steps))

    explanation = zero.explain(model)
    optimizer.destroy(keep_weights=False)
    return losses, explanation


def main(local_rank, args):
    losses = {}
    for name, limit in LIMITS.items():
        losses[name], explanation = train(args, limit)
        if idist.get_rank() == 0:
            print(f"=== {name}\n{explanation}\n")
    if idist.get_rank() == 0:
        for name, values in losses.items():
            print(f"{name:>24}: {' '.join(f'{value:.6f}' for value in values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--image-size", type=int, default=140)
    with idist.Parallel(backend="gloo", nproc_per_node=RANKS) as parallel:
        parallel.run(main, parser.parse_args())
