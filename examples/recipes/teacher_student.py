"""Learn from few labels with a mean teacher: a moving average of the student, which labels the other samples.

torchrun --nproc-per-node 2 examples/recipes/teacher_student.py
"""

import copy
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import ignite_zero as zero

UNLABELLED = -100
DECAY = 0.8


def make_samples(count):
    inputs = torch.randn(count, 16)
    return inputs, inputs[:, :4].argmax(dim=1)


def training(local_rank, output):
    rank = idist.get_rank()
    device = idist.device()
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    inputs, labels = make_samples(512)
    labels[torch.rand(512) < 0.5] = UNLABELLED
    loader = idist.auto_dataloader(TensorDataset(inputs, labels), batch_size=64)
    test_inputs, test_labels = make_samples(256)

    student = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
    teacher = copy.deepcopy(student).requires_grad_(False)
    # Under DDP: teacher.to(device)
    zero.shard(teacher, stage=3)

    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2)
    # Under DDP: student = idist.auto_model(student)
    optimizer = zero.ZeroOptimizer(student, optimizer, stage=3)

    torch.manual_seed(1 + rank)

    def step(engine, batch):
        inputs = batch[0].to(device)
        labels = batch[1].to(device)
        with torch.no_grad():
            targets = teacher(inputs).softmax(dim=1)
        logits = student(inputs + 0.1 * torch.randn_like(inputs))
        supervised = functional.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum") / len(labels)
        consistency = functional.mse_loss(logits.softmax(dim=1), targets)
        optimizer.zero_grad()
        (supervised + consistency).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()

    trainer = Engine(step)

    @trainer.on(Events.ITERATION_COMPLETED)
    @torch.no_grad()
    def update_teacher():
        for average, weight in zip(teacher.parameters(), student.parameters()):
            average.mul_(DECAY).add_(weight, alpha=1 - DECAY)

    @trainer.on(Events.EPOCH_COMPLETED)
    @torch.no_grad()
    def test_on_rank_0():
        if rank == 0:
            accuracy = (teacher(test_inputs.to(device)).argmax(dim=1).cpu() == test_labels).float().mean()
            print(f"epoch {trainer.state.epoch}: the teacher's accuracy is {accuracy:.3f}")
        idist.barrier()

    trainer.run(loader, max_epochs=3)
    if rank == 0:
        torch.save(teacher.state_dict(), output / "teacher.pt")
        torch.save(getattr(student, "module", student).state_dict(), output / "student.pt")
    idist.barrier()


if __name__ == "__main__":
    with idist.Parallel(backend="nccl" if torch.cuda.is_available() else "gloo") as parallel:
        parallel.run(training, Path("runs/teacher_student"))
