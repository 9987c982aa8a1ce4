"""Corrupt and oversized files raise an InputError, without a crash, hang or partial result."""

import base64
import gzip
import os
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers.sample_files import MAP_WRITERS, SURFACE_WRITERS, write_annot, write_label
from helpers.studies import get_input_error_message, make_subject_surface, make_thickness

from torchfos import InputError, read_map, read_surface
from torchfos.base import limits
from torchfos.io.files import read_file
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.tables import xlsx
from torchfos.io.tables.table import read_table

MESH = make_subject_surface(40)
VERTICES, FACES = MESH.vertices.numpy(), MESH.faces.numpy()
# A list of numbers has no count, so truncation shows only against its surface.
COUNTED_MAPS = [name for name in MAP_WRITERS if not name.endswith((".txt", ".csv"))]
NAMES = [*SURFACE_WRITERS, *COUNTED_MAPS, "lh.aparc.annot", "lh.cortex.label"]

pytestmark = pytest.mark.filterwarnings("ignore")


def write_sample(path):
    """Write the sample named `path.name`, and return a function that reads its arrays."""
    if path.name in SURFACE_WRITERS:
        SURFACE_WRITERS[path.name](path, VERTICES, FACES)
        return lambda: [(surface := read_surface(path)).vertices, surface.faces]
    if path.suffix == ".label":
        write_label(path, range(5, 30))
        return lambda: [read_mesh_data(path).vertex_indices]
    if path.suffix == ".annot":
        write_annot(path, np.arange(40) % 3, ["a", "b", "c"])
    else:
        MAP_WRITERS[path.name](path, make_thickness(0, 40))
    return lambda: [read_map(path)]


@pytest.mark.parametrize("name", NAMES)
def test_truncated_file_is_rejected_unless_complete(tmp_path, name):
    read = write_sample(path := tmp_path / name)
    expected_arrays, data, rejection_count = read(), path.read_bytes(), 0
    lengths = [0, 1, *np.random.default_rng(0).integers(2, len(data), 15), *range(-12, 0)]
    for length in lengths:
        path.write_bytes(data[:length])
        try:
            arrays = read()
        except InputError as error:
            assert str(path) in str(error)
            rejection_count += 1
        else:
            for array, expected in zip(arrays, expected_arrays, strict=True):
                np.testing.assert_array_equal(array, expected, f"truncated to {length}")
    assert rejection_count >= 15


@pytest.mark.parametrize("name", NAMES)
def test_corrupt_byte_raises_only_input_error(tmp_path, name):
    read = write_sample(path := tmp_path / name)
    data, rng = path.read_bytes(), np.random.default_rng(1)
    for index in rng.integers(min(len(data), 600), size=15):
        path.write_bytes(
            data[:index] + bytes([rng.choice([0, 45, 57, 127, 255])]) + data[index + 1 :]
        )
        try:
            assert all(len(array) for array in read())
        except InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("name", [*NAMES, "map.txt"])
