"""What the name of a surface's part says about anatomy."""

import re
from collections.abc import Collection

#: The name that a study or a Cohort may give as its `template`.
FSAVERAGE5 = "fsaverage5"

_HEMISPHERES = {
    "left": "Left",
    "lh": "Left",
    "l": "Left",
    "right": "Right",
    "rh": "Right",
    "r": "Right",
}
_CORTEX = {"cortex", "hemisphere", "hemi", "white", "pial", "midthickness", "inflated"}
_SYNONYMS = {"hipp": "hippocampus", "hippo": "hippocampus", "dg": "dentate"}
_PAIRED = {
    "accumbens",
    "amygdala",
    "caudate",
    "cerebellum",
    "hippocampus",
    "pallidum",
    "putamen",
    "thalamus",
}
_UNPAIRED = {"brainstem": "BrainStem", "cerebellum": "Cerebellum", "cortex": "Cortex"}


def _split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def infer_hemisphere(name: str) -> str | None:
    """Return `Left` or `Right` for names such as `lh`, `right_thalamus` and `CortexLeft`."""
    hemispheres = {_HEMISPHERES[word] for word in _split_words(name) & _HEMISPHERES.keys()}
    return hemispheres.pop() if len(hemispheres) == 1 else None


def _find_anatomy_words(name: str) -> set[str]:
    words = {_SYNONYMS.get(word, word) for word in _split_words(name)}
    words -= {*_HEMISPHERES, "cifti", "structure"}
    return words | {"hippocampus"} if "dentate" in words and "nucleus" not in words else words


def infer_structure(name: str) -> str:
    """Return the GIFTI structure, such as `CortexLeft`, that `name` denotes, or `Other`."""
    hemisphere, words = infer_hemisphere(name), _find_anatomy_words(name)
    if hemisphere and words <= _CORTEX:
        return f"Cortex{hemisphere}"
    if hemisphere and len(organs := words & _PAIRED) == 1 and "dentate" not in words:
        return f"{min(organs).capitalize()}{hemisphere}"
    return _UNPAIRED.get("".join(sorted(words)), "Other")


def match_structure(part: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that denotes the same anatomy as `part`, or None.

    A part that names only a side matches the cortex, or else that side's only structure.
    """
    if part in names:
        return part
    words, structure = _find_anatomy_words(part), infer_structure(part)
    same_side = [name for name in names if infer_hemisphere(name) == infer_hemisphere(part)]
    for matches in (
        [name for name in same_side if _find_anatomy_words(name) == words],
        [name for name in same_side if infer_structure(name) == structure != "Other"],
        [] if words else same_side,
    ):
        if len(matches) == 1:
            return matches[0]
    return None
