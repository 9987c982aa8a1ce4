"""Write docs/study-file.md from the study file's schema: python scripts/study_reference.py"""

import json
from pathlib import Path

from pydantic import BaseModel

from torchfos.config.loader import iterate_sections
from torchfos.config.settings import Settings
from torchfos.config.study import ArraySource, StudyConfig

PAGE = Path(__file__).parents[1] / "docs" / "study-file.md"

INTRODUCTION = """\
# The study file

<!-- Written by scripts/study_reference.py from torchfos/config/. -->

A study file says where the data are and how to fit them. `torchfos fit`, `register`, `predict` and
`check` take its path; in Python, a dict with the same keys serves too.

```yaml
subjects: participants.tsv
id: participant_id
label: {column: group, positive: AD}
surfaces:
  left: surf/{id}.L.midthickness.surf.gii
  right: surf/{id}.R.midthickness.surf.gii
maps:
  thickness:
    left: surf/{id}.L.thickness.shape.gii
    right: surf/{id}.R.thickness.shape.gii
output: runs/ad
```

- Paths are relative to the study file, or for a dict to the working directory.
- In a *pattern*, `{id}` is the subject's id and `{name}` is its cell in any column. Put quotes
  around a pattern that starts with `{` or is inside `[...]` or `{...}`.
- A key decides the type of its value: `no`, `007` and `1e-3` are text as a label, and a flag or a
  number where the key takes one. A key left empty, `null` or `~` is not set.
- An unknown key, or a key given twice, is an error.
- `label: group` is short for `label: {column: group}`, and `freesurfer: subjects` for
  `freesurfer: {folder: subjects}`.

[Inputs](inputs.md) has the file formats, and `configs/` has commented studies.
"""

SOURCES = "A source, under `maps`, `mask` or `atlas`, is a path or a section with these keys."


def render_table(model: type[BaseModel], names: list[str]) -> str:
    rows = ["| key | default | meaning |", "|---|---|---|"]
    for name in names:
        field = model.model_fields[name]
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        default = "required" if field.is_required() else ""
        if isinstance(field.default, str):
            default = f"`{field.default}`"
        elif isinstance(field.default, bool | int | float | tuple) and field.default != ():
            default = "`" + json.dumps(field.default).replace('"', "") + "`"
        is_linked = model in (StudyConfig, Settings) and find_subsection(model, name)
        key = f"[`{name}`](#{name})" if is_linked else f"`{name}`"
        rows.append(f"| {key} | {default} | {meaning} |")
    return "\n".join(rows)


def find_subsection(model: type[BaseModel], name: str) -> type[BaseModel] | None:
    section = next(iterate_sections(model.model_fields[name].annotation), None)
    return None if section is ArraySource else section


def render_page() -> str:
    data_keys = [name for name in StudyConfig.model_fields if name != "settings"]
    blocks = [INTRODUCTION.rstrip()]
    sections = ("Data", StudyConfig, data_keys), ("Settings", Settings, list(Settings.model_fields))
    for title, model, names in sections:
        blocks += [f"## {title}", render_table(model, names)]
        for name in names:
            if section := find_subsection(model, name):
                blocks += [f"### {name}", render_table(section, list(section.model_fields))]
        if names is data_keys:
            blocks += [
                "### Sources",
                SOURCES,
                render_table(ArraySource, list(ArraySource.model_fields)),
            ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
