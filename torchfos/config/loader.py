"""Parsing of a YAML file or a dict into a validated pydantic model.

YAML's implicit typing is disabled: `no`, `007` and `1e-3` are all read as text, and the field's
type decides whether each is a flag, a label or a number.
"""

import os
import re
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from torchfos.base.errors import InputError
from torchfos.base.formatting import suggest_name
from torchfos.base.limits import MAX_STUDY_BYTES
from torchfos.config.study import StudyConfig
from torchfos.io.files import FilePath, read_file
lazy from torchfos.config.divas import DivasConfig

type StudySource = FilePath | Mapping[str, Any]


def load_study_config(
    source: StudySource | StudyConfig,
    *,
    overrides: Mapping[str, Any] | None = None,
    local: bool = False,
    errors: list[str] | None = None,
) -> StudyConfig:
    """Parse a study file or dict, and apply `overrides`.

    Parameters
    ----------
    overrides
        Study keys that are merged section by section. A value of None changes nothing, and a
        relative path starts at the working directory.
    local
        Remove the `cluster` section.
    errors
        Receives the messages about unknown keys, which then raise no InputError.
    """
    if isinstance(source, StudyConfig):
        config = source
    elif "blocks" in (content := read_config_content(source)):
        raise InputError(f"{format_source(source)}: has `blocks`, so it is for `torchfos divas`")
    else:
        config = _validate_content(content, source, StudyConfig, errors)
    if _merge_overrides(None, overrides):
        content = _merge_overrides(config.model_dump(exclude_none=True), overrides)
        config = _validate_content(content, content, StudyConfig, errors)
    return config.model_copy(update={"cluster": None}) if local else config


def load_any_config(
    source: StudySource, errors: list[str] | None = None
) -> StudyConfig | DivasConfig:
    """Parse a study of either type; one with `blocks` is a DIVAS study."""
    content = read_config_content(source)
    if "blocks" in content:
        return _validate_content(content, source, DivasConfig)
    return _validate_content(content, source, StudyConfig, errors)


def load_config[Schema: BaseModel](source: StudySource | Schema, schema: type[Schema]) -> Schema:
    """Parse a YAML file or a dict as `schema`. An InputError lists every invalid key."""
    if isinstance(source, BaseModel):
        return schema.model_validate(source)
    return _validate_content(read_config_content(source), source, schema)


def format_source(source: object) -> str:
    """Return the name of a study in error messages: its path, or else `study`."""
    return str(source) if isinstance(source, str | os.PathLike) else "study"


def read_config_content(source: StudySource) -> dict[str, Any]:
    """Return the keys and values of `source` without validating them."""
    return dict(source) if isinstance(source, Mapping) else _read_yaml(Path(source))


def _validate_content[Schema: BaseModel](
    content: dict[str, Any],
    source: StudySource,
    schema: type[Schema],
    errors: list[str] | None = None,
) -> Schema:
    directory = None if isinstance(source, Mapping) else Path(source).absolute().parent
    context = {"base_directory": directory}
    try:
        return schema.model_validate(content, context=context)
    except ValidationError as error:
        details = error.errors()
    causes_by_key: dict[str, list[str]] = {}
    for detail in details:
        key, cause = _describe_error(detail, content, schema)
        causes_by_key.setdefault(key, []).append(cause)
    messages = [
        ": ".join(filter(None, (format_source(source), key, "; or ".join(dict.fromkeys(causes)))))
        for key, causes in causes_by_key.items()
    ]
    if errors is not None:
        with suppress(ValidationError):
            config = schema.model_validate(content, context=context, extra="ignore")
            errors += messages
            return config
    raise InputError(*messages)


def _merge_overrides(base: Any, override: Any) -> Any:
    """Merge recursively, dropping None values and empty sections."""
    if not isinstance(override, Mapping):
        return base if override is None else override
    base = base or {}
    merged = base | {key: _merge_overrides(base.get(key), value) for key, value in override.items()}
    return {key: value for key, value in merged.items() if value is not None} or None


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile(r"(~|null|)\Z"), ["~", "n", ""]
)


def _read_yaml(path: Path) -> dict[str, Any]:
    file = read_file(path, MAX_STUDY_BYTES)
    # Text that is copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(
        r"(?m)^[ \xa0-]+|[:,]\xa0+", lambda match: match[0].replace("\xa0", " "), file.decode_text()
    )
    with file.wrap_parse_errors("YAML"):
        try:
            content = yaml.load(text, _TextLoader)
        except yaml.MarkedYAMLError as error:
            line_index = error.problem_mark.line if error.problem_mark else 0
            line = [*text.splitlines(), ""][line_index]
            hint = ""
            if "\t" in line:
                hint = "; use spaces, not tabs"
            elif re.search(r"\{\w+\}", line):
                hint = "; put quotes around a path that starts with { or is inside {...} or [...]"
            raise InputError(f"{path}: line {line_index + 1}: {error.problem}{hint}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: is not a study file, which has lines of `key: value`")
    # A key without a value, such as a section whose lines are commented out, is not set.
    return {key: value for key, value in content.items() if value is not None}


def _describe_error(detail: ErrorDetails, content: Any, schema: type[BaseModel]) -> tuple[str, str]:
    """Return the dotted key of a validation error, and its cause."""
    location, keys = detail["loc"], []
    if schema is StudyConfig and location[:1] == ("settings",):
        location = location[1:]
    for step in location:
        # pydantic also names union members and expanded shorthands, which are not in the file.
        if isinstance(content, Mapping) and step in content:
            keys.append(str(step))
            content = content[step]
    match detail["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument":
            return ".".join(keys), f"unknown key{_suggest_key(location, schema)}"
        case "missing":
            return ".".join([*keys, str(location[-1])]), "this key is required"
        case "value_error":
            return ".".join(keys), str(detail["ctx"]["error"])
        case "model_type" | "dict_type":
            expected = "should be a section of `key: value` lines"
        case "tuple_type" | "list_type":
            expected = "should be a list such as [a, b]"
        case _:
            expected = detail["msg"].removeprefix("Input ")
    return ".".join(keys), f"{expected}, not {reprlib.Repr(maxlevel=1).repr(detail['input'])}"


def _suggest_key(location: tuple[int | str, ...], schema: type[BaseModel]) -> str:
    """Suggest a similar key of the same section, or the same key of another section."""
    name, keys = str(location[-1]), list(_iterate_keys(schema))
    siblings = [key.rpartition(".")[2] for key in keys if key.startswith(f"{location[0]}.")]
    top_level_keys = [key for key in keys if "." not in key]
    exact_matches = [key for key in keys if key.rpartition(".")[2] == name]
    hint = suggest_name(name, siblings if len(location) > 1 else top_level_keys)
    return hint or (f" (did you mean '{exact_matches[0]}'?)" if exact_matches else "")


def iterate_sections(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the models that occur in a field's type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from iterate_sections(argument)


def _iterate_keys(schema: type[BaseModel]) -> Iterator[str]:
    """Yield every dotted key that a file of this `schema` may have."""
    for name, field in schema.model_fields.items():
        prefix = "" if name == "settings" else f"{name}."
        if prefix:
            yield name
        for section in iterate_sections(field.annotation):
            yield from (prefix + key for key in _iterate_keys(section))
