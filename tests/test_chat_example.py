"""``examples/finetune_chat.py``: what it reads, what it refuses, and a whole run at a tiny size."""

import json
import pickle
import re
from multiprocessing.reduction import ForkingPickler

import pytest
import transformers

from examples import finetune_chat
from tests.test_examples import numbers, run, tiny_model  # noqa: F401

TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }}:{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def with_answer(answer, **more):
    return json.dumps({"messages": [said("user", "a"), answer], **more}).encode()


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in zip(roles, contents)]})


@pytest.fixture(scope="module")
def chat_tokenizer(tiny_model):  # noqa: F811
    return transformers.AutoTokenizer.from_pretrained(tiny_model, chat_template=TEMPLATE)


def test_finetune_chat_counts_the_answers_only(chat_tokenizer, tmp_path):
    lines = [chat("Why?", "Déjà\u2028vu.", "So?", "No."), "", chat("a", "b")]
    (tmp_path / "chats").write_text("\r\n".join(lines).replace("\\u2028", "\u2028"), "utf-8-sig")
    (_, labels), _ = finetune_chat.read_chats(tmp_path / "chats", chat_tokenizer, 64)
    assert chat_tokenizer.decode(labels[labels >= 0]) == " Déjà\u2028vu.<|endoftext|> No.<|endoftext|>"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"messages": [', "not JSON"),
        (b'{"text": "a"}', 'needs "messages"'),
        (b'{"messages": [{"role": "user", "content": 3}]}', "text as its"),
        ('"é"'.encode("cp1252"), "not UTF-8"),
        (chat("a").encode(), "no answer"),
        (chat("a", "<|endoftext|>").encode(), "control token"),
        (chat("a", "b " * 99).encode(), "raise --max-length"),
        (b'{"conversations": [{"from": "human", "value": "a"}]}', "ShareGPT"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', "ShareGPT"),
        (b'{"instruction": "a", "input": "", "output": "b"}', "Alpaca"),
        (with_answer(said("assistant", "b", weight=0.5)), '"weight" is 0.5'),
        (with_answer(said("assistant", "b", weight=0)), "no answer"),
        (with_answer(said("user", "b", weight=1)), "only answers are trained on"),
        (with_answer(said("assistant", "b"), weight=0), '"weight" beside "messages"'),
        (with_answer(said("assistant", "b"), system="Be brief."), '"system" beside "messages"'),
        (with_answer(said("assistant", "b"), tools=TOOLS), 'does not show "tools"'),
        (with_answer(said("assistant", None, tool_calls=[CALL])), 'does not show "tool_calls"'),
        (with_answer(said("assistant", "b", train=False)), 'does not show "train"'),
        (with_answer(said("assistant", None, function_call=CALL["function"])), '"function_call" is not used'),
        (with_answer(said("assistant", None, tool_calls=[{"name": "f", "arguments": "{"}])), '"arguments" is a'),
        (with_answer(said("assistant", None, tool_calls=[{"name": "<|endoftext|>"}])), "control token"),
    ],
)
def test_finetune_chat_reports_a_bad_line_by_its_number(line, reason, chat_tokenizer, tmp_path):
    (tmp_path / "chats").write_bytes(chat("a", "b").encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"line 3: .*{reason}"):
        finetune_chat.read_chats(tmp_path / "chats", chat_tokenizer, 64)


def seen_and_learnt(tokenizer, folder, record):
    (folder / "chats").write_text(json.dumps(record))
    [(tokens, labels)] = finetune_chat.read_chats(folder / "chats", tokenizer, 999)
    return tokenizer.decode(tokens), tokenizer.decode(labels[labels >= 0])


