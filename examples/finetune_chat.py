"""Fine-tune a chat model on a JSONL file, in full or with LoRA or QLoRA. Run it again and it resumes.

    python examples/finetune_chat.py chats.jsonl --method qlora

Each line is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}. The loss is
on the answers only, and an answer with "weight": 0 is left out of it. "tools", "tool_calls" and messages of the role
"tool" need a model whose chat template shows them.

transformers opens the result, which is OUTPUT/model. This program needs the `examples` extra.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import ignite.distributed as idist
import jinja2
import numpy as np
import peft
import torch
import transformers
from ignite.engine import Engine, Events
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import ignite_zero as zero

MAX_BYTES = 200_000_000  # Every rank holds all the tokens.
IGNORED = -100  # The label that transformers leaves out of the loss.
ROLES = ("system", "user", "assistant", "tool")
CHAT_FORM = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
# Other layouts of a chat, by the key that gives each away.
OTHER_FORMATS = {
    "conversations": 'a ShareGPT record, with "conversations"',
    "instruction": 'an Alpaca record, with "instruction"',
    "completion": 'a record of "prompt" and "completion"',
    "chosen": 'a preference record, with "chosen"',
}
# Keys beside "messages" that ask for something. Any others, such as "id" or "source", only describe the chat.
REFUSED_KEYS = {
    "weight": "put it on each answer",
    "system": 'make it the first message, with the role "system"',
    "functions": 'give "tools" in its place',
    "documents": "put their text into a message",
    "chat_template_kwargs": "remove it",
}
# Keys of a message that the model need not see. The chat template must show all others.
UNSEEN_KEYS = ("role", "weight", "name", "id", "tool_call_id")


# Reading the chats


def read_chats(path, tokenizer, max_length):
    """Return each chat's tokens and labels.

    They are arrays, because a tensor takes an open file of its own when it is passed to a new rank.
    """
    text = read_text(path)
    refuse_array(path, text)
    encoder = ChatEncoder(tokenizer, max_length)
    chats = []
    for number, line in enumerate(split_lines(text), 1):
        line = line.lstrip("\ufeff")  # Files that were joined have a byte-order mark each.
        if not line.strip():
            continue
        try:
            chats.append(encoder.encode(*parse_chat(json.loads(line))))
        except json.JSONDecodeError as error:
            problem = f"it is not JSON ({error.msg}, column {error.colno})"
            raise ValueError(f"{path}, line {number}: {problem}. Write each chat on one line.") from None
        except Exception as error:  # The chat template has errors of its own.
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return chats


def read_text(path):
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit here. Give a part of it.")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: it is not UTF-8 text. Save the file as UTF-8.") from None


def split_lines(text):
    """Split at line ends only. ``str.splitlines`` also splits at characters that a JSON string may hold."""
    return re.split(r"\r\n|\r|\n", text)


def refuse_array(path, text):
    """Raise if the file is one JSON array, and say in which layout its first record is."""
    opening = re.match(r"\s*\[\s*", text)
    if not opening:
        return
    try:
        first, _ = json.JSONDecoder().raw_decode(text, opening.end())
    except (ValueError, RecursionError):
        first = None
    found = "a JSON array"
    other = other_format(first)
    if other:
        found += f" that starts with {other}"
    raise ValueError(f"{path} holds {found}. Write one chat on each line, as {CHAT_FORM}.")


def other_format(record):
    """Return the name of the record's layout, if that is a well-known one other than ours."""
    if not isinstance(record, dict) or "messages" in record:
        return None
    return next((name for key, name in OTHER_FORMATS.items() if key in record), None)


def parse_chat(record):
    """Return a record's messages and tools, as chat templates expect them."""
    other = other_format(record)
    if other:
        raise ValueError(f"it is {other}. Write it as {CHAT_FORM}")
    messages = record.get("messages") if isinstance(record, dict) else None
    if not is_list_of_objects(messages):
        raise ValueError('it needs "messages", a list of objects')
    for key, cure in REFUSED_KEYS.items():
        if not is_empty(record.get(key)):
            raise ValueError(f'"{key}" beside "messages" is not used, so {cure}')
    tools = unquoted(record.get("tools") or [], "tools")
    if not is_list_of_objects(tools):
        raise ValueError('"tools" must be a list of objects')
    return [parse_message(message) for message in messages], tools or None


def parse_message(given):
    # A file that was written from a table has every key in every message, mostly as null.
    message = {key: value for key, value in given.items() if key == "content" or not is_empty(value)}
    if "from" in message and "role" not in message:
        raise ValueError(f'its messages are ShareGPT\'s, with "from" and "value". Write it as {CHAT_FORM}')
    if "tool_calls" in message:
        message["tool_calls"] = parse_tool_calls(message["tool_calls"])
        message["content"] = message.get("content") or ""
    if "function_call" in message:
        raise ValueError('"function_call" is not used, so give "tool_calls" in its place')
    if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
        raise ValueError('each message needs a "role" of system, user, assistant or tool, and text as its "content"')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" is {json.dumps(message["weight"])}, and must be 0 or 1')
    if message.get("weight") and message["role"] != "assistant":
        raise ValueError(f'a message of the role "{message["role"]}" has "weight": 1, and only answers are trained on')
    return message


