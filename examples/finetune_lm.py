"""Fine-tune a pretrained language model on a text file. Run it again and it resumes.

    python examples/finetune_lm.py --text my_notes.txt
    torchrun --nproc-per-node 4 examples/finetune_lm.py --precision bf16 --offload cpu

It needs transformers and chardet. The checkpoint and the TensorBoard logs go to --output.
"""

import argparse
import contextlib
import hashlib
import json
import math
import os
import re
import resource
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import chardet
import ignite.distributed as idist
import numpy as np
import torch
import transformers
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver, TensorboardLogger
from ignite.metrics import Loss, RunningAverage
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import ignite_zero as zero

MAX_TEXT_BYTES = 200_000_000  # Every rank holds all the tokens.


def read_text(path, encoding=None):
    """Return the file's text, with Unix line ends. An encoding is taken from a byte-order mark, and never guessed."""
    with open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES
        raw = b"" if too_large else file.read(MAX_TEXT_BYTES + 1)
    if too_large or len(raw) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES // 10**6} MB, the limit here. Give a part of it.")
    # Five bytes hold the mark or the signature, and only encodings that have a mark may be named: nothing is guessed.
    found = chardet.detect(
        raw,
        max_bytes=5,
        include_encodings=["utf-8-sig", "utf-16", "utf-32"],
        no_match_encoding=None,
        empty_input_encoding=None,
        compat_names=False,
    )
    # Other signatures, such as "MZ", can also begin a text. Those files fail below if they are binary.
    kind = found["mime_type"].removeprefix("application/")
    if kind in ("pdf", "zip", "gzip"):
        raise ValueError(f"{path} is a {kind.upper()} file, not plain text. Extract or export its text first.")
    if raw.startswith(b"{\\rtf"):  # chardet takes RTF for plain text.
        raise ValueError(f"{path} is rich text. Save it as plain text first.")
    encoding = found["encoding"] or encoding or "utf-8"
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding. Give one such as cp1252.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        line = len(f"{before}.".splitlines())  # The dot stands for the bad byte, which may start a line.
        raise ValueError(
            f"{path} is not {encoding} text: line {line} has the byte 0x{error.object[error.start]:02x}. Save it as "
            "UTF-8, or name its encoding, as in --encoding cp1252 for Western European text from Windows."
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{path} has zero bytes in it, so it is not plain {encoding} text. If it is UTF-16 without a byte-order "
            "mark, pass --encoding utf-16-le or utf-16-be."
        )
    text = re.sub(r"\r+\n|\r", "\n", text)
    text = text.replace("\ufeff", "")  # Files that were joined have a byte-order mark each.
    text = text.rstrip("\x1a")  # DOS's end-of-file mark
    return unicodedata.normalize("NFC", text)


