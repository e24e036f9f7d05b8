"""Reads categorical columns: which spellings are one category, and which mean that a cell is missing."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.preprocessing import booleans, missing
from fusetape.scripts.readers.character_width import normalize_width
from fusetape.scripts.readers.table import Column, normalize_text

# The specification of `_make_alias`, which preparation.json gives to the callers of an exported model.
ALIAS_STEPS = (
    "Case-fold it, by Unicode's full case folding. If it is digits, with perhaps a sign and one decimal "
    "point or comma after a digit, drop a plus sign and write the mark as a point. Drop zeros at the start, "
    "but keep one digit before the mark. Drop zeros at the end after the mark, and then a mark at the end. "
    "So 007 is 7, 1,50 is 1.5 and +2.0 is 2."
)
# Short enough to be codes, but their letter case never distinguishes two categories.
_SHORT_WORDS = ("no", "ja", "si", "sí", "ok", "on", "да")
# Two or more pairs of one letter, as in AABB or AaBbcc. Letter case distinguishes the alleles.
_GENOTYPE = re.compile(r"(?:([a-z])\1){2,}", re.IGNORECASE | re.ASCII)
_REGIONS = {"EMEA", "APAC", "LATAM"}  # beside these, NA is North America


class CategoricalColumn(NamedTuple):
    """A training column as categories.

    Attributes:
        codes: For each cell, the index of its category.
        keys: The sorted key of each category. That of a missing cell is "".
        labels: The most frequent spelling of each category.
        spellings: Every text in the column that is not missing.
    """

    codes: np.ndarray
    keys: list[str]
    labels: list[str]
    spellings: list[str]


class CategoryReader:
    """Maps cells to category keys. A key is the cell's text, case-folded unless it is a case-sensitive code.

    Args:
        missing_markers: The value of --missing in training, or None for the defaults.
        extra_missing_markers: The value of --missing for new data.
        keeps_codes: If False, Aa equals aa and NA is always missing.
        merges_booleans: Whether True and 1 are one category in training.
        keeps_genotypes: Whether AABB and Aabb are different categories in training.
    """

    def __init__(
        self,
        missing_markers: Sequence[str] | None = None,
        extra_missing_markers: Sequence[str] = (),
        keeps_codes: bool = True,
        merges_booleans: bool = True,
        keeps_genotypes: bool = True,
    ) -> None:
        markers = missing.resolve_markers(missing.TEXT_MARKERS, missing_markers, extra_missing_markers)
        self._missing_markers = set(markers)
        self._keeps_codes = keeps_codes
        self._allows_na_code = keeps_codes and missing_markers is None
        self._merges_booleans = merges_booleans
        self._keeps_genotypes = keeps_genotypes

    def fit_column(self, column: Column) -> CategoricalColumn:
        """Returns the categories of a training column."""
        text_indices, labels = _encode_texts(column.written_cells)
        texts = labels
        if column.original_cells is not None:
            texts = [normalize_text(normalize_width(label)) for label in labels]
        missing_markers = self._missing_markers
        if self._allows_na_code and _is_na_a_code(column.name, texts):
            missing_markers = missing_markers - {"na"}
        spellings = [text for text in texts if text.casefold() not in missing_markers]

        keys_by_spelling = {text: _make_key(text) for text in spellings}
        if self._keeps_codes:
            case_sensitive_codes = _find_case_sensitive_codes(spellings, self._keeps_genotypes)
            keys_by_spelling |= {text: text for text in case_sensitive_codes}
        text_keys = [keys_by_spelling.get(text, "") for text in texts]
        if self._merges_booleans:
            text_keys = booleans.merge_boolean_keys(text_keys)

        # In order of ascending frequency, so that a key's most frequent label is assigned last.
        frequency_order = np.argsort(np.bincount(text_indices), kind="stable")
        labels_by_key = {text_keys[index]: labels[index] for index in frequency_order}
        keys = sorted(labels_by_key)
        codes = find_codes(keys, text_keys)[text_indices]
        return CategoricalColumn(codes, keys, [labels_by_key[key] for key in keys], spellings)

    def encode_column(self, column: Column, vocabulary: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each new cell's index in `vocabulary` or -1, and a mask of the missing cells."""
        text_indices, texts = _encode_texts(column.cells)
        known_keys = set(vocabulary)
        aliases = self.get_aliases(vocabulary)
        keys = []
        for text in texts:
            if text in known_keys:
                keys.append(text)
            else:
                keys.append(aliases.get(_make_alias(text), text))
        is_missing = np.array([not key for key in keys])
        return find_codes(vocabulary, keys)[text_indices], is_missing[text_indices]

    def get_aliases(self, vocabulary: Sequence[str]) -> dict[str, str]:
        """Returns the key of each alias, for cells that equal no key. `ALIAS_STEPS` defines an alias."""
        case_sensitive_keys = {key.casefold() for key in vocabulary if key != _make_key(key)}
        keys_by_alias = collections.defaultdict(list)
        for key in vocabulary:
            needs_exact_match = case_sensitive_keys and (
                _is_code(key) or key.casefold() in case_sensitive_keys
            )
            if not needs_exact_match:
                keys_by_alias[_make_alias(key)].append(key)
        # In order of ascending precedence.
        aliases = booleans.get_boolean_aliases({_make_alias(key): key for key in vocabulary if key})
        aliases |= {alias: keys[0] for alias, keys in keys_by_alias.items() if len(keys) == 1}
        aliases |= {_make_alias(marker): "" for marker in self._missing_markers}
        aliases |= {alias: alias for alias, keys in keys_by_alias.items() if alias in keys}
        return aliases


