"""What the benchmarks share: one model, its batches, memory readings and a way to start ranks. Linux only."""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 8192
HEAD_WIDTH = 64
SEQUENCE = 128


class Layer(nn.Module):
    """Causal self-attention and a feed-forward network, each with a norm before it and a residual around it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_norm = nn.LayerNorm(width)
        self.feed_in = nn.Linear(width, 4 * width)
        self.feed_out = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(hidden))
        heads = projected.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_out(functional.gelu(self.feed_in(self.feed_norm(hidden))))


class Transformer(nn.Module):
    """A decoder of about ``12 * width**2 * depth`` parameters plus two embeddings: 69M by default."""

    def __init__(self, width: int = 768, depth: int = 8) -> None:
        super().__init__()
        if width < 1 or width % HEAD_WIDTH:
            raise ValueError(f"width={width} is not allowed. Give a multiple of {HEAD_WIDTH}.")
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList([Layer(width) for _ in range(depth)])
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.final_norm(hidden))


def count_parameters(width: int, depth: int) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Transformer(width, depth).parameters())


def loss_of(model: Callable[..., Tensor], step: int, rank: int, tokens: int, device: Any = "cpu") -> Tensor:
    """Return the next-token loss on ``tokens`` random tokens, which depend only on ``step`` and ``rank``."""
    rows = max(1, tokens // SEQUENCE)
    columns = min(tokens, SEQUENCE)
    # Few distinct tokens, so that the loss falls within a few steps and tells right training from wrong.
    text = torch.randint(64, (rows, columns + 1), generator=torch.Generator().manual_seed(step * 4096 + rank))
    text = text.to(device, non_blocking=True)
    return functional.cross_entropy(model(text[:, :-1]).float().flatten(end_dim=1), text[:, 1:].flatten())


def train_step(model: nn.Module, optimizer: Any, step: int, tokens: int, device: Any = "cpu") -> Tensor:
    """Make one update on this rank's batch, and return the loss, detached."""
    loss = loss_of(model, step, dist.get_rank() if dist.is_initialized() else 0, tokens, device)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def _kernel_figure(file: str, name: str) -> int:
    """Return in bytes a figure that a file in /proc/self gives in kB."""
    match = re.search(rf"^{name}:\s+(\d+) kB", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def _charged_to_others() -> int:
    """Return this process's shared memory beyond an even split. Each process that maps a page counts all of it."""
    return _kernel_figure("status", "RssShmem") - _kernel_figure("smaps_rollup", "Pss_Shmem")


def resident_bytes() -> int:
    """Return this process's resident memory now."""
    return _kernel_figure("status", "VmRSS") - _charged_to_others()


def peak_resident_bytes() -> int:
    """Return the most resident memory since the process started, or since ``reset_peak``."""
    return _kernel_figure("status", "VmHWM") - _charged_to_others()


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")  # the kernel's code for resetting the peak


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _rank_main(place: dict[str, str], backend: str, pipe: Connection, function: Callable[..., Any], args: Any) -> None:
    os.environ.update(place)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(place["WORLD_SIZE"])))
    if backend == "nccl":
        torch.cuda.set_device(int(place["LOCAL_RANK"]))
    dist.init_process_group(backend)
    pipe.send(function(*args))
    dist.destroy_process_group()


class Launch:
    """Starts ``function(*args)`` in ``ranks`` fresh processes that form a process group on loopback."""

    def __init__(
        self, function: Callable[..., Any], ranks: int, *args: Any, backend: str = "gloo", start: str = "spawn"
    ) -> None:
        context: Any = multiprocessing.get_context(start)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            place = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(target=_rank_main, args=(place, backend, theirs, function, args))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def receive(self, pipes: list[Connection], seconds: float = math.inf) -> list[Any]:
        """Return one message from each of ``pipes``. Raise as soon as a rank fails, where a plain read would hang."""
        messages: dict[Connection, Any] = {}
        deadline = time.monotonic() + seconds
        while len(messages) < len(pipes):
            if time.monotonic() > deadline:
                raise TimeoutError("The ranks ran out of time.")
            for pipe in wait([pipe for pipe in pipes if pipe not in messages], timeout=0.2):
                try:
                    messages[pipe] = pipe.recv()
                except EOFError:
                    raise ChildProcessError("A rank ended without a result; its error, if any, is above.") from None
            for rank, process in enumerate(self._processes):
                if process.exitcode and len(messages) < len(pipes):
                    raise ChildProcessError(f"Rank {rank} ended with exit code {process.exitcode}.")
        return [messages[pipe] for pipe in pipes]

    def results(self, seconds: float = math.inf) -> list[Any]:
        """Return what ``function`` has returned, by rank."""
        results = self.receive(self._pipes, seconds)
        for process in self._processes:
            process.join(30)
        return results

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def launch(function: Callable[..., Any], ranks: int, *args: Any, backend: str = "gloo") -> list[Any]:
    """Run a module-level function on ``ranks`` fresh processes and return its results by rank."""
    with Launch(function, ranks, *args, backend=backend) as job:
        return job.results()
