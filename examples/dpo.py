"""Teach a pretrained model to answer politely, by direct preference optimization against a frozen copy of itself.

    python examples/dpo.py

A step has four forwards: two of the policy, which train, and two of the reference under no_grad. Both models are
sharded, and the weights that each has gathered at any moment stay under --max-live-parameters. It needs transformers.
"""

import argparse
import itertools
import os
import random
import sys

import ignite.distributed as idist
import torch
import torch.nn.functional as F
import transformers
from ignite.engine import Engine, Events
from ignite.metrics import Average
from torch.nn.utils.rnn import pad_sequence

import ignite_zero as zero

TASKS = ["fix my bike", "read this letter", "water the plants", "find my keys", "carry this box", "check my sums"]
TASKS += ["open the window", "book a table", "walk the dog", "print the report", "call a taxi", "explain the rules"]
POLITE = ["Of course, I would be glad to help.", "Certainly, give me a moment.", "Yes, with pleasure."]
RUDE = ["No. Do it yourself.", "Stop bothering me.", "That is not my problem."]


def make_pairs(tasks):
    """Return (prompt, chosen, rejected) for every task and every two answers, shuffled."""
    pairs = []
    for task, chosen, rejected in itertools.product(tasks, POLITE, RUDE):
        pairs.append((f"Q: Could you {task}?\nA:", chosen, rejected))
    return random.Random(0).sample(pairs, len(pairs))


def encode(tokenizer, prompts, answers):
    """Return rows of tokens, and which of them are the answer. The padding is on the right, where no token looks."""
    rows = []
    is_answer = []
    for prompt, answer in zip(prompts, answers):
        prompt_ids = tokenizer(prompt).input_ids
        answer_ids = tokenizer(" " + answer, add_special_tokens=False).input_ids
        row = torch.tensor(prompt_ids + answer_ids)
        rows.append(row)
        is_answer.append(torch.arange(len(row)) >= len(prompt_ids))
    device = idist.device()
    return pad_sequence(rows, batch_first=True).to(device), pad_sequence(is_answer, batch_first=True).to(device)


def log_probability(model, tokens, is_answer):
    """Return the log-probability of each row's answer."""
    logits = model(input_ids=tokens, use_cache=False).logits[:, :-1].float()
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view(len(tokens), -1)
    return -(losses * is_answer[:, 1:]).sum(1)


def own_batches(pairs, size):
    """Return this rank's share of the pairs, in batches."""
    share = pairs[idist.get_rank() :: idist.get_world_size()]
    return [share[start : start + size] for start in range(0, len(share), size)]


def say(text):
    if idist.get_rank() == 0:
        print(text, flush=True)


def training(local_rank, args):
    torch.set_num_threads(max(1, torch.get_num_threads() // idist.get_nproc_per_node()))
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    config = zero.ZeroConfig(stage="auto", recompute="auto", max_live_parameters=args.max_live_parameters)

    def load():
        with zero.Init(config):
            return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()

    policy = load()
    reference = zero.shard(load().requires_grad_(False))
    optimizer = zero.ZeroOptimizer(policy, torch.optim.AdamW(policy.parameters(), lr=args.lr), max_grad_norm=1.0)

    def margin(batch):
        """Return how much more than the reference the policy favours the chosen answer over the rejected one."""
        prompts, chosen_answers, rejected_answers = zip(*batch)
        chosen = encode(tokenizer, prompts, chosen_answers)
        rejected = encode(tokenizer, prompts, rejected_answers)
        with torch.no_grad():
            baseline = log_probability(reference, *chosen) - log_probability(reference, *rejected)
        return log_probability(policy, *chosen) - log_probability(policy, *rejected) - baseline

    trainer = Engine(lambda engine, batch: -F.logsigmoid(args.beta * margin(batch)).mean())
    zero.ZeroUpdate(optimizer).attach(trainer)

    @trainer.on(Events.ITERATION_COMPLETED)
    def show():
        say(f"step {trainer.state.iteration}: loss {trainer.state.output:.4f}")

    trainer.run(itertools.cycle(own_batches(make_pairs(TASKS[2:]), args.batch_size)), epoch_length=args.steps)

    @torch.no_grad()
    def evaluate(engine, batch):
        return margin(batch)[:, None]

    evaluator = Engine(evaluate)
    Average().attach(evaluator, "margin")
    held_out = evaluator.run(own_batches(make_pairs(TASKS[:2]), args.batch_size)).metrics["margin"]
    say(f"on unseen prompts the polite answer gained {float(held_out):.2f} nats on the rude one")
    for name, model in {"policy": policy, "reference": reference}.items():
        peak = zero.memory_stats(model)["gathered_parameters"]["peak"]
        say(f"{name}: peak gathered weights {peak:,} of {model.num_parameters():,} parameters")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2, help="pairs on each rank")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--beta", type=float, default=0.1, help="how firmly the policy is held to the reference")
    parser.add_argument("--max-live-parameters", type=int, help="a limit on each model's gathered weights")
    parser.add_argument("--ranks", type=int, default=min(2, torch.cuda.device_count()) or 2, help="without torchrun")
    args = parser.parse_args()
    for name, value in vars(args).items():
        if isinstance(value, int | float) and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    try:
        transformers.AutoConfig.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: --model {args.model} did not load, as a folder or a Hugging Face name. {error}")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend=backend, nproc_per_node=None if "WORLD_SIZE" in os.environ else args.ranks) as parallel:
        parallel.run(training, args)


if __name__ == "__main__":
    main()
