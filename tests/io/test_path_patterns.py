from torchfos.io.path_patterns import PathPattern


def test_repeated_id_placeholder_matches_equal_values(tmp_path):
    directory = tmp_path / "{a}"
    directory.mkdir()
    for name in ("x_1_x_1.csv", "y_z.csv"):
        (directory / name).touch()
    pattern = PathPattern.from_id_path(directory / "{id}_{id}.csv")
    assert pattern.find_files() == {("x_1", "x_1"): directory / "x_1_x_1.csv"}
