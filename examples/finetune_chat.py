"""Fine-tune a chat model on a JSONL file, in full or with LoRA or QLoRA. Run it again and it resumes.

    python examples/finetune_chat.py chats.jsonl --method qlora

Each line is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}, and the loss
is on the answers only. transformers opens the result, which is OUTPUT/model. It needs the `examples` extra.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import ignite.distributed as idist
import peft
import torch
import transformers
from ignite.engine import Engine, Events
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import ignite_zero as zero

MAX_BYTES = 200_000_000  # Every rank holds all the tokens.
IGNORED = -100


def encode(line, tokenizer, max_length):
    """A chat's tokens, and the same as labels with all but the answers ignored."""
    record = json.loads(line.decode("utf-8-sig"))
    messages = record.get("messages") if isinstance(record, dict) else None
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError('it needs "messages", a list of objects')
    for message in messages:
        if message.get("role") not in ("system", "user", "assistant") or not isinstance(message.get("content"), str):
            raise ValueError('each message needs a "role" of system, user or assistant, and text as its "content"')
        if marker := next((each for each in tokenizer.all_special_tokens if each in message["content"]), None):
            raise ValueError(f"the model would take the {marker} in its text for a control token, so reword that")
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant" and index]
    if not answers:
        raise ValueError("it has no answer of the assistant's to train on")

    def render(count, **options):
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)

    text = render(len(messages))
    spans = [(render(index, add_generation_prompt=True), render(index + 1)) for index in answers]
    if not all(text.startswith(prefix) for span in spans for prefix in span):
        raise ValueError("this model's chat template rewrites earlier turns, so give one answer to a line")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if len(encoded.input_ids) > max_length:
        raise ValueError(f"it has {len(encoded.input_ids)} tokens, so shorten it or raise --max-length")
    counted = [any(len(start) < end <= len(stop) for start, stop in spans) for _, end in encoded.offset_mapping]
    tokens = torch.tensor(encoded.input_ids)
    return tokens, tokens.where(torch.tensor(counted), IGNORED)


def read_chats(path, tokenizer, max_length):
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit here. Give a part of it.")
    chats = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                chats.append(encode(line, tokenizer, max_length))
        except UnicodeError:
            raise ValueError(f"{path}, line {number}: it is not UTF-8 text. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: it is not JSON ({error.msg}, column {error.colno}).") from None
        except Exception as error:  # the chat template has errors of its own
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return chats


def collate(chats):
    """The padding is on the right, where a causal model does not look, so it needs no mask."""
    tokens, labels = zip(*chats)
    return pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED)


def load_base(args):
    dtype, options = torch.bfloat16 if args.bf16 else torch.float32, {}
    if args.method == "qlora":
        options["device_map"] = {"": idist.device()}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)


def training(local_rank, args, chats):
    torch.set_num_threads(max(1, torch.get_num_threads() // idist.get_nproc_per_node()))
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with zero.Init(precision="bf16" if args.bf16 else None, max_grad_norm=1.0):  # no rank ever holds the whole model
        model = load_base(args)
        if args.method != "full":
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = zero.ZeroOptimizer(
        model, torch.optim.AdamW(trained, args.lr or (2e-5 if args.method == "full" else 2e-4))
    )

    def loss(engine, batch):
        tokens, labels = (each.to(idist.device()) for each in batch)
        return model.train()(input_ids=tokens, labels=labels, use_cache=False).loss

    trainer = Engine(loss)
    state = trainer.state
    # Every answer token then counts alike, however the chats fall into batches and ranks.
    zero.ZeroUpdate(optimizer, args.accumulation_steps, loss_weight=lambda _: state.batch[1].ne(IGNORED).sum()).attach(
        trainer
    )
    sampler = DistributedSampler(chats, idist.get_world_size(), idist.get_rank())
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(state.epoch))

    @trainer.on(zero.ZeroEvents.STEP_COMPLETED)
    def report():
        if idist.get_rank() == 0:
            print(
                f"step {state.zero_steps}: loss {state.output:.3f}, gradient norm {optimizer.grad_norm:.3f}", flush=True
            )

    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(
        to_save, zero.ShardedSaver(args.output / args.method), trainable_only=args.method != "full"
    )
    checkpoint.attach(trainer, zero.ZeroEvents.STEP_COMPLETED(every=args.save_every) | Events.COMPLETED, signal.SIGTERM)
    if checkpoint.resume() and idist.get_rank() == 0:
        print(f"resumed at step {state.zero_steps}", flush=True)
    loader = DataLoader(chats, args.batch_size, sampler=sampler, collate_fn=collate)
    if state.iteration < args.epochs * len(loader):
        trainer.run(loader, max_epochs=args.epochs)
    if checkpoint.interrupted:
        return
    with torch.no_grad():
        probe = chats[0][0][None]
        logits = model.eval()(input_ids=probe.to(idist.device())).logits.float().cpu()
    optimizer.destroy(keep_weights=False)
    if idist.get_rank() == 0:
        gap = (export(args, checkpoint.last_checkpoint)(input_ids=probe).logits.float() - logits).abs().max()
        print(f"exported to {args.output / 'model'}; its logits are within {gap:.1e} of the trained model's")


def export(args, checkpoint):
    """Write OUTPUT/model, and open it again. An adapter is written to OUTPUT/adapter, and merged into its base."""
    folder, first = args.output / "model", args.output / ("model" if args.method == "full" else "adapter")
    command = ["export", checkpoint, first, "--like", args.model, "--force"]
    subprocess.run([sys.executable, "-m", "ignite_zero", *command], check=True)
    if args.method != "full":
        base = load_base(args).dequantize() if args.method == "qlora" else load_base(args)
        peft.PeftModel.from_pretrained(base.cpu(), first).merge_and_unload().save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(first).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path, help="a JSONL file in UTF-8, of at most 200 MB")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    parser.add_argument("--method", default="lora", choices=("full", "lora", "qlora"))
    parser.add_argument("--output", type=Path, default=Path("runs/finetune_chat"))
    parser.add_argument("--bf16", action="store_true", help="compute in 16 bits")
    parser.add_argument("--lr", type=float, help="by default 2e-5 in full, and 2e-4 for adapters")
    counts = {"epochs": 1, "batch-size": 2, "accumulation-steps": 1, "max-length": 2048, "save-every": 50}
    for name, default in (counts | {"ranks": torch.cuda.device_count() or 2}).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    args, launched = parser.parse_args(), "WORLD_SIZE" in os.environ
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        if not tokenizer.chat_template:
            raise ValueError(f"{args.model} has no chat template. Choose a chat model.")
        if not (chats := read_chats(args.chats, tokenizer, args.max_length)):
            raise ValueError(f"{args.chats} has no chats in it.")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend=backend, nproc_per_node=None if launched else args.ranks) as parallel:
        parallel.run(training, args, chats)


if __name__ == "__main__":
    main()
