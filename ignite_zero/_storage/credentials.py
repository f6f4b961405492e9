"""Keeping an object store's credentials out of the text that users see."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from ignite_zero._tree import dotted, leaves

_LOGIN = re.compile(r"(?<=://)([^/:@\s]*):(?!\d+/)([^@\s]*)@")  # Digits and a slash are a port, not a password.
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")  # where signed URLs have their signature
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|cookie|signature|connection_string", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING")
_SHORTEST_VARIABLE = 4  # A shorter value, such as "1", is a switch and no secret.


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    """Return ``text`` without the given secrets, and without the logins and queries of the URLs in it."""
    text = _LOGIN.sub("", text)
    text = _QUERY.sub("", text)
    for secret in sorted(secrets, key=len, reverse=True):  # the longest first, since one may contain another
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def secrets_of(url: str, options: Mapping[str, object]) -> set[str]:
    """Return what may be a credential in a URL, a driver's options and the environment, as messages may spell it."""
    values = []
    for user, password in _LOGIN.findall(url):
        values += [user, password]
        values += [*user.split("/"), *password.split("/")]  # A driver may take these pieces for folders.
    for query in _QUERY.findall(url):
        values += [field.partition("=")[2] for field in query.split("&")]
    for keys, value in leaves(options):
        if isinstance(value, str) and _SECRET_OPTION.search(dotted(keys)):
            values.append(value)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_VARIABLE:
            values.append(value)

    spellings = set()
    for value in values:
        escaped = repr(value)[1:-1]
        spellings |= {value, value.strip(), unquote(value), escaped}
    return spellings - {""}
