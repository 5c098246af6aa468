"""Replacing a part of DeepSpeed while an engine is built."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replacing(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