def find_codes(vocabulary: Sequence[str], keys: Sequence[str]) -> np.ndarray:
    """Returns the index of each key in `vocabulary`, or -1."""
    indices = {key: index for index, key in enumerate(vocabulary)}
    return np.array([indices.get(key, -1) for key in keys], np.int32)


def check_not_only_case_variants(name: str, categories: CategoricalColumn, remedy: str = "") -> None:
    """Raises ValueError if letter case is the only distinction in a column, and merging has removed it."""
    if len(set(categories.keys) - {""}) != 1:
        return
    spellings = sorted(set(categories.spellings))
    if len(spellings) > 1 and len(set(map(str.casefold, spellings))) == 1:
        examples = ", ".join(map(repr, spellings[:3]))
        raise ValueError(
            f"The values of the column {name!r}, such as {examples}, differ only in letter case, so they "
            f"would be one category. If they are different categories, rename them. {remedy}".rstrip()
        )


def describe_merged_case_variants(categories: CategoricalColumn) -> str:
    """Returns a clause for the report if a category has spellings in several letter cases, or else ""."""
    keys = set(categories.keys)
    for _, texts in sorted(_group_case_variants(categories.spellings).items()):
        if len(texts) > 1 and not texts <= keys:
            first_text, second_text = sorted(texts)[:2]
            return (
                f"; values that differ only in letter case, such as {first_text!r} and {second_text!r}, are "
                "one category. If they are different categories, rename them"
            )
    return ""


def _encode_texts(cells: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Dictionary-encodes `cells`, and returns the indices and the normalized text of each entry."""
    texts = pc.fill_null(cells.cast(pa.large_string()), "")
    encoded = pc.dictionary_encode(texts).combine_chunks()
    return np.asarray(encoded.indices), [normalize_text(text) for text in encoded.dictionary.to_pylist()]


def _make_key(text: str) -> str:
    if len(text) == 1:
        return text  # a single letter is a code, in which a and A often differ
    # pandas writes 1 as 1.0 in a column with missing values.
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text.casefold())


def _make_alias(text: str) -> str:
    """Returns the form of `text` that survives a spreadsheet's rewriting of 02134 as 2134, or 1,50 as 1.5."""
    match = re.fullmatch(r"(?:\+|(-))?0*([0-9]+)(?:[.,]([0-9]*?)0*)?", text)
    if not match:
        return text.casefold()
    sign, integer, fraction = match.groups("")
    return f"{sign}{integer}.{fraction}".removesuffix(".")


def _is_code(text: str) -> bool:
    """Returns whether `text` is too short for a word, or is short and has capitals where a word has none."""
    if text.lower() == text.upper():
        return False
    letters = [letter for letter in text.casefold() if letter.isalpha()]
    if (len(letters) <= 2 or len(set(letters)) == 1) and text.casefold() not in _SHORT_WORDS:
        return True
    return len(letters) <= 4 and text not in (text.lower(), text.upper(), text.title(), text.capitalize())


def _group_case_variants(spellings: list[str]) -> dict[str, set[str]]:
    """Returns the spellings of each case-folded text."""
    variants_by_key = collections.defaultdict(set)
    for text in spellings:
        variants_by_key[text.casefold()].add(text)
    return variants_by_key


def _find_case_sensitive_codes(spellings: list[str], keeps_genotypes: bool) -> set[str]:
    """Returns the spellings that keep their letter case.

    If the column has a genotype, or two codes that differ only in case, those are all of its genotypes and
    codes, and their variants in another case.
    """
    variants_by_key = _group_case_variants(spellings)
    genotypes = set(filter(_GENOTYPE.fullmatch, spellings)) if keeps_genotypes else set()
    has_code_variants = any(
        len(key) > 1 and len(texts) > 1 and _has_code(texts) for key, texts in variants_by_key.items()
    )
    if genotypes or has_code_variants:
        return genotypes.union(*filter(_has_code, variants_by_key.values()))
    # Aa in new data must not match AA, even if training has only AA and BB.
    if all(map(_is_doubled_letter, spellings)):
        return set(spellings)
    return set()


def _has_code(texts: set[str]) -> bool:
    return any(map(_is_code, texts))


def _is_doubled_letter(text: str) -> bool:
    return len(text) == 2 and text.isascii() and text.isalpha() and text[0].lower() == text[1].lower()


def _is_na_a_code(column_name: str, texts: list[str]) -> bool:
    """Returns whether NA is a category, as it is beside EU. Raises ValueError for Na or na beside a code."""
    na_spellings = {text for text in texts if text.casefold() == "na"}
    if not na_spellings:
        return False
    other_codes = [text for text in texts if text in _REGIONS or _is_two_letter_code(text)]
    if "NA" in na_spellings and any(map(str.isupper, other_codes)):
        return True
    if other_codes and na_spellings != {"NA"}:
        raise ValueError(
            f"In the column {column_name!r}, {max(na_spellings)!r} may be a missing value or a code like "
            f"{other_codes[0]!r}. Give --missing=NA if it is missing, or --missing= to keep it."
        )
    return False


def _is_two_letter_code(text: str) -> bool:
    return len(text) == 2 and text.isalpha() and text.casefold() != "na" and _is_code(text)