@pytest.mark.parametrize(
    "data",
    [b"", b" \n", b"<html><body>404</body></html>\n", np.random.default_rng(2).bytes(999)],
    ids=len,
)
def test_file_of_another_type_is_rejected(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    assert str(path) in get_input_error_message(
        read_surface if name in SURFACE_WRITERS else read_map, path
    )


def test_wrong_content_type_is_reported(tmp_path):
    write_sample(tmp_path / "lh.white"), write_sample(tmp_path / "lh.thickness")
    assert "is not a map" in get_input_error_message(read_map, tmp_path / "lh.white")
    assert "is not a surface" in get_input_error_message(read_surface, tmp_path / "lh.thickness")
    assert "is a directory" in get_input_error_message(read_surface, tmp_path)
    os.mkfifo(tmp_path / "pipe.gii")
    assert "not a file" in get_input_error_message(read_surface, tmp_path / "pipe.gii")
    (tmp_path / "a.gii").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "was not fetched" in get_input_error_message(read_surface, tmp_path / "a.gii")


HUGE_COUNT = 2_000_000_000
OVERSIZED_HEADERS = {
    "lh.white": b"\xff\xff\xfemade\n\n" + struct.pack(">ii", HUGE_COUNT, HUGE_COUNT),
    "lh.curv": b"\xff\xff\xff" + struct.pack(">iii", HUGE_COUNT, 0, 1),
    "lh.a.annot": struct.pack(">i", HUGE_COUNT),
    "a.off": b"OFF\n%d 1 0\n" % HUGE_COUNT,
    "a.obj": b"P 0.3 0.3 0.4 10 1 %d\n0 0 0\n" % HUGE_COUNT,
    "a.ply": b"ply\nformat ascii 1.0\nelement vertex %d\nproperty float x\nend_header\n"
    % HUGE_COUNT,
    "a.vtk": b"# vtk DataFile Version 3.0\nx\nBINARY\nDATASET POLYDATA\nPOINTS %d float\n"
    % HUGE_COUNT,
    "a.vtp": b'<VTKFile type="PolyData"><PolyData><Piece NumberOfPoints="%d"/></PolyData></VTKFile>'
    % HUGE_COUNT,
}


@pytest.mark.parametrize("name", OVERSIZED_HEADERS)
def test_header_counts_above_limit_are_rejected(tmp_path, name):
    (tmp_path / name).write_bytes(OVERSIZED_HEADERS[name])
    assert f"limit of {limits.MAX_VERTICES:,}" in get_input_error_message(
        read_mesh_data, tmp_path / name
    )


def test_tables_above_limits_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("id\n" + "a\n" * (limits.MAX_SUBJECTS + 1))
    assert "limit of 200,000 subjects" in get_input_error_message(read_table, tmp_path / "a.csv")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"0" * 5000))
    assert "limit of 4,999 bytes when" in get_input_error_message(
        read_file, tmp_path / "b.csv.gz", 4999
    )
    assert len(read_file(tmp_path / "b.csv.gz", 5000).data) == 5000
    monkeypatch.setattr(xlsx, "MAX_MESH_BYTES", 4999)
    with zipfile.ZipFile(tmp_path / "c.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", "0" * 5000)
    assert "limit of 4,999 bytes when" in get_input_error_message(read_table, tmp_path / "c.xlsx")


def test_check_exits_with_status_2_under_memory_limit(tmp_path):
    """Each truncated file, oversized header and highly compressed file is one subject."""
    megabyte, compressor = bytes(2**20), zlib.compressobj(1)
    first_block = compressor.compress(megabyte) + compressor.flush(zlib.Z_FULL_FLUSH)
    bomb = (
        first_block + (compressor.compress(megabyte) + compressor.flush(zlib.Z_FULL_FLUSH)) * 2048
    )
    write_sample(tmp_path / "packed.surf.gii")
    gifti = (tmp_path / "packed.surf.gii").read_bytes()
    files = {f"oversized.{name}": data for name, data in OVERSIZED_HEADERS.items()}
    files["bomb.gii"] = re.sub(rb"(?<=<Data>)[^<]*", base64.b64encode(bomb), gifti, count=1)
    files["oversized.gii"] = gifti.replace(b'Dim0="40"', b'Dim0="%d"' % HUGE_COUNT)
    files["bomb.obj.gz"] = gzip.compress(megabyte) * 2048
    for name in NAMES:
        write_sample(tmp_path / name)
        data = (tmp_path / name).read_bytes()
        files[name] = data[: len(data) // 2]
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "subjects.csv").write_text("\n".join(["id", *files]))
    (tmp_path / "study.yaml").write_text("subjects: subjects.csv\nsurfaces: ./{id}\n")
    script = (
        "import resource, torch, torchfos.cli, torchfos.io.formats.vtk;"
        "used = int(open('/proc/self/statm').read().split()[5]) * resource.getpagesize();"
        "resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2);"
        "torchfos.cli.main()"
    )
    if not Path("/proc/self/statm").exists():
        pytest.skip("the memory limit needs Linux")
    command = [sys.executable, "-c", script, "check", tmp_path / "study.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    reported_ids = [
        re.match(r"error: subject (\S+): ", line)[1]
        for line in result.stderr.splitlines()
        if not line.startswith("reading subjects")
    ]
    assert reported_ids == list(files)
    assert "MemoryError" not in result.stderr
    assert "allocate" not in result.stderr
