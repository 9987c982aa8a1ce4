"""Packages import only from earlier ones, modules form no cycle, and libraries are declared."""

import ast
import configparser
import graphlib
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NUMERICAL_PACKAGES = ["base", "mesh", "kernels", "lddmm", "stats", "estimators", "divas"]
PACKAGES = [*NUMERICAL_PACKAGES, "io", "config", "cohort", "results", "store", "report"]
PACKAGES += ["execution", "workflows", "evaluation"]
LAYERS = [*PACKAGES, "nn", "__init__", "cli", "__main__"]
# `Cohort.from_study` calls the loader, which builds a `Cohort`.
EXEMPT_IMPORT = ("torchfos.cohort.cohort", "torchfos.cohort.loading.load")
# GPU hosts that run the numerical packages from the source tree need not have these.
APPLICATION_LIBRARIES = {"nibabel", "nilearn", "pydantic", "yaml", "typer", "matplotlib"}


def list_imported_names(path, package):
    """Yield each dotted name that a file imports: eagerly, lazily or inside a function."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else ()
            prefix = [*parents, *filter(None, [node.module])]
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


def build_import_graph(root):
    """Map each module of torchfos to the modules and top-level libraries that it imports."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts): path
        for path in root.glob("torchfos/**/*.py")
    }

    def resolve_module(name):
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        return next((each for each in candidates if each in paths), name.partition(".")[0])

    return {
        module: {
            imported
            for imported in map(resolve_module, list_imported_names(path, module.split(".")[:-1]))
            if (module, imported) != EXEMPT_IMPORT
        }
        for module, path in paths.items()
    }


def find_layer_violations(graph):
    ranks = {module: LAYERS.index(module.split(".")[1]) for module in graph}
    return [
        (module, imported)
        for module, imports in graph.items()
        for imported in imports & graph.keys()
        if ranks[imported] > ranks[module]
    ]


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def write_modules(root, sources):
    for name, source in sources.items():
        (root / "torchfos" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "torchfos" / name).write_text(source)


@pytest.fixture(scope="module")
def graph():
    return build_import_graph(ROOT)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("torchfos/*/__init__.py")} == set(PACKAGES)


def test_packages_import_only_from_earlier_layers(graph):
    assert not find_layer_violations(graph)


def test_modules_form_no_cycle(graph):
    assert not find_cycle(graph)


def test_every_internal_import_resolves(graph):
    assert not [module for module, imports in graph.items() if "torchfos" in imports]


@pytest.mark.parametrize(
    "statement",
    [
        "import torchfos.io.reader",
        "lazy from torchfos.io import reader",
        "lazy from torchfos.io.reader import read",
        "def load():\n    from ..reader import read",
    ],
)
def test_planted_cycle_is_detected(tmp_path, statement):
    write_modules(tmp_path, {"io/reader.py": "import torchfos.io.formats.ply"})
    write_modules(tmp_path, {"io/formats/ply.py": ""})
    assert not find_cycle(build_import_graph(tmp_path))
    write_modules(tmp_path, {"io/formats/ply.py": statement})
    cycle = find_cycle(build_import_graph(tmp_path))
    assert set(cycle) == {"torchfos.io.reader", "torchfos.io.formats.ply"}


def test_planted_layer_violation_is_detected(tmp_path):
    write_modules(tmp_path, {"io/formats/ply.py": "lazy from torchfos import cli", "cli.py": ""})
    violations = find_layer_violations(build_import_graph(tmp_path))
    assert violations == [("torchfos.io.formats.ply", "torchfos.cli")]


def test_numerical_packages_import_no_application_library(graph):
    assert not [
        (module, imports & APPLICATION_LIBRARIES)
        for module, imports in graph.items()
        if module.split(".")[1] in NUMERICAL_PACKAGES and imports & APPLICATION_LIBRARIES
    ]


def test_setup_declares_exactly_the_imported_libraries(graph):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    declared = set(re.findall(r"(?m)^[\w-]+", setup["options"]["install_requires"].lower()))
    libraries = set().union(*graph.values()) - graph.keys() - sys.stdlib_module_names
    libraries.add("nilearn")  # `importlib.resources` imports it by name, for fsaverage5.
    distributions = packages_distributions()
    imported = {distributions.get(name, [name])[0].lower().replace("_", "-") for name in libraries}
    assert declared == imported
