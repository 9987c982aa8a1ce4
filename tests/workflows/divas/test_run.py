import base64
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from helpers.divas_cases import compute_max_angle, simulate_blocks

from torchfos import DIVAS, InputError, run_divas
from torchfos.config.divas import BlockSettings, DivasConfig, QualityControl
from torchfos.config.loader import load_config
from torchfos.divas.validation import MAX_BLOCKS
from torchfos.io.tables.connectivity import read_connectivity_matrix
from torchfos.workflows.divas.loading import load_study_data

ROOT = Path(__file__).parents[3]
IDS = [f"{number:03}" for number in range(60)]


def make_frame(values, ids=IDS, prefix="t"):
    names = [f"{prefix}{j}" for j in range(values.shape[1])]
    return pd.DataFrame(values, pd.Index(ids, name="id"), names)


def write_tables(directory, tables, **keys):
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv")
    blocks = {name: directory / f"{name}.csv" for name in tables}
    return {"blocks": blocks, "id": "id", "output": directory / "run", "permutations": 2} | keys


def load_data(study):
    return load_study_data(load_config(study, DivasConfig))


def extract_figure_text(page):
    images = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page)
    trees = (ElementTree.fromstring(base64.b64decode(picture)) for picture in images)
    return {text for tree in trees for text in tree.itertext()}


@pytest.fixture
def tables():
    blocks, _ = simulate_blocks({"AB": 1, "B": 1}, {"A": 15, "B": 40}, 60, 0)
    return {name: make_frame(block, prefix=name) for name, block in blocks.items()}


def test_run_matches_estimator_with_escaped_trait_names(tmp_path, tables):
    special_names = ["=1+1", "<script>alert(1)</script>", "$x^$", "年齢"]
    tables["A"].columns = [*special_names, *tables["A"].columns[4:]]
    divas = DIVAS().fit(tables)
    tables["A"]["<b>flat</b>"] = 1
    run_divas(write_tables(tmp_path, tables | {"B": tables["B"][::-1]}))

    run = tmp_path / "run"
    ranks = pd.read_csv(run / "ranks.csv", index_col="blocks")
    assert ranks["rank"].to_dict() == {"A+B": 1, "B": 1}
    assert ranks["chance_max"].to_dict() == {"A+B": 0, "B": 2}
    scores = pd.read_csv(run / "scores.csv", dtype={"id": str})
    assert list(scores["id"]) == IDS
    assert np.allclose(scores[["A+B:1"]], divas.scores_["A", "B"])
    loadings, p_values = (pd.read_csv(run / f"{kind}/A.csv") for kind in ("loadings", "jackstraw"))
    assert loadings["trait"][0] == "'=1+1"
    assert np.allclose(loadings[["A+B:1"]], divas.loadings_["A", "B"]["A"])
    test = divas.jackstraw(("A", "B"), "A")
    assert np.allclose(p_values["A+B"], test.p_values)
    significant = pd.read_csv(run / "significant.csv").query("block == 'A' and test == 'A+B'")
    assert list(significant["trait"]) == list(loadings["trait"][test.significant])
    page = (run / "report.html").read_text("utf-8")
    assert "A and B share 1 direction" in page
    (path,) = (run / "tables").glob("traits_A?B?1_A.csv")
    expected = loadings.sort_values("A+B:1", key=abs, ascending=False).head(100)
    assert list((traits := pd.read_csv(path))["trait"]) == list(expected["trait"])
    assert np.allclose(traits["loading"], expected["A+B:1"])
    assert "&lt;b&gt;flat" in page
    assert "<script>alert" not in page
    assert set(special_names) <= extract_figure_text(page)


def test_family_split_reproduces_matrix_loadings_shared_with_genotypes(tmp_path):
    rng, n = np.random.default_rng(0), 130
    ids = [f"s{number}" for number in range(n)]
    blocks, true_scores = simulate_blocks({"FG": 1}, {"F": 45}, n, 0)
    for name, edges in zip(ids, blocks["F"], strict=True):
        matrix = np.zeros((10, 10))
        matrix[np.triu_indices(10, 1)] = edges
        (tmp_path / name).mkdir()
        np.savetxt(tmp_path / name / f"{name}_fc.txt", matrix + matrix.T)
    frequencies = 0.5 + true_scores["F", "G"] * rng.uniform(-1.2, 1.2, 3000)
    calls = rng.binomial(2, frequencies.clip(0, 1)).astype(float)
    calls[0, :400] = np.nan
    to_bed(tmp_path / "g.bed", calls, {"iid": ids})
    families = dict(zip(ids, np.arange(n) % 60, strict=True))
    subjects = pd.DataFrame({"id": ids, "family": families.values(), "sex": ["F", "M"] * 65})
    subjects.to_csv(tmp_path / "people.tsv", sep="\t", index=False)
    regions = pd.DataFrame({"group": ["left", "right"] * 5, "region": list("abcdefghij")})
    regions.to_csv(tmp_path / "regions.csv", index=False)
    (tmp_path / "study.yaml").write_text(
        "blocks:\n  F: {matrices: '{id}/{id}_fc.txt', groups: regions.csv}\n  G: g.bed\n"
        "subjects: people.tsv\nfamilies: family\ncolor_by: sex\npermutations: 2\noutput: run\n"
    )
    divas = run_divas(tmp_path / "study.yaml")

    run = tmp_path / "run"
    assert divas.ranks_ == {("F", "G"): 1}
    first, second = (pd.read_csv(run / f"{part}scores.csv")["id"] for part in ("", "validation/"))
    assert sorted(first.map(families)) == sorted(second.map(families)) == list(range(60))
    dropped = pd.read_csv(run / "dropped.csv").query("kind == 'subject'").set_index("name")
    assert sorted([*first, *second, *dropped.index]) == sorted(ids)
    assert "lacks a call" in dropped["reason"]["s0"]
    expected = true_scores["F", "G"][[ids.index(name) for name in first]]
    assert compute_max_angle(divas.scores_["F", "G"], expected - expected.mean()) < 12
    loadings = pd.read_csv(run / "loadings/F.csv", index_col="trait")["F+G:1"]
    assert loadings.index[9] == "b to c"
    assert abs(np.corrcoef(loadings, blocks["F"].T @ true_scores["F", "G"][:, 0])[0, 1]) > 0.95
    agreement = pd.read_csv(run / "agreement.csv")
    assert agreement[["block", "reproduced"]].to_numpy().tolist() == [["F", True]]
    assert {"left", "right", "M", "PC1"} <= extract_figure_text(
        (run / "report.html").read_text("utf-8")
    )