def load_blocks(args):
    """Return the text as rows of tokens: those to train on, and those from its end to validate on."""
    text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    try:
        positions = getattr(transformers.AutoConfig.from_pretrained(args.model), "max_position_embeddings", math.inf)
    except (OSError, ValueError) as error:
        raise ValueError(f"--model {args.model} did not load, as a folder or a Hugging Face name. {error}") from None
    if not 2 <= args.sequence_length <= positions:
        raise ValueError(f"--sequence-length must be from 2 to {positions}, the most that {args.model} reads.")
    # A marker such as <|endoftext|> in the file is text like any other.
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, split_special_tokens=True)
    # A tokenizer needs far more memory than its text, so it gets about 100,000 characters at a time, up to a line end.
    pieces = re.findall(r".{1,100000}[^\n]{0,10000}", text, re.DOTALL)
    ids = [np.int32(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids) for piece in pieces]
    tokens = np.concatenate(ids or [np.int32([])])
    count = len(tokens) // args.sequence_length
    if count < args.ranks + 1:
        raise ValueError(
            f"The text has {len(tokens)} tokens, and {(args.ranks + 1) * args.sequence_length} are needed: a row for "
            "each rank and one to validate on. Give a longer text, or lower --sequence-length."
        )
    blocks = tokens[: count * args.sequence_length].reshape(count, -1)
    held_out = max(1, min(args.validation_rows, count // 10, count - args.ranks))
    return blocks[:-held_out], blocks[-held_out:]


def claim_output(args, train, validation):
    """Refuse to resume another run's checkpoint, whose perplexity and place in the text would mean nothing here."""
    digest = hashlib.sha256(train.tobytes() + b"|" + validation.tobytes()).hexdigest()
    run = {"--model": args.model, "--sequence-length": args.sequence_length, "--text or --validation-rows": digest}
    record = args.output / "run.json"
    if record.exists() and any(args.output.glob("*.pt")):
        earlier = json.loads(record.read_text())
        changed = [name for name in run if earlier.get(name) != run[name]]
        if changed:
            raise ValueError(f"{args.output} holds a run with another {changed[0]}. Choose another --output.")
    elif int(os.environ.get("RANK", 0)) == 0:
        args.output.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(run))


def zero_config(args):
    return zero.ZeroConfig(
        stage=args.stage or "auto",
        recompute="auto",
        precision=args.precision,
        max_grad_norm=1.0,
        offload_optimizer=args.offload,
        offload_params=None if args.stage in (1, 2) else args.offload,
        offload_dir=args.output / "offload" if args.offload in ("disk", "auto") else None,
    )


def make_perplexity(model, validation, batch_size):
    """Return a function that measures the perplexity. The ranks need not get equally many rows."""

    @torch.no_grad()
    def score(engine, batch):
        batch = batch.to(idist.device(), torch.long)
        return model.eval()(input_ids=batch, labels=batch, use_cache=False).loss, batch

    evaluator = Engine(score)
    Loss(lambda loss, batch: loss, skip_unrolling=True).attach(evaluator, "loss")
    loader = DataLoader(validation[idist.get_rank() :: idist.get_world_size()], batch_size)

    def perplexity():
        loss = evaluator.run(loader).metrics["loss"]
        return math.exp(min(loss, 700))  # A larger power would overflow.

    return perplexity


def training(local_rank, args, train, validation):
    rank = idist.get_rank()
    device = idist.device()
    config = zero_config(args)
    torch.set_num_threads(max(1, torch.get_num_threads() // idist.get_nproc_per_node()))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.nullcontext() if args.stage in (1, 2) else zero.Init(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=args.lr), config)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 5))
    perplexity = make_perplexity(model, validation, args.batch_size)
    torch.manual_seed(rank)

    def loss(engine, batch):
        batch = batch.to(device, torch.long)
        return model.train()(input_ids=batch, labels=batch, use_cache=False).loss

    trainer = Engine(loss)
    state = trainer.state
    zero.ZeroUpdate(optimizer, args.accumulation_steps).attach(trainer)
    RunningAverage(output_transform=float, alpha=0.8).attach(trainer, "loss")
    sampler = DistributedSampler(train, idist.get_world_size(), rank, drop_last=True)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(state.epoch))
    trainer.add_event_handler(zero.ZeroEvents.STEP_COMPLETED, lambda: warm_up.step())
    trainer.add_event_handler(zero.ZeroEvents.STEP_COMPLETED(once=args.steps), lambda: trainer.terminate())

    now_and_then = zero.ZeroEvents.STEP_COMPLETED(lambda _, step: step % args.save_every == 0 or step == args.steps)
    trainer.add_event_handler(now_and_then, lambda: setattr(state, "perplexity", perplexity()))
    trainer.state_dict_user_keys.extend(["perplexity", "first_perplexity"])
    to_save = {"model": model, "optimizer": optimizer, "warm_up": warm_up, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, DiskSaver(args.output, require_empty=False))
    trainer.add_event_handler(now_and_then, checkpoint)

    path = checkpoint.resume()
    if not path:
        state.first_perplexity = perplexity()
        state.perplexity = state.first_perplexity
    elif rank == 0:
        print(f"resumed from {path} at step {state.zero_steps}", flush=True)
    if state.zero_steps < args.steps:
        with progress_and_logs(trainer, optimizer, args, now_and_then) if rank == 0 else contextlib.nullcontext():
            trainer.run(DataLoader(train, args.batch_size, sampler=sampler), max_epochs=10**6)
    elif rank == 0:
        print("nothing is left to do: raise --steps to train on")
    report(model, state)
    optimizer.destroy(keep_weights=False)


@contextlib.contextmanager
def progress_and_logs(trainer, optimizer, args, after_validation):
    """Show a progress bar and write TensorBoard's logs while the block runs."""
    state = trainer.state
    each_step = zero.ZeroEvents.STEP_COMPLETED
    bar = tqdm(total=args.steps, initial=state.zero_steps, unit="step")
    with bar, TensorboardLogger(log_dir=args.output / "tensorboard", purge_step=state.zero_steps + 1) as logger:
        logger.writer.add_scalar("validation/perplexity", state.perplexity, state.zero_steps)
        logger.attach_output_handler(trainer, after_validation, tag="validation", state_attributes=["perplexity"])
        logger.attach_output_handler(trainer, each_step, tag="training", output_transform=lambda loss: {"loss": loss})
        logger.attach_opt_params_handler(trainer, each_step, optimizer=optimizer)
        logger.attach(trainer, zero.ZeroStatsHandler(optimizer), each_step)

        @trainer.on(Events.ITERATION_COMPLETED)
        def show():
            bar.set_postfix(loss=state.metrics["loss"], perplexity=state.perplexity, refresh=False)
            bar.update(state.zero_steps - bar.n)

        yield


def report(model, state):
    """Print the perplexity and each rank's peak memory. Every rank calls this."""
    stats = zero.memory_stats(model)
    peaks = {tier: stats[tier]["total"]["peak"] for tier in ("device", "host", "disk")}
    held = ", ".join(f"{size / 2**20:,.1f} MiB on {tier}" for tier, size in peaks.items() if size)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    lines = idist.all_gather(f"rank {idist.get_rank()}: model state peaked at {held}, process at {resident:,.0f} MiB")
    if idist.get_rank() == 0:
        print(f"perplexity: {state.first_perplexity:.2f} before, {state.perplexity:.2f} after {state.zero_steps} steps")
        print(lines if isinstance(lines, str) else "\n".join(lines))


def positive(kind):
    """Return an argparse type for a finite ``int`` or ``float`` above 0."""

    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number above 0")
        return kind(text)

    return number


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(name, default, text, **more):
        more.setdefault("type", positive(type(default)) if isinstance(default, int | float) else str)
        parser.add_argument(name, default=default, help=text + (f" (default: {default})" if default else ""), **more)

    add("--model", "distilbert/distilgpt2", "a causal language model: its Hugging Face name, or a folder")
    add("--text", None, "a plain text file of at most 200 MB; by default the help text that ships with Python")
    add("--encoding", None, "the text's encoding, if it is not UTF-8 and has no byte-order mark")
    add("--output", Path("runs/finetune_lm"), "the folder for the checkpoint and the logs", type=Path)
    add("--steps", 45, "optimizer steps in all, those before a resume included")
    add("--save-every", 15, "steps between validations, each followed by a checkpoint")
    add("--batch-size", 2, "rows in a rank's micro-batch")
    add("--accumulation-steps", 1, "micro-batches in a step")
    add("--sequence-length", 128, "tokens in a row")
    add("--validation-rows", 16, "rows held out from the end of the text, but at most a tenth of it")
    add("--lr", 1e-4, "the learning rate of AdamW")
    add("--ranks", min(2, torch.cuda.device_count()) or 2, "processes to start; torchrun chooses its own number")
    add("--stage", None, "in place of the automatic choice of what is sharded", type=int, choices=(1, 2, 3))
    add("--precision", None, "16-bit weights and compute; by default fp32", choices=("bf16", "fp16"))
    add("--offload", None, "where optimizer state lives, and weights at stage 3", choices=("cpu", "disk", "auto"))
    return parser


def main():
    args = make_parser().parse_args()
    launched = "WORLD_SIZE" in os.environ  # by torchrun
    if launched:
        args.ranks = int(os.environ["WORLD_SIZE"])
    try:
        if not launched and 0 < torch.cuda.device_count() < args.ranks:
            raise ValueError(f"--ranks {args.ranks} needs a GPU each, and there are {torch.cuda.device_count()}.")
        if args.encoding and not args.text:
            raise ValueError("--encoding describes a file. Give one with --text.")
        train, validation = load_blocks(args)
        claim_output(args, train, validation)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend=backend, nproc_per_node=None if launched else args.ranks) as parallel:
        parallel.run(training, args, train, validation)


if __name__ == "__main__":
    main()
