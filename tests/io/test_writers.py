import numpy as np
import pytest
import pyvista
from helpers.meshes import sphere

from torchfos import read_map
from torchfos.io.writers import write_map, write_surface


@pytest.mark.parametrize("name", ["T1 & T2", '<b>"x"', "épaisseur's"])
def test_map_name_round_trips(tmp_path, name):
    values = np.arange(50.0)
    write_surface(tmp_path / "a.vtp", sphere(50), {name: values})
    write_map(tmp_path / "a.shape.gii", {name: values})
    assert np.array_equal(pyvista.read(tmp_path / "a.vtp")[name], values)
    assert np.array_equal(read_map(tmp_path / "a.shape.gii", name), values)


@pytest.mark.parametrize("name", ["a.vtp", "a.surf.gii"])
def test_full_disk_raises_os_error(tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        write_surface(tmp_path / name, sphere(5000))
