"""Teach a small language model by REINFORCE to write even tokens. Each rank generates answers of its own lengths.

torchrun --nproc-per-node 2 examples/recipes/on_policy.py
"""

from pathlib import Path

import ignite.distributed as idist
import torch
import transformers
from ignite.engine import Engine, Events

import ignite_zero as zero

PADDING = 0
END = 1
VOCABULARY = 8
PROMPT_LENGTH = 3


def make_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PADDING, "eos_token_id": END}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens))


def training(local_rank, output):
    rank = idist.get_rank()
    device = idist.device()
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    all_prompts = torch.randint(END + 1, VOCABULARY, (24 * idist.get_world_size(), PROMPT_LENGTH))
    loader = idist.auto_dataloader(all_prompts, batch_size=4 * idist.get_world_size())

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    # Under DDP: model = idist.auto_model(model)
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=3)

    policy = getattr(model, "module", model)
    torch.manual_seed(1 + rank)

    def step(engine, prompts):
        model.eval()
        texts = policy.generate(prompts.to(device), do_sample=True, max_new_tokens=16, suppress_tokens=[PADDING])
        answers = texts[:, PROMPT_LENGTH:]
        written = answers != PADDING
        rewards = (written & (answers % 2 == 0)).sum(dim=1) / written.sum(dim=1)
        baseline = idist.all_reduce(rewards.mean()) / idist.get_world_size()

        model.train()
        logits = model(input_ids=texts, use_cache=False).logits[:, PROMPT_LENGTH - 1 : -1]
        log_probabilities = logits.log_softmax(dim=-1).gather(-1, answers[..., None]).squeeze(-1)
        loss = -((rewards - baseline) * (log_probabilities * written).sum(dim=1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return baseline.item()

    trainer = Engine(step)

    @trainer.on(Events.ITERATION_COMPLETED)
    def report():
        if rank == 0:
            print(f"step {trainer.state.iteration}: mean reward {trainer.state.output:.3f}")

    trainer.run(loader)
    if rank == 0:
        torch.save(policy.state_dict(), output / "policy.pt")
    idist.barrier()


if __name__ == "__main__":
    with idist.Parallel(backend="nccl" if torch.cuda.is_available() else "gloo") as parallel:
        parallel.run(training, Path("runs/on_policy"))
