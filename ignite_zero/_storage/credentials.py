"""Keeping an object store's credentials out of the text that users see."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from ignite_zero._tree import dotted, leaves

_LOGIN = re.compile(r"(?<=://)([^/:@\s]*):(?!\d+/)([^@\s]*)@")  # Digits and a slash are a port, not a password.
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")  # where signed URLs have their signature
_OPTION = re.compile(r"key|secret|token|pass|credential|auth|cookie|signature|connection_string", re.IGNORECASE)
_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING")


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    """``text`` without the given secrets, and without the logins and queries of the URLs in it."""
    text = _QUERY.sub("", _LOGIN.sub("", text))
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def secrets_of(url: str, options: Mapping[str, object]) -> set[str]:
    """The values in a URL, a driver's options and the environment that may be credentials, as messages spell them."""
    values = [part for login in _LOGIN.findall(url) for part in login]
    values += [piece for value in values for piece in value.split("/")]  # A driver may take them for folders.
    values += [field.partition("=")[2] for query in _QUERY.findall(url) for field in query.split("&")]
    values += [value for keys, value in leaves(options) if isinstance(value, str) and _OPTION.search(dotted(keys))]
    values += [value for name, value in os.environ.items() if _VARIABLE.search(name) and len(value) > 3]
    return {form for value in values for form in (value, value.strip(), unquote(value), repr(value)[1:-1]) if form}
