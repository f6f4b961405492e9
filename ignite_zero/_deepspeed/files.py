"""Reading a DeepSpeed configuration from a file, which is JSON that may have comments."""

import collections
import json
import re

from ignite_zero._deepspeed.keys import Section, Value

MAX_FILE_BYTES = 2**20
_STRING = r'"(?:[^"\\\n]|\\.?)*"?'  # Matches an unfinished string too, which keeps the search linear.
# These two match strings as well, so that their group 1 never lies inside a string.
_COMMENT = re.compile(rf"{_STRING}|((?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z))")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_ACCELERATE_YAML = re.compile(r"^[ \t]*(deepspeed_config|distributed_type|zero_stage) *:", re.MULTILINE)


def parse_file(path: str) -> Section:
    """Return the object in the file, or raise a ``ValueError`` that names the file and the line."""
    text = _read_text(path)
    # DeepSpeed allows comments and a comma after the last item.
    text = _COMMENT.sub(_blank, text)
    text = _LAST_COMMA.sub(_blank, text)
    try:
        tree = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if _ACCELERATE_YAML.search(text):
            raise ValueError(
                f"{path!r} is a YAML file of accelerate, and only JSON is read from a path. Pass its content as a "
                "dict: ZeroConfig.from_deepspeed(yaml.safe_load(open(path)))."
            ) from None
        place = f"{path!r}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: {error.msg}. The file must be JSON, which may have comments.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path!r} cannot be read: {error}.") from None
    if not isinstance(tree, dict):
        raise ValueError(f"{path!r} holds a {type(tree).__name__}. A DeepSpeed configuration is one {{...}} object.")
    return tree


def _read_text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path!r} is larger than 1 MiB, so it is no DeepSpeed configuration.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path!r}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def _blank(match: re.Match[str]) -> str:
    """Return spaces in place of a comment or a comma, so that an error still has its line and column."""
    if match[1] is None:
        return match[0]
    return re.sub(r"[^\n]", " ", match[0])


def _without_repeats(pairs: list[tuple[str, Value]]) -> Section:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times in one section; keep one")
    return dict(pairs)
