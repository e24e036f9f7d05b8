"""Converts the bytes of a text file to UTF-8."""

import codecs
import json
import mmap
from pathlib import Path

import numpy as np

from fusetape.scripts.flag_format import format_flag


def convert_to_utf8(
    path: Path, content: bytes | mmap.mmap, encoding: str | None, training_encoding: str | None
) -> bytes | mmap.mmap:
    """Returns `content` as UTF-8 without a byte-order mark.

    A code page is never guessed: a table has too few words to identify one reliably.

    Args:
        path: The file, for error messages.
        content: Its bytes.
        encoding: The value of --encoding. None means UTF-8, UTF-16 or UTF-32.
        training_encoding: For new data, the --encoding of training, which the error suggests.

    Raises:
        ValueError: The encoding is unknown, or does not decode `content`.
    """
    encoding = encoding or json.detect_encoding(content[:4])
    if encoding == "utf-8" and np.frombuffer(content, np.uint8).max(initial=0) < 128:
        return content  # ASCII needs no conversion, which would copy the file twice
    try:
        return str(content, encoding).encode().removeprefix(codecs.BOM_UTF8)
    except LookupError:
        raise ValueError(f"{format_flag('encoding', encoding)} is not a known text encoding.") from None
    except UnicodeError as error:
        remedy = "--encoding, such as cp1252 (Western), cp1251 (Cyrillic) or cp932 (Japanese)"
        if training_encoding:
            remedy = f"--encoding. Training used {format_flag('encoding', training_encoding)}"
        raise ValueError(
            f"{path} is not text in {encoding}: {error}. If it is a table, give {remedy}."
        ) from None
