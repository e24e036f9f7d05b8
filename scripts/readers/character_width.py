"""Normalizes the full-width and half-width characters that East Asian input methods type."""

import re
import unicodedata
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# NFKC is limited to these, because elsewhere it changes values: 10² would become 102.
_WIDTH_VARIANTS = re.compile("[\u3000\uff00-\uffef]+")


def normalize_width(text: str) -> str:
    """Returns `text` with each character in its usual width, such as 12% for １２％."""
    return _WIDTH_VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def normalize_cell_width(cells: pa.ChunkedArray) -> Any:
    """Applies `normalize_width` to each cell. Returns `cells` itself if none would change."""
    if not pa.types.is_string(cells.type) or pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    if not pc.any(pc.match_substring_regex(cells, _WIDTH_VARIANTS.pattern)).as_py():
        return cells
    distinct = pc.unique(cells).drop_null()
    normalized = pa.array(map(normalize_width, distinct.to_pylist()), pa.string())
    return pa.chunked_array([normalized]).take(pc.index_in(cells, distinct))
