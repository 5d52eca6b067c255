"""Amounts of memory. As on GPUs' labels, GB means GiB, and so does a bare number."""

import re

from pydantic import ByteSize, TypeAdapter, ValidationError

from launcher.config.options import BadValue
from launcher.diagnostics import spelled


def bytes_in(text: str) -> int:
    binary = re.sub(r"([KMGT])(I?B?)$", r"\1iB", text.strip().upper())
    try:
        count = TypeAdapter(ByteSize).validate_python(binary + "GiB" * binary[-1:].isdigit())
    except ValidationError:
        count = ByteSize(0)
    if count <= 0:
        raise BadValue("it takes an amount of memory", "write it like 80GB")
    return int(count)


def parse_size(raw: object) -> str:
    """It stays as it was typed, which is how users know it in a record."""
    bytes_in(text := spelled(raw).strip())
    return text
