"""The units of a study: those of its `units` key, and those that its files imply."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import suggest_name
from torchfos.base.units import LENGTH, get_unit
from torchfos.config.study import StudyConfig

_FREESURFER_UNITS = {
    "thickness": "mm",
    "area": "mm²",
    "volume": "mm³",
    "curv": "mm⁻¹",
    "w-g.pct": "%",
}
# As recon-all names them: lh.thickness, or lh.thickness.fwhm10.fsaverage.mgh.
_FREESURFER_MAP = re.compile(
    rf"[lr]h\.({'|'.join(map(re.escape, _FREESURFER_UNITS))})"
    r"(\.pial)?(\.fwhm\d+)?(\.fsaverage\d?)?(\.mg[hz])?"
)


def read_study_units(config: StudyConfig, columns: Iterable[str]) -> dict[str, str]:
    """Return the unit of each name that has one; `columns` are those of the subject table.

    The keys `time` and `target` have the units of the columns that they name.
    """
    stated, units = config.settings.units, {}
    filenames = {
        name: [PurePath(source.file or "").name for source in sources.values()]
        for name, sources in config.maps.items()
    }
    if config.freesurfer:
        filenames |= {name: [f"lh.{name}"] for name in config.freesurfer.maps}
    check_unit_names(stated, [*filenames, *columns])
    for name, names in filenames.items():
        measures = {match and match[1] for match in map(_FREESURFER_MAP.fullmatch, names)}
        if len(measures) == 1 and (measure := measures.pop()):
            units[name] = _FREESURFER_UNITS[measure]
    if (config.segmentations or config.freesurfer) and stated.get(LENGTH, "mm") != "mm":
        source = "segmentations" if config.segmentations else "freesurfer"
        raise InputError(f"units.length: is '{stated[LENGTH]}', but `{source}` is read in mm")
    if config.time:
        units["time"] = stated.get(config.time, config.time)
    if config.target and config.target in stated:
        units["target"] = stated[config.target]
    return units | stated


def check_same_units(
    units: Mapping[str, str], model_units: Mapping[str, str], names: Iterable[str]
) -> None:
    """Raise for each of `names` whose stated unit is not the model's. Nothing converts them."""

    def normalize_unit(unit: str) -> str:
        return unicodedata.normalize("NFKC", unit).replace("\N{GREEK SMALL LETTER MU}", "u")

    ErrorCollector(
        f"units: {name} is in '{units[name]}', but the model's is in '{expected}'; convert the "
        "data, or spell the unit as the fit did"
        for name in names
        if name in units
        and (expected := get_unit(model_units, name))
        and normalize_unit(units[name]) != normalize_unit(expected)
    ).raise_if_any()


def check_unit_names(units: Mapping[str, str], names: Iterable[str]) -> None:
    """Raise for each key of `units` that is not `length`, `time`, `target` or one of `names`."""
    known_names = [LENGTH, "time", "target", *names]
    ErrorCollector(
        f"units: '{name}' is not `length`, a map or a column{suggest_name(name, known_names)}"
        for name in units
        if name not in known_names
    ).raise_if_any()