def parse_tool_calls(given):
    """Return the calls with their arguments as objects. A template would quote a string of JSON once more."""
    calls = unquoted(given, "tool_calls")
    if not is_list_of_objects(calls):
        raise ValueError('"tool_calls" must be a list of objects')
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError('each of "tool_calls" needs a "function" with a "name"')
        function["arguments"] = unquoted(function.get("arguments") or {}, "arguments")
    return calls


def unquoted(value, key):
    """Return the value, or what it stands for if it is a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f'"{key}" is a string that is not JSON ({error.msg})') from None


def is_list_of_objects(value):
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def is_empty(value):
    return value in (None, "", [], {})


class ChatEncoder:
    """Turns chats into tokens through a model's chat template."""

    def __init__(self, tokenizer, max_length):
        self.tokenizer = tokenizer
        self.max_length = max_length
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.control_tokens = sorted({*tokenizer.all_special_tokens, *added})

    def encode(self, messages, tools):
        """Return the chat's tokens, and the same as labels with all but the wanted answers ignored."""
        self.refuse_control_tokens(messages, tools)
        answers = [
            index
            for index, message in enumerate(messages)
            if index > 0 and message["role"] == "assistant" and message.get("weight", 1)
        ]
        if not answers:
            raise ValueError('it has no answer of the assistant\'s to train on, other than with "weight": 0')
        text = self.render(messages, tools)
        self.refuse_what_is_not_shown(messages, tools, text)

        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if len(encoded.input_ids) > self.max_length:
            raise ValueError(f"it has {len(encoded.input_ids)} tokens, so shorten it or raise --max-length")
        tokens = np.array(encoded.input_ids, dtype=np.int32)
        token_ends = np.array([end for _, end in encoded.offset_mapping])
        labels = np.full_like(tokens, IGNORED)
        for index in answers:
            before = self.render(messages[:index], tools, add_generation_prompt=True)
            with_answer = self.render(messages[: index + 1], tools)
            if not (text.startswith(before) and text.startswith(with_answer)):
                raise ValueError("this model's chat template rewrites earlier turns, so give one answer to a line")
            in_answer = (len(before) < token_ends) & (token_ends <= len(with_answer))
            labels[in_answer] = tokens[in_answer]
        return tokens, labels

    def render(self, messages, tools, **options):
        return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def refuse_control_tokens(self, messages, tools):
        written = json.dumps([messages, tools], ensure_ascii=False)
        for token in self.control_tokens:
            if token in written:
                raise ValueError(f"the model would take the {token} in its text for a control token, so reword that")

    def refuse_what_is_not_shown(self, messages, tools, text):
        """Raise if the template drops a part of the chat. The model would learn answers without their cause."""
        cure = "so choose another model or leave that out"
        if tools and self.renders_as(text, messages, None):
            raise ValueError(f'this model\'s chat template does not show "tools", {cure}')
        for index, message in enumerate(messages):
            for key, value in message.items():
                if key in UNSEEN_KEYS or (key == "content" and value.strip() in text):
                    continue
                changed = list(messages)
                changed[index] = {name: item for name, item in message.items() if name != key}
                if self.renders_as(text, changed, tools):
                    part = f'"{key}" in a message of the role "{message["role"]}"'
                    raise ValueError(f"this model's chat template does not show {part}, {cure}")

    def renders_as(self, text, messages, tools):
        try:
            return self.render(messages, tools) == text
        except (jinja2.TemplateError, TypeError):  # The template needs the part that was taken away.
            return False


def collate(chats):
    """Return a batch of tokens and labels. The padding is on the right, where a causal model does not look."""
    tokens = [torch.from_numpy(tokens).long() for tokens, _ in chats]
    labels = [torch.from_numpy(labels).long() for _, labels in chats]
    return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=IGNORED)


# Training


def load_base(args, device):
    """Return the pretrained model. Under QLoRA its weights are quantised on ``device``."""
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    options = {}
    if args.method == "qlora":
        options["device_map"] = {"": device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)


def build(args):
    """Return the sharded model and its optimizer. No rank ever holds the whole model."""
    torch.manual_seed(0)
    with zero.Init(stage="auto", recompute="auto", precision="bf16" if args.bf16 else None, max_grad_norm=1.0):
        model = load_base(args, idist.device())
        if args.method != "full":
            adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, adapters)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    learning_rate = args.lr or (2e-5 if args.method == "full" else 2e-4)
    return model, zero.ZeroOptimizer(model, torch.optim.AdamW(trained, learning_rate))


def say(text):
    if idist.get_rank() == 0:
        print(text, flush=True)


