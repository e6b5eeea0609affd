"""From zarr to zarr, what xarray and zarr-python know about the nodes stays."""

import json

import numpy as np
import pytest
import xarray
import zarr

import ptreecli as pt
from tests.support import assert_same, normal

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


def dataset():
    temp = 280 + normal((3, 4)).astype("f8")
    temp[0, 1] = np.nan
    times = np.arange("2020-01-01", "2020-01-04", dtype="datetime64[D]").astype("datetime64[ns]")
    variables = {
        "temp": (("time", "x"), temp, {"units": "K"}),
        "rain": (("time", "x"), np.where(np.isnan(temp), np.nan, 2.0)),
        "level": ((), 3),
    }
    return xarray.Dataset(variables, {"time": times, "x": np.arange(4.0)}, {"title": "air"})


PACKED = {
    "temp": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999},
    "rain": {"_FillValue": -1.0},
}


@pytest.fixture(params=[2, 3])
def store(request, tmp_path):
    dataset().to_zarr(path := tmp_path / "air.zarr", zarr_format=request.param, encoding=PACKED)
    child = dataset()[["rain"]].rename(rain="snow").assign_attrs(title="inner")
    child.to_zarr(path, group="inner", zarr_format=request.param, mode="a")
    return path


@pytest.mark.parametrize("through", [None, "between.ocdbt"])
def test_xarray_finds_the_copy_identical(ptree, store, tmp_path, through):
    if through:
        ptree("convert", store, tmp_path / through)
    source, copy = tmp_path / through if through else store, tmp_path / "copy.zarr"
    assert ptree("convert", source, copy, "--compress=zstd", "--json").json["left_out"] == []
    assert xarray.open_zarr(copy).identical(xarray.open_zarr(store))
    assert np.isnan(xarray.open_zarr(copy).temp[0, 1]) and np.isnan(
        xarray.open_zarr(copy).rain[0, 1]
    )
    assert xarray.open_datatree(copy, engine="zarr").identical(
        xarray.open_datatree(store, engine="zarr")
    )
    assert "attributes" not in ptree("diff", store, copy).err
    ptree("validate", copy, "--strict")


def test_a_subtree_has_its_own_attributes(ptree, store, tmp_path):
    ptree("convert", store, tmp_path / "inner.zarr", "--subtree=inner")
    assert xarray.open_zarr(tmp_path / "inner.zarr").identical(
        xarray.open_zarr(store, group="inner")
    )


def test_attributes_without_room_are_named(ptree, store, tmp_path):
    done = ptree(
        "convert", store, tmp_path / "a.safetensors", "--drop=temp", "--drop=rain", "--json"
    )
    names = {each["name"] for each in done.json["left_out"]}
    assert {"the attributes of time", "the attributes of inner"} <= names
    (recipe := tmp_path / "r.toml").write_text('[[step]]\ntranspose = "temp"')
    done = ptree("convert", store, tmp_path / "b.zarr", "--recipe", recipe, "--json")
    assert done.json["left_out"] == []
    assert xarray.open_zarr(tmp_path / "b.zarr").temp.identical(xarray.open_zarr(store).temp.T)


@pytest.mark.parametrize("version", [2, 3])
def test_a_native_checkpoint_keeps_those_of_arrays_and_groups(ptree, tmp_path, version):
    root = zarr.open_group(tmp_path / "a", zarr_format=version, attributes={"of": "root"})
    group = root.create_group("g", attributes={"of": "group"})
    group.create_array("w", data=normal((2,)), attributes={"of": "array"})
    ptree("convert", tmp_path / "a", tmp_path / "b", "--cast=f16")
    ptree("convert", tmp_path / "b", tmp_path / "c", "--rename=g.w=g.v")
    copy = zarr.open_group(tmp_path / "c", mode="r")
    assert [node.attrs["of"] for node in (copy, copy["g"], copy["g/v"])] == [
        "root",
        "group",
        "array",
    ]
    assert copy.attrs["ptree"]["version"] == 2
    ptree("validate", tmp_path / "c", "--strict")


def test_nested_chunks_are_found_although_the_metadata_does_not_say_so(ptree, tmp_path):
    keys = {"name": "v2", "separator": "/"}
    array = normal((4, 6))
    zarr.create_array(
        path := tmp_path / "a", data=array, chunks=(2, 2), zarr_format=2, chunk_key_encoding=keys
    )
    document = json.loads((path / ".zarray").read_text())
    (path / ".zarray").write_text(json.dumps(document | {"dimension_separator": "."}))
    assert "named with '/'" in ptree("convert", path, tmp_path / "out", status=2).err
    del document["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(document))
    assert_same(pt.load(path), array)


@pytest.mark.parametrize("marker", ["_FillValue", "missing_value"])
@pytest.mark.parametrize("version", [2, 3])
def test_missing_data_stays_missing_when_a_cast_rounds_its_marker(ptree, tmp_path, marker, version):
    source, copy = tmp_path / "a.zarr", tmp_path / "b.zarr"
    dataset().to_zarr(source, zarr_format=version, encoding={"rain": {marker: -9999.0}})
    ptree("convert", source, copy, "--cast=rain=f16")
    np.testing.assert_array_equal(xarray.open_zarr(copy).rain, dataset().rain)
