"""Tells URLs from paths, and keeps the secrets that they may hold out of messages and records."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# Elsewhere than on the web, a name alone before the @ may be a container, and a ? is part of a glob.
_LOGIN = re.compile(r"(?:(?<=http://)|(?<=https://))[^/\s?]*@|(?<=://)[^/\s:]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\n]*)\?\S*")


def is_url(path: Any) -> bool:
    return "://" in str(path)


def without_secrets(value: Any) -> Any:
    """Drop the logins and queries of the URLs in a text, or in a list or the keys of a dict.

    >>> without_secrets(["https://me:word@host/a.parquet?signature=1", "abfs://box@account/part-?.parquet"])
    ['https://host/a.parquet', 'abfs://box@account/part-?.parquet']
    """
    if isinstance(value, Mapping):
        return {without_secrets(key): each for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return _QUERY.sub(r"\1", _LOGIN.sub("", value)) if isinstance(value, str) else value


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Replace an error that quotes a secret, or whose causes do, since a traceback prints all of them."""
    try:
        yield
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
            chain.append(cause)
        told = [f"{type(each).__name__}: {each}" for each in chain]
        if (hidden := without_secrets(told)) == told:
            raise
        kind = next((kind for kind in type(error).__mro__ if kind.__module__ == "builtins"), OSError)
        raise (kind if issubclass(kind, OSError) else OSError)(", after ".join(hidden)) from None
