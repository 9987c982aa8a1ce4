"""Diagnosis of a table's ids that differ from their file names in one common way."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torchfos.base.formatting import normalize_id


@dataclass(frozen=True)
class IdMismatch:
    """The `spellings` on disk of the ids that one `remedy` corrects."""

    spellings: dict[str, str]
    remedy: str


def find_id_mismatch(ids: Sequence[str], names: Collection[str], column: str) -> IdMismatch | None:
    """Return the difference that maps most `ids` of `column` to file `names`, if there is one."""
    best = max(_propose_mismatches(ids, names, column), key=lambda each: len(each.spellings))
    return best if len(best.spellings) > max(1, len(set(ids)) / 2) else None


def _propose_mismatches(
    ids: Sequence[str], names: Collection[str], column: str
) -> Iterator[IdMismatch]:
    for prefix, suffix in _find_affixes(ids[:3], names):
        yield IdMismatch(
            {text: name for text in ids if (name := prefix + text + suffix) in names},
            f"write `{prefix}{{{column}}}{suffix}` for `{{{column}}}` in the file patterns",
        )
    for prefix, suffix in _find_affixes(names, ids[:3]):
        stripped = {text: text.removeprefix(prefix).removesuffix(suffix) for text in ids}
        affixes = " and ".join(f"`{affix}`" for affix in (prefix, suffix) if affix)
        yield IdMismatch(
            {text: name for text, name in stripped.items() if name in names},
            f"remove {affixes} from the table's cells, or from the file patterns if they repeat it",
        )
    normalized_names = {normalize_id(name): name for name in names}
    keys = {text: normalize_id(text.removesuffix(".0")) for text in ids}
    yield IdMismatch(
        {text: normalized_names[key] for text, key in keys.items() if key in normalized_names},
        "spell them in the table as on disk (a spreadsheet drops leading zeros unless the column "
        "is formatted as text)",
    )


def _find_affixes(parts: Collection[str], texts: Collection[str]) -> list[tuple[str, str]]:
    """Return the distinct prefixes and suffixes that make one of `parts` one of `texts`."""
    splits = (text.partition(part) for part in parts if part for text in texts)
    affixes = [
        (prefix, suffix)
        for prefix, part, suffix in splits
        # Adjacent digits would make another number: 1 is not in 11.
        if part and not ((prefix[-1:] + part[0]).isdigit() and prefix)
        if not ((part[-1] + suffix[:1]).isdigit() and suffix) and (prefix or suffix)
    ]
    return list(dict.fromkeys(affixes))[:20]
