"""Fragments of messages and reports."""

import difflib
import re
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any


def format_list(items: Collection[object], max_count: int = 8) -> str:
    """Return text such as `a, b, c and 12 more`."""
    text = ", ".join(str(item)[:200] for item in islice(items, max_count))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def join_words(words: Iterable[object]) -> str:
    """Return text such as `a, b and c`."""
    *leading, last = map(str, words)
    return f"{', '.join(leading)} and {last}" if leading else last


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return text such as `1 vertex` or `2,562 vertices`; `plural` defaults to `singular` + s."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_indices(mask: Any, singular: str, plural: str = "") -> str:
    """Return `format_index_list` of the true entries of a boolean array or tensor."""
    indices = [index for index, is_set in enumerate(mask.tolist()) if is_set]
    return format_index_list(indices, singular, plural)


def format_index_list(indices: Collection[int], singular: str, plural: str = "") -> str:
    """Return text such as `2 vertices (numbered from 0: 5, 9)`."""
    count_text = format_count(len(indices), singular, plural)
    return f"{count_text} (numbered from 0: {format_list(indices, 5)})"


def replace_control_characters(text: str) -> str:
    """Replace each character that XML forbids, even if escaped, by a space."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)


def normalize_id(name: str) -> str:
    """Remove what tools add to an id or drop from it: case, punctuation, `sub-`, leading zeros."""
    return re.sub(r"^sub(ject|j)?|(?<!\d)0+(?=\d)|[\W_]", "", name.casefold())


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return ` (did you mean 'x'?)` for the candidate closest to `name`, or an empty string."""
    originals, normalized = {text.casefold(): text for text in candidates}, normalize_id(name)
    matches = [text for text in originals if normalize_id(text) == normalized]
    matches = matches or difflib.get_close_matches(name.casefold(), originals, 1, 0.7)
    return f" (did you mean '{originals[matches[0]]}'?)" if matches else ""