def training(local_rank, args, chats):
    torch.set_num_threads(max(1, torch.get_num_threads() // idist.get_nproc_per_node()))
    transformers.logging.disable_progress_bar()
    device = idist.device()
    model, optimizer = build(args)

    def loss(engine, batch):
        tokens, labels = batch
        model.train()
        return model(input_ids=tokens.to(device), labels=labels.to(device), use_cache=False).loss

    trainer = Engine(loss)
    state = trainer.state

    def count_answer_tokens(output):
        _, labels = state.batch
        return labels.ne(IGNORED).sum()

    # With this weight every token of an answer counts alike, however the chats fall into batches and ranks.
    zero.ZeroUpdate(optimizer, args.accumulation_steps, loss_weight=count_answer_tokens).attach(trainer)
    sampler = DistributedSampler(chats, idist.get_world_size(), idist.get_rank())
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(state.epoch))

    @trainer.on(zero.ZeroEvents.STEP_COMPLETED)
    def report():
        say(f"step {state.zero_steps}: loss {state.output:.3f}, gradient norm {optimizer.grad_norm:.3f}")

    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    saver = zero.ShardedSaver(args.output / args.method)
    checkpoint = zero.Checkpoint(to_save, saver, trainable_only=args.method != "full")
    checkpoint.attach(trainer, zero.ZeroEvents.STEP_COMPLETED(every=args.save_every) | Events.COMPLETED, signal.SIGTERM)
    if checkpoint.resume():
        say(f"resumed at step {state.zero_steps}")
    trainer.run(DataLoader(chats, args.batch_size, sampler=sampler, collate_fn=collate), max_epochs=args.epochs)
    if checkpoint.interrupted:
        say(f"stopped and saved at step {state.zero_steps}; run the same command again to go on")
        return

    probe, _ = collate(chats[:1])
    model.eval()
    with torch.no_grad():
        trained_logits = model(input_ids=probe.to(device)).logits.float().cpu()
    optimizer.destroy(keep_weights=False)
    if idist.get_rank() == 0:
        folder = export(args, checkpoint.last_checkpoint)
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        gap = (exported(input_ids=probe).logits.float() - trained_logits).abs().max()
        say(f"exported to {folder}; its logits are within {gap:.1e} of the trained model's")


def export(args, checkpoint):
    """Write OUTPUT/model and return its path. An adapter is written to OUTPUT/adapter, and merged into its base."""
    model_folder = args.output / "model"
    adapter_folder = args.output / "adapter"
    target = model_folder if args.method == "full" else adapter_folder
    command = ["export", checkpoint, target, "--like", args.model, "--force"]
    subprocess.run([sys.executable, "-m", "ignite_zero", *command], check=True)
    if args.method == "full":
        return model_folder

    base = load_base(args, "cpu")  # A model that needed sharding or QLoRA does not fit one GPU whole.
    if args.method == "qlora":
        base = base.dequantize()
    adapted = peft.PeftModel.from_pretrained(base, adapter_folder, torch_device="cpu")
    adapted.merge_and_unload().save_pretrained(model_folder)
    transformers.AutoTokenizer.from_pretrained(adapter_folder).save_pretrained(model_folder)
    return model_folder


# The command line


def claim_output(args, chats):
    """Refuse to resume the checkpoint of a run on other chats, whose place in the data would mean nothing here."""
    digest = hashlib.sha256()
    for tokens, labels in chats:
        digest.update(tokens.tobytes() + labels.tobytes())
    record = args.output / f"{args.method}-chats.sha256"
    if record.exists() and any((args.output / args.method).glob("*.pt")):
        if record.read_text() != digest.hexdigest():
            raise ValueError(f"{args.output} holds a run on other chats or another model. Choose another --output.")
    elif int(os.environ.get("RANK", 0)) == 0:
        args.output.mkdir(parents=True, exist_ok=True)
        record.write_text(digest.hexdigest())


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("chats", type=Path, help="a JSONL file in UTF-8, of at most 200 MB")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    add("--method", default="lora", choices=("full", "lora", "qlora"))
    add("--output", type=Path, default=Path("runs/finetune_chat"))
    add("--bf16", action="store_true", help="compute in 16 bits")
    add("--lr", type=float, help="by default 2e-5 in full, and 2e-4 for adapters")
    counts = {
        "--epochs": 1,
        "--batch-size": 2,
        "--accumulation-steps": 1,
        "--max-length": 2048,
        "--save-every": 50,
        "--ranks": torch.cuda.device_count() or 2,
    }
    for name, default in counts.items():
        add(name, type=positive, default=default, help=f"default: {default}")
    return parser


def main():
    args = make_parser().parse_args()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        if not tokenizer.chat_template:
            raise ValueError(f"{args.model} has no chat template. Choose a chat model.")
        chats = read_chats(args.chats, tokenizer, args.max_length)
        if not chats:
            raise ValueError(f"{args.chats} has no chats in it.")
        claim_output(args, chats)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    under_torchrun = "WORLD_SIZE" in os.environ
    with idist.Parallel(backend=backend, nproc_per_node=None if under_torchrun else args.ranks) as parallel:
        parallel.run(training, args, chats)


if __name__ == "__main__":
    main()
