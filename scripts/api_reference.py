"""Write docs/api.md from the docstrings of the public names: python scripts/api_reference.py"""

import inspect
import re
import textwrap
from annotationlib import Format, get_annotations
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torchfos
from torchfos.lddmm.result import Quality, Registration
from torchfos.lddmm.template import TemplateEstimate
from torchfos.results.explanation import Explanation
from torchfos.results.glm_result import GlmResult
from torchfos.workflows.pca_model import PcaModel
from torchfos.workflows.registered_cohort import RegisteredCohort

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# API reference

<!-- Written by scripts/api_reference.py from the docstrings. -->

Every public name of `torchfos`. In shapes, n counts subjects, s vertices and f faces.
[The Python guide](python.md) has worked examples."""

# Functions return these; users do not construct them.
RESULT_TYPES = {
    result_type.__name__: result_type
    for result_type in (
        Explanation,
        GlmResult,
        torchfos.Model,
        PcaModel,
        Quality,
        RegisteredCohort,
        Registration,
        TemplateEstimate,
    )
}

# Members that other packages of torchfos use, but that are not part of the public API.
INTERNAL_MEMBERS = {
    "Cohort": "geometry metadata find_used_vertices",
    "GaussianKernel": "build_mixture",
    "GlmResult": "numeric_factor_names get_contrast_name",
    "Model": "classifier baselines steps references schedule dilation training_hashes "
    "has_subject_template classify_scores compute_block_trajectories",
    "PcaModel": "fields field_weights baselines write_files",
    "RegisteredCohort": "build_field_block exclude_failures",
    "Registration": "to",
}


def render_signature(name: str, value: Any) -> str:
    """Return a call of `value` with its defaults, and without annotations."""
    parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    call = re.sub(r"<[^<>]*>", "...", f"{name}{inspect.Signature(plain)}")
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def render_item(item: str) -> str:
    """Return a list item for `name : type` and its indented description."""
    head, *lines = item.splitlines()
    name, _, rest = head.partition(" : ")
    description = " ".join(line.strip() for line in lines)
    is_continuation = rest and re.match(r"[a-z]", description)
    text = (" " if is_continuation else ". ").join(filter(None, [rest, description]))
    return f"- `{name}`: {text}" if text else f"- `{name}`"


def render_docstring(value: Any, internal_names: Container[str] = ()) -> str:
    """Convert a numpydoc docstring to Markdown, without the items in `internal_names`."""
    summary, *sections = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(value) or "")
    blocks = [summary.strip()]
    for title, body in zip(sections[::2], map(str.strip, sections[1::2]), strict=True):
        if title == "Examples":
            body = f"```pycon\n{body}\n```"
        elif title != "Notes":
            items = re.split(r"\n+(?=\S)", body)
            public = [item for item in items if re.split(r"[\s,]", item)[0] not in internal_names]
            body = "\n".join(map(render_item, public))
        blocks += [f"**{title}**", body]
    return "\n\n".join(blocks)


def iterate_members(owner: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and properties that torchfos documents, starting with any `fit`."""
    names = dict.fromkeys(name for base in owner.__mro__ for name in vars(base))
    for name in sorted(names, key=lambda name: name != "fit"):
        if name.startswith("_") and name != "__call__":
            continue
        member = getattr(owner, name, None)
        if isinstance(member, property | cached_property):
            function = member.fget if isinstance(member, property) else member.func
        else:
            function = getattr(member, "__func__", member)
        is_own = inspect.isfunction(function) and function.__module__.startswith("torchfos")
        if is_own and function.__doc__:
            yield name, member


def render_links(names: Iterable[str]) -> str:
    return ", ".join(f"[`{name}`](#{name.lower()})" for name in sorted(names, key=str.lower))


def render_entry(name: str, value: Any, level: int = 2) -> Iterator[str]:
    internal_names = INTERNAL_MEMBERS.get(name, "").split()
    yield f"{'#' * level} {name}"
    if callable(value) and name not in (*RESULT_TYPES, "InputError"):
        yield render_signature(name, value)
    yield render_docstring(value, internal_names)
    if inspect.isfunction(value):
        annotation = get_annotations(value, format=Format.STRING).get("return", "")
        if returned := RESULT_TYPES.keys() & re.findall(r"\w+", annotation):
            yield f"Result type: {render_links(returned)}."
    elif inspect.ismodule(value):
        for member in value.__all__:
            yield from render_entry(f"{name}.{member}", getattr(value, member), level)
    elif inspect.isclass(value):
        for member, method in iterate_members(value):
            if member not in internal_names:
                yield from render_entry(f"{name}.{member}", method, level + 1)


def render_page() -> str:
    values = {name: getattr(torchfos, name) for name in sorted(torchfos.__all__, key=str.lower)}
    values = {name: value for name, value in values.items() if name not in RESULT_TYPES}
    index = [render_links(values), f"Result types: {render_links(RESULT_TYPES)}"]
    entries = [block for item in (values | RESULT_TYPES).items() for block in render_entry(*item)]
    return "\n\n".join([INTRODUCTION, *index, *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
