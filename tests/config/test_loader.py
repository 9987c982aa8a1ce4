import runpy
from pathlib import Path

import pytest
from helpers.studies import get_input_error_message

from torchfos.config.divas import DivasConfig
from torchfos.config.loader import load_any_config, load_study_config
from torchfos.lddmm.options import StoppingCriteria
from torchfos.stats.options import ValidationOptions

ROOT = Path(__file__).parents[2]
BASE = "subjects: subjects.csv\nsurfaces: surf/{id}.gii\n"


def load_text(directory, text):
    (directory / "study.yaml").write_text(text)
    return load_study_config(directory / "study.yaml")


@pytest.mark.parametrize("label", ["no", "007", "1e-3", "None", "1:30", "2020-01-01", "true"])
def test_label_is_parsed_as_text(tmp_path, label):
    study = load_text(tmp_path, BASE + f"label: {{column: on, positive: {label}}}")
    assert (study.label.column, study.label.positive) == ("on", label)


def test_settings_are_coerced_to_field_types(tmp_path):
    study = load_text(
        tmp_path,
        BASE + "keep_size: yes\nseed: 010\nmodel: {epsilon: 1e-3}\nkernel:\ncovariates: age",
    )
    settings = study.settings
    assert (settings.keep_size, settings.seed, settings.model.epsilon) == (True, 10, 0.001)
    assert (settings.kernel.widths, study.covariates) == (None, ("age",))


def test_no_break_spaces_separate_like_spaces(tmp_path):
    text = BASE + "label:\n  column: group\ncovariates: [age, sex]\nexclude:\n  - s1\n"
    assert load_text(tmp_path, text.replace(" ", "\xa0")) == load_text(tmp_path, text)
    assert load_text(tmp_path, BASE + "id: a\xa0b").id == "a\xa0b"


def test_paths_are_relative_to_the_study_file(tmp_path, monkeypatch):
    (tmp_path / "a {b}").mkdir()
    monkeypatch.chdir(tmp_path)
    study = load_text(
        Path("a {b}"), BASE + "maps: {depth: {array: 2}}\noutput: /runs/a\nlabel: group"
    )
    assert (study.subjects, study.output) == (tmp_path / "a {b}/subjects.csv", Path("/runs/a"))
    assert study.surfaces == {"surface": (f"{tmp_path}/a {{{{b}}}}/surf/{{id}}.gii",)}
    assert load_study_config(study.model_dump(mode="json")) == study
    assert (
        load_study_config({"subjects": "a.csv", "freesurfer": Path("b")}).subjects
        == tmp_path / "a.csv"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BASE + "keep_sise: true", "keep_sise: unknown key (did you mean 'keep_size'?)"),
        (BASE + "validation: {fold: 3}", "validation.fold: unknown key (did you mean 'folds'?)"),
        (BASE + "folds: 3", "folds: unknown key (did you mean 'validation.folds'?)"),
        (BASE + "validation: {folds: 1}", "validation.folds: should be greater than or equal to 2"),
        (BASE + "settings: {seed: 1}", "settings: unknown key"),
        (BASE + "blocks: {a: b}", "is for `torchfos divas`"),
        (BASE + "seed: 1\nseed: 2", "line 4: the key 'seed' is given twice"),
        (BASE + "mask: {id}.txt", "put quotes around a path"),
        (BASE + "model:\n\tkind: flda", "use spaces, not tabs"),
        (BASE + "model: flda", "model: should be a section"),
        (BASE + "maps: {a: {left: a, right: b}}", "maps.a: has the parts left, right"),
        (BASE + "mask: {array: cortex}", "mask: give a `file`, or `template`"),
        (BASE + "freesurfer: subjects", "not both"),
        (BASE + "seed: !!python/object/apply:os.getpid []", "line 3"),
        ("subjects: a.csv\nmaps: {a: b}", "the `template` they lie on"),
        (
            "subjects: a\nfreesurfer: {folder: b, resolution: 642}\nmask: c",
            "different vertex order",
        ),
        ("surfaces: a", "subjects: this key is required"),
        ("id,group\na,b", "is not a study file"),
        ("", "is empty"),
        pytest.param("a: " + "[" * 1000, "cannot be read as YAML", id="deep"),
        pytest.param("#" * 300_000, "limit of 262,144 bytes", id="long"),
    ],
)
def test_invalid_study_error_names_the_file(tmp_path, text, cause):
    message = get_input_error_message(load_text, tmp_path, text)
    assert message.startswith(str(tmp_path / "study.yaml"))
    assert cause in message


def test_dump_has_settings_at_the_top_level(tmp_path):
    study = load_text(tmp_path, BASE + "seed: 3")
    content = study.model_dump(exclude={"device", "cluster"})
    assert next(iter(content)) == "keep_size"
    assert content["seed"] == 3
    assert not content.keys() & {"settings", "device", "cluster"}


def test_overrides_are_merged_by_section(tmp_path):
    study = load_text(tmp_path, BASE + "label: group\nvalidation: {folds: 3}\noutput: run")
    overrides = {"validation": {"repeats": 2}, "label": {"positive": "AD"}, "output": None}
    merged = load_study_config(tmp_path / "study.yaml", overrides=overrides)
    assert merged.settings.build_validation_options() == ValidationOptions(3, 2)
    assert (merged.label.column, merged.label.positive) == ("group", "AD")
    assert (merged.output, merged.surfaces) == (tmp_path / "run", study.surfaces)


def test_local_removes_the_cluster_section(tmp_path):
    study = load_text(tmp_path, BASE + "cluster: {}")
    assert study.cluster.tasks == 20
    assert load_study_config(study, local=True).cluster is None


def test_unknown_keys_are_collected_on_request(tmp_path):
    (tmp_path / "study.yaml").write_text(BASE + "maks: a\nseed: 2")
    errors = []
    assert load_study_config(tmp_path / "study.yaml", errors=errors).settings.seed == 2
    assert errors == [f"{tmp_path}/study.yaml: maks: unknown key (did you mean 'mask'?)"]


@pytest.mark.parametrize(("correspond", "expected"), [(True, "landmarks"), (False, "varifold")])
def test_registration_options_resolve_auto(tmp_path, correspond, expected):
    text = BASE + "registration: {tolerance: 0.5}\nkernel: {widths: [2]}\ndevice: cpu"
    settings = load_text(tmp_path, text).settings.resolve_data_term(correspond)
    options = settings.build_registration_options()
    assert options.data_term == expected
    assert options.stopping == StoppingCriteria(0.5)
    assert options.kernel.widths == (2,)


def test_blocks_key_selects_the_divas_schema():
    assert isinstance(load_any_config(ROOT / "configs/divas.yaml"), DivasConfig)
    assert load_any_config(ROOT / "configs/minimal.yaml").has_shape


def test_nested_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"  - &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
    assert (
        len(get_input_error_message(load_text, tmp_path, f"{BASE}seed:\n  - &a0 [x]\n{levels}"))
        < 1000
    )


@pytest.mark.parametrize("name", ["freesurfer", "hcp", "spharm"])
def test_example_studies_are_valid(name):
    assert len(load_study_config(ROOT / f"configs/{name}.yaml").parts) == 2


def test_the_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/study_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["render_page"](), (
        "run scripts/study_reference.py"
    )