def test_noise_blocks_produce_empty_report(tmp_path):
    blocks, _ = simulate_blocks({}, {"A": 20, "B": 30}, 60, 0)
    run_divas(write_tables(tmp_path, {name: make_frame(block) for name, block in blocks.items()}))
    assert pd.read_csv(tmp_path / "run/ranks.csv").empty
    assert "B has no component" in (tmp_path / "run/report.html").read_text("utf-8")


def test_preprocessing_records_dropped_subjects_and_traits(tmp_path, tables):
    table = tables["A"]
    table["A0"] *= 1e-3
    table.iloc[:40, 1] = table.iloc[5, 2] = table.iloc[59] = np.nan
    table["A3"] = np.where(np.arange(60) % 2, 0.1 + 0.2, 0.3)
    table.iloc[59] = np.nan
    study = write_tables(tmp_path, {"A": table, "B": tables["B"][1:]})
    study["blocks"]["A"] = {"table": tmp_path / "A.csv", "min_variance": 5e-3, "standardize": "yes"}
    data = load_data(study)
    assert data.dropped.set_index("name")["reason"].to_dict() == {
        "000": "not in this block",
        "059": "all values are missing",
        "A0": "variance below 0.005",
        "A1": "missing in over 50% of subjects",
        "A3": "constant",
    }
    assert len(data.notes) == 6
    kept = table.iloc[1:59].drop(columns=["A0", "A1", "A3"])
    values = data.discovery.blocks["A"].values
    assert np.allclose(
        (values - values[0])[kept.notna()], (kept - kept.iloc[0]).to_numpy()[kept.notna()]
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: t.rename(index=lambda name: f"x{name}"), "only 0 of its 60 ids match"),
        (lambda t: t.rename(index={"007": "sub-7"}), "'sub-7' for '007'"),
        (lambda t: t.rename(index={"007": "008"}), "duplicate id: 008"),
        (lambda t: t.assign(B3=["high", *t["B3"][1:]]), "subject 000, column 'B3': 'high'"),
        (lambda t: t.T, "transposed"),
        (lambda t: t.T.rename_axis("id"), "transposed"),
        (lambda t: t.T.rename_axis("gene"), "transposed"),
        (lambda t: t[:0], "no subjects"),
        (lambda t: t[[]], "no columns of numbers"),
        (lambda t: t * np.nan, "block is empty"),
        (lambda t: t * 0, r"block is empty.*constant \(40\)"),
        (lambda t: t[:4], "only 4 subjects"),
    ],
)
def test_invalid_block_error_names_cause(tmp_path, tables, corrupt, message):
    with pytest.raises(InputError, match=message) as error:
        run_divas(write_tables(tmp_path, tables | {"B": corrupt(tables["B"])}))
    assert "B.csv" in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("corner", ["id", None])
