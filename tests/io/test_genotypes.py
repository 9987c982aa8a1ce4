from fractions import Fraction
from math import factorial

import numpy as np
import pytest
from bed_reader import to_bed
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from torchfos import InputError
from torchfos.io.plink import PlinkReader
from torchfos.stats import genotype_qc
from torchfos.stats.genotype_qc import (
    SnpFilter,
    compute_hardy_weinberg_p_values,
    compute_missing_fractions,
    find_exclusion_reasons,
)

FILTER = SnpFilter(max_missing=0.05, min_maf=0.05, min_hwe_p=1e-6, max_r2=0.3, window=5)
SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def test_hardy_weinberg_equals_exact_enumeration():
    counts = np.random.default_rng(0).integers(0, 9, (200, 3))
    for (a, h, b), p_value in zip(
        counts.tolist(), compute_hardy_weinberg_p_values(counts), strict=True
    ):
        weights = {
            shift: Fraction(
                2 ** (h + 2 * shift),
                factorial(a - shift) * factorial(h + 2 * shift) * factorial(b - shift),
            )
            for shift in range(-(h // 2), min(a, b) + 1)
        }
        tail_weight = sum(weight for weight in weights.values() if weight <= weights[0])
        assert p_value == pytest.approx(float(tail_weight / sum(weights.values())))


def test_each_excluded_snp_has_its_reason(tmp_path):
    calls = np.random.default_rng(0).binomial(2, 0.4, (200, 8)).astype(float)
    calls[:11, 0] = np.nan
    calls[:10, 1] = np.nan
    calls[10:, 2] = 0
    calls[:, 3] = 1
    calls[:, 5] = 2 - calls[:, 4]
    calls[:, 6] = calls[:, 4]
    to_bed(tmp_path / "g.v2.bed", calls, {"chromosome": ["1"] * 6 + ["2", "X"]})
    plink = PlinkReader(tmp_path / "g.v2")
    reasons = [reason.split(" ")[0] for reason in find_exclusion_reasons(plink, range(200), FILTER)]
    assert reasons == ["missing", "", "minor", "Hardy-Weinberg", "", "r²", "", "not"]
    assert np.array_equal(compute_missing_fractions(plink), np.isnan(calls).mean(1))
    assert np.array_equal(plink.read_dosages([30, 20], np.array([4])), calls[[30, 20], 4:5])


def test_batched_pruning_equals_reference_loop(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    calls = rng.binomial(2, 0.5, (100, 150)).astype(float)
    for snp in range(1, 150):
        is_copied = rng.random(100) < 0.8
        calls[is_copied, snp] = calls[is_copied, max(0, snp - rng.integers(1, 8))]
    to_bed(tmp_path / "g.bed", calls)
    squared_correlations, retained = np.corrcoef(calls.T) ** 2, []
    for snp in range(150):
        if all(squared_correlations[snp, other] <= 0.3 for other in retained if snp - other <= 5):
            retained.append(snp)
    monkeypatch.setattr(genotype_qc, "_MAX_CALLS_PER_CHUNK", 4000)
    monkeypatch.setattr(genotype_qc, "_PRUNING_BATCH_SIZE", 16)
    reasons = find_exclusion_reasons(PlinkReader(tmp_path / "g.bed"), range(100), FILTER)
    assert np.flatnonzero(reasons == "").tolist() == retained
    assert 20 < len(retained) < 130


@pytest.mark.parametrize(("suffix", "length"), [("bed", 0), ("bed", 30), ("fam", 0), ("bim", 17)])
def test_truncated_plink_file_is_reported(tmp_path, suffix, length):
    to_bed(tmp_path / "g.bed", np.ones((40, 9)))
    path = tmp_path / f"g.{suffix}"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"g\.bed: (cannot be read|is empty)"):
        compute_missing_fractions(PlinkReader(tmp_path / "g.bed"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["f a#1", "f b#1", "g c#1"], ["a#1", "b#1", "c#1"]),
        (["a 1", "b 1", "c 1"], ["a", "b", "c"]),
        (["f 1", "f 2", "g 1"], ["f_1", "f_2", "g_1"]),
    ],
)
def test_plink_ids_are_unique_and_bim_may_have_spaces(tmp_path, names, expected):
    calls = np.array([[0.0, 1], [1, 2], [2, 0]])
    to_bed(tmp_path / "g.bed", calls)
    (tmp_path / "g.fam").write_text("".join(f"{name} 0 0 1 -9\n" for name in names))
    (tmp_path / "g.bim").write_text("1 rs1 0 5 A G\n2  rs2\t0 6 A G\n")
    plink = PlinkReader(tmp_path / "g.bed")
    assert (plink.ids, plink.snp_names.tolist()) == (expected, ["rs1", "rs2"])
    np.testing.assert_array_equal(plink.read_dosages(range(3), np.arange(2)), calls)


def write_plink(directory, codes, names, delimiter=" ", newline="\n"):
    """Write (n, p) two-bit `codes` as PLINK 1 specifies: by SNP, the first subject lowest."""
    padded = np.pad(codes.T, [(0, 0), (0, -len(codes) % 4)]).reshape(codes.shape[1], -1, 4)
    data = (padded @ [1, 4, 16, 64]).astype(np.uint8).tobytes()
    (directory / "g.bed").write_bytes(b"\x6c\x1b\x01" + data)
    fam = [["f", name, "0", "0", "1", "-9"] for name in names]
    bim = [["1", f"rs{snp}", "0", str(snp), "A", "G"] for snp in range(codes.shape[1])]
    for suffix, rows in (("fam", fam), ("bim", bim)):
        text = "".join(delimiter.join(row) + newline for row in rows)
        (directory / f"g.{suffix}").write_bytes(text.encode())
    return directory / "g.bed"


CODES = arrays(
    np.int64, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 3)
)


@SEEDED
@given(CODES, st.sampled_from([" ", "\t", "  "]), st.sampled_from(["\n", "\r\n"]), st.data())
def test_plink_selection_equals_specification(tmp_path_factory, codes, delimiter, newline, data):
    n, p = codes.shape
    name = st.text("01a#'\"é,-.", min_size=1, max_size=5)
    names = data.draw(st.lists(name, min_size=n, max_size=n, unique=True))
    rows, snps = (data.draw(st.lists(st.integers(0, size - 1), min_size=1)) for size in (n, p))
    path = write_plink(tmp_path_factory.mktemp("plink"), codes, names, delimiter, newline)
    plink = PlinkReader(path)
    assert (plink.ids, plink.snp_names.tolist()) == (names, [f"rs{snp}" for snp in range(p)])
    expected = np.array([2, np.nan, 1, 0])[codes][np.ix_(rows, snps)]
    np.testing.assert_array_equal(plink.read_dosages(rows, np.array(snps)), expected)


@SEEDED
@given(CODES, st.sampled_from(["bed", "bim"]), st.data())
def test_truncated_plink_data_are_rejected_or_unchanged(tmp_path_factory, codes, suffix, data):
    n, p = codes.shape
    bed_path = write_plink(tmp_path_factory.mktemp("plink"), codes, list(map(str, range(n))))
    content = (path := bed_path.with_suffix(f".{suffix}")).read_bytes()
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    try:
        plink = PlinkReader(bed_path)
        dosages = plink.read_dosages(range(n), np.arange(len(plink.snp_names)))
    except InputError:
        return
    assert (suffix, len(plink.snp_names)) == ("bim", p)  # Only its last allele may be lost.
    np.testing.assert_array_equal(dosages, np.array([2, np.nan, 1, 0])[codes])