def test_an_answer_of_weight_zero_is_seen_and_not_learnt(chat_tokenizer, tmp_path):
    messages = [said("user", "2 + 2?", weight=0), said("assistant", "5", weight=0)]
    messages += [said("user", "Again.", weight=None), said("assistant", "4", weight=1, tool_calls=None)]
    seen, learnt = seen_and_learnt(chat_tokenizer, tmp_path, {"id": 7, "messages": messages, "tools": None})
    assert "assistant: 5" in seen
    assert learnt == " 4<|endoftext|>"


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "string"])
def test_tools_and_results_are_seen_and_calls_are_learnt(tools, tiny_model, tmp_path):  # noqa: F811
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, chat_template=TOOLS_TEMPLATE)
    messages = [said("user", "Rain?"), said("assistant", None, tool_calls=[CALL])]
    messages += [said("tool", "dry", tool_call_id="1"), said("assistant", "No.")]
    seen, learnt = seen_and_learnt(tokenizer, tmp_path, {"messages": messages, "tools": tools})
    assert seen.startswith(json.dumps(TOOLS))
    assert "tool:dry" in seen
    assert learnt == '{"name": "weather", "arguments": {"city": "Oslo"}}<|endoftext|>No.<|endoftext|>'


def test_a_message_that_the_template_skips_is_refused(tiny_model, tmp_path):  # noqa: F811
    template = TEMPLATE.replace("in messages", "in messages if each.role != 'tool'")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, chat_template=template)
    messages = [said("user", "Rain?"), said("tool", "dry"), said("assistant", "No.")]
    with pytest.raises(ValueError, match='does not show "content" in a message of the role "tool"'):
        seen_and_learnt(tokenizer, tmp_path, {"messages": messages})


@pytest.mark.parametrize(
    ("record", "found"),
    [(json.loads(chat("a", "b")), "a JSON array. "), ({"instruction": "a"}, "a JSON array that starts with an Alpaca")],
)
def test_a_json_array_is_named(record, found, chat_tokenizer, tmp_path):
    (tmp_path / "chats").write_text(json.dumps([record, record], indent=2), "utf-8-sig")
    with pytest.raises(ValueError, match=found):
        finetune_chat.read_chats(tmp_path / "chats", chat_tokenizer, 64)


def test_chats_reach_a_new_rank_by_value_and_not_by_an_open_file_each(chat_tokenizer, tmp_path):
    (tmp_path / "chats").write_text(chat("a", "b"), "utf-16")
    chats = finetune_chat.read_chats(tmp_path / "chats", chat_tokenizer, 64)
    assert bytes(ForkingPickler.dumps(chats)) == pickle.dumps(chats)


def test_a_checkpoint_of_other_chats_is_not_resumed(chat_tokenizer, tmp_path):
    args = finetune_chat.make_parser().parse_args([str(tmp_path / "chats"), "--output", str(tmp_path)])

    def start_on(line):
        args.chats.write_text(line)
        finetune_chat.claim_output(args, finetune_chat.read_chats(args.chats, chat_tokenizer, 64))

    start_on(chat("a", "b"))
    (tmp_path / "lora" / "checkpoint_1.pt").mkdir(parents=True)
    start_on(chat("a", "b"))
    with pytest.raises(ValueError, match="other chats.*Choose another --output"):
        start_on(chat("a", "c"))


@pytest.mark.long
def test_finetune_chat_trains_qlora_and_exports_what_it_has_trained(chat_tokenizer, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=400, **sizes)).save_pretrained(tmp_path / "base")
    chat_tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "chats").write_text("\n".join(chat(f"{count}?", "yes " * count) for count in range(1, 9)))
    output = run("finetune_chat.py", "chats", "--model", "base", "--method", "qlora", "--lr", 0.01, folder=tmp_path)
    assert numbers("step 2: loss #", output) < numbers("step 1: loss #", output)
    assert float(re.search(r"within (\S+) of", output).group(1)) < 1e-4

    again = run("finetune_chat.py", "chats", "--model", "base", "--method", "qlora", "--lr", 0.01, folder=tmp_path)
    assert "resumed at step 2" in again
    assert "loss" not in again
    assert "exported" in again