def test_transposed_tables_are_rejected(tmp_path, tables, corner):
    transposed = {name: table.T.rename_axis(corner) for name, table in tables.items()}
    with pytest.raises(InputError, match="transposed"):
        load_data(write_tables(tmp_path, transposed))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"blocks": {"../A": "a.csv"}}, "rename '../A'"),
        ({"blocks": {"A+B": "a.csv"}}, r"rename 'A\+B'"),
        ({"blocks": {"a": "a.csv", "A": "a.csv"}}, "only in case"),
        ({"blocks": {f"b{k}": "a.csv" for k in range(MAX_BLOCKS + 1)}}, "1 to 12"),
        ({"blocks": {"A": {"table": "a.csv", "plink": "a.bed"}}}, "exactly one of"),
        ({"blocks": {"A": {"table": "a.csv", "standardise": True}}}, "unknown key"),
        ({"blocks": {"A": {"matrices": "a.csv"}}}, "needs {id}"),
        ({"blocks": {"A": {"run": "fit", "pca": True}}}, "do not apply"),
        ({"blocks": {"A": {"run": "fit", "noise": 1}}}, "set smooth to false"),
        ({"blocks": {"A": None}}, "blocks.A"),
        ({"families": "family"}, "name it in subjects"),
        ({"covariates": "age"}, "name it in subjects"),
        ({"subjects": "s.csv", "covariates": "age", "outcomes": "age"}, "cannot be an outcome"),
        ({"blocks": {"A": {"plink": "a.bed", "reverse": "x"}}}, "table blocks only"),
    ],
)
def test_invalid_config_is_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        load_config({"blocks": {"A": "a.csv"}, "output": "run"} | keys, DivasConfig)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0,1.5,2\n1.5,0,3\n2,3,0\n", None),
        ("  0  1.5  2 \r\n 1.5  0  3 \r\n  2  3  0 \r\n\r\n", None),
        ("\ufeff0;1,5;2;\n1,5;0;3;\n2;3;0;\n", None),
        (",1.5,2\n1.5,,3\n2,3,\n", None),
        ("# z\ninf\t1.5\t2\n1.5\tinf\t3\n2\t3\tinf\n", None),
        ("0,0,0\n1.5,0,0\n2,3,0\n", None),
        (",0,1,2\n0,0,1.5,2\n1,1.5,0,3\n2,2,3,0\n", None),
        ("0,1,2\n0,1.5,2\n1.5,0,3\n2,3,0\n", None),
        ("a,b,c\n0,1.5,2\n1.5,0,3\n2,3,0\n", list("abc")),
        ('"a" "b" "c"\n"a" 0 1.5 2\n"b" 1.5 0 3\n"c" 2 3 0\n', list("abc")),
        ("Node\t7\t8\t9\n7\t0\t1.5\t2\n8\t1.5\t0\t3\n9\t2\t3\t0\n", list("789")),
        ("Node,a,b,c\na,0,1.5,2\nb,1.5,0,3\nc,2,3,0\n", list("abc")),
    ],
)
def test_matrix_reader_accepts_common_dialects(tmp_path, text, labels):
    (tmp_path / "m.csv").write_text(text, "utf-8")
    matrix, actual_labels = read_connectivity_matrix(tmp_path / "m.csv")
    assert (matrix[np.triu_indices(len(matrix), 1)].tolist(), actual_labels) == (
        [1.5, 2, 3],
        labels,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n1,0\n", "2 regions"),
        ("a,c,b\n0,1,2\n1,0,3\n2,3,0\n", "another order"),
        (",a,b,c\nb,1,0,3\na,0,1,2\nc,2,3,0\n", "in other orders"),
        ("Title,,\n0,1,2\n1,0,3\n2,3,0\n", "starts with 'Title"),
        (",1.5,2\n1.5,0,3\n2,3,0\n", "starts with '1.5, 2'"),
        ("0,1,2\n1,0,3\n2,3", "row 3 has 2 values"),
        ("0,1,2\n1,0,x\n2,3,0\n", "row 2, column 3: 'x'"),
    ],
)
def test_invalid_matrix_error_names_file(tmp_path, text, message):
    for name in IDS[:12]:
        (tmp_path / f"{name}.csv").write_text("a,b,c\n0,1,2\n1,0,3\n2,3,0\n")
    (tmp_path / "005.csv").write_text(text)
    with pytest.raises(InputError, match=rf"005\.csv.*{message}"):
        load_data({"blocks": {"F": tmp_path / "{id}.csv"}, "output": "run"})


def test_command_exits_with_status_2_on_invalid_input(tmp_path):
    (tmp_path / "study.yaml").write_text("blocks: {A: a.csv}\noutput: run\n")
    command = [Path(sys.executable).with_name("torchfos"), "divas", tmp_path / "study.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, f"error: {tmp_path}/a.csv: no such file\n")


def test_nutrimouse_shared_score_matches_genotype(shared_data, tmp_path):
    directory = shared_data / "multiblock" / "nutrimouse"
    blocks = {name: directory / f"{name}.csv" for name in ("gene", "lipid")}
    divas = run_divas({"blocks": blocks, "output": tmp_path})
    wild = pd.read_csv(directory / "labels.csv")["genotype"] == "wt"
    assert (
        compute_max_angle(divas.scores_["gene", "lipid"], (wild - wild.mean()).to_numpy()[:, None])
        < 35
    )
    assert "gene and lipid share" in (tmp_path / "report.html").read_text("utf-8")


def test_examples_load_and_manual_lists_every_key():
    assert load_config(ROOT / "configs/divas.yaml", DivasConfig).blocks["genetics"].pca
    assert load_config(ROOT / "configs/divas-surfaces.yaml", DivasConfig).blocks["shape"].smooth
    manual = (ROOT / "docs/divas.md").read_text("utf-8")
    for section in (DivasConfig, BlockSettings, QualityControl):
        assert [key for key in section.model_fields if f"`{key}`" not in manual] == []
