"""A dataset's attributes and coordinates are part of its data. The judge is xarray."""

import numpy as np
import pytest
import xarray
import zarr

import ptreecli as pt
from tests.support import normal

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
LATITUDES = [10.123456, 20.654321, 30.999999]


def weather(year=2020, seed=0, name="t2m", **attributes):
    times = np.arange(f"{year}-01-01", f"{year}-01-05", dtype="datetime64[D]").astype("M8[ns]")
    values = (("time", "lat"), 280 + normal((4, 3), seed), {"units": "K"} | attributes)
    coordinates = {"time": times, "lat": LATITUDES, "height": 2.125, "area": ("lat", [1.1, 2, 3])}
    return xarray.Dataset({name: values}, coordinates)


@pytest.fixture(params=[2, 3])
def stored(request, tmp_path):
    def store(dataset, name="in.zarr", **encoding):
        dataset.to_zarr(tmp_path / name, zarr_format=request.param, encoding=encoding)
        return tmp_path / name

    return store


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def gives(ptree, out):
    def run(*command):
        assert "warning" not in ptree(*command, out).err
        return xarray.open_zarr(out).load()

    return run


def test_a_slice_cuts_the_coordinates_alike(gives, stored):
    result = gives("convert", stored(weather()), "--slice", "t2m=1:3,::2")
    assert result.identical(weather().isel(time=slice(1, 3), lat=slice(None, None, 2)))


@pytest.mark.remedy("unlike-labels")
def test_variables_along_one_dimension_are_cut_alike(gives, refused, stored, out):
    both = weather().assign(wind=weather(seed=1).t2m)
    command = ("convert", stored(both), "--slice=t2m=:2")
    assert "wind" in refused("unlike-labels", out, *command, out)
    refused("unlike-labels", out, *command, "--slice=wind=2:", out)
    refused("unlike-labels", out, "convert", command[1], "--pad=t2m=9", out)
    assert gives(*command, "--select=t2m").identical(weather().isel(time=slice(2)))


def test_a_cast_spares_the_coordinates(gives, stored):
    result = gives("convert", stored(weather()), "--cast=f16")
    assert result.t2m.dtype == "f2" and result.t2m.units == "K"
    assert result.coords.identical(weather().coords)


def test_a_selected_variable_brings_its_coordinates(gives, stored):
    whole = weather().assign(soil=("depth", [1.0, 2]), depth=[5, 10])
    assert gives("convert", stored(whole), "--select=t2m").identical(weather())


def test_a_renamed_coordinate_stays_one(gives, stored):
    result = gives("convert", stored(weather()), "--rename=lat=y", "--rename=area=cell")
    assert result.identical(weather().rename(lat="y", area="cell"))


def test_a_mean_keeps_missing_values_missing(gives, stored):
    one, other = weather(), weather(seed=1)
    one.t2m[0, 1] = np.nan
    inputs = [stored(x, name, t2m={"_FillValue": -9999}) for x, name in ((one, "a"), (other, "b"))]
    result = gives("merge", *inputs, "--average", "-o")
    xarray.testing.assert_allclose(result, (one + other) / 2)
    assert np.isnan(result.t2m[0, 1]) and result.t2m.units == "K"


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (weather(2021), "time"),
        (weather().assign_coords(lat=[1.0, 2, 3]), "lat"),
        (weather(units="degC"), "units"),
    ],
)
def test_a_mean_of_unlike_datasets_is_refused(refused, stored, out, other, named):
    inputs = stored(weather(), "a"), stored(other, "b")
    assert named in refused("unlike-labels", out, "merge", *inputs, "--average", "-o", out)


def test_datasets_on_one_grid_merge(gives, stored):
    wind = weather(seed=1, name="wind")
    result = gives("merge", stored(weather(), "a"), stored(wind, "b"), "-o")
    assert result.identical(xarray.merge([weather(), wind], compat="identical"))


@pytest.mark.parametrize("options", [(), ("--overwrite",)])
def test_one_years_data_is_not_labelled_with_another(refused, stored, out, options):
    inputs = stored(weather(), "a"), stored(weather(2021, name="wind"), "b")
    assert "time" in refused("unlike-labels", out, "merge", *inputs, *options, "-o", out)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", ["U", "O", "S"])
def test_a_coordinate_of_strings_comes_along(ptree, gives, stored, tmp_path, dtype):
    names = np.array(["Oslo", "Bern" if dtype == "S" else "Zürich", ""], dtype)
    source = stored(weather().assign_coords(station=("lat", names)))
    ptree("validate", source, "--strict")
    ptree("convert", source, between := tmp_path / "between.ocdbt")
    result = gives("convert", between, "--slice=t2m=:,1:")
    assert result.identical(xarray.open_zarr(source).isel(lat=slice(1, None)))
    assert "strings" in ptree("convert", source, tmp_path / "a.npz", status=2).err


@pytest.mark.parametrize("version", [2, 3])
def test_a_lone_array_stays_one_with_its_fill_value(ptree, tmp_path, out, version):
    options = {"chunks": (2,), "fill_value": -1, "zarr_format": version, "attributes": {"a": 1}}
    array = zarr.create_array(tmp_path / "in", shape=(4,), dtype="i4", **options)
    array[:2] = 7
    ptree("convert", tmp_path / "in", out)
    copy = zarr.open_array(out, mode="r")
    assert (copy[:].tolist(), copy.fill_value, dict(copy.attrs)) == ([7, 7, -1, -1], -1, {"a": 1})


def test_the_arrays_of_a_group_keep_their_fill_values(ptree, tmp_path, out):
    group = zarr.open_group(tmp_path / "in")
    group.create_array("labels", data=np.arange(3), fill_value=-1)
    ptree("convert", tmp_path / "in", tmp_path / "between.ocdbt")
    ptree("convert", tmp_path / "between.ocdbt", out)
    ptree("validate", out, "--strict")
    assert zarr.open_group(out, mode="r")["labels"].fill_value == -1


def test_an_image_that_must_be_zarr_2_is_refused(ptree, refused, tmp_path, out):
    scales = {"multiscales": [{"version": "0.4", "datasets": [{"path": "0"}]}]}
    group = zarr.open_group(tmp_path / "in", zarr_format=2, attributes=scales)
    group.create_array("0", data=normal((2, 2)))
    refused("unlike-labels", out, "convert", tmp_path / "in", out)
    ptree("convert", tmp_path / "in", out, "--subtree=0")
    assert np.array_equal(pt.load(out), normal((2, 2)))


@pytest.mark.remedy("unloadable")
def test_a_type_that_xarray_cannot_open_is_refused(gives, refused, stored, out):
    source = stored(weather())
    assert "bfloat16" in refused("unloadable", out, "convert", source, out, "--cast=bf16")
    assert gives("convert", source, "--cast=f32").t2m.equals(weather().t2m.astype("f4"))


PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}


@pytest.mark.parametrize("format", ["npz", "safetensors", "torch", "orbax"])
def test_packed_numbers_are_not_parted_from_their_scale(refused, stored, tmp_path, format):
    command = ("convert", stored(weather(), t2m=PACKED), output := tmp_path / "out", "--to", format)
    assert "t2m" in refused("unlike-labels", output, *command)


@pytest.mark.parametrize("marker", ["_FillValue", "missing_value"])
def test_missing_data_does_not_become_a_number(ptree, refused, stored, tmp_path, marker):
    whole = weather().assign(wind=weather(seed=1).t2m)
    whole.t2m[0, 0] = np.nan
    source = stored(whole, t2m={"_FillValue": None} | {marker: -9999.0})
    command = ("convert", source, output := tmp_path / "out.npz")
    assert "t2m" in refused("unlike-labels", output, *command)
    ptree(*command, "--drop=t2m")
    assert np.array_equal(np.load(output)["wind"], whole.wind)


def test_a_dataset_that_is_edited_in_memory_stays_one(gives, stored, tmp_path):
    whole = weather().assign_coords(name=("lat", ["a", "bb", "c"])).assign_attrs(title="old")
    tree = pt.load(source := stored(whole))
    tree |= {"t2m": tree["t2m"][:2].astype("f8") + 1, "time": tree["time"][:2]}
    pt.save(saved := tmp_path / "saved.zarr", tree, companions=source, metadata={"title": "new"})
    wanted = whole.isel(time=slice(2)).assign_attrs(title="new")
    wanted["t2m"] = wanted.t2m.copy(data=tree["t2m"])
    assert xarray.open_zarr(saved).identical(wanted)
    assert gives("convert", saved, "--cast=f16").coords.identical(wanted.coords)


def test_coordinates_that_were_in_memory_are_spared_after_a_stop(gives, stored, tmp_path):
    source = stored(weather())
    pt.save(stop := tmp_path / "stop.ocdbt", pt.load(source), companions=source)
    assert gives("convert", stop, "--cast=f16").coords.identical(weather().coords)


@pytest.mark.parametrize(
    ("encoding", "name", "values"),
    [
        (PACKED, "t2m", np.ones((4, 3), "f4")),
        ({"_FillValue": -9999}, "t2m", np.ones((4, 3), "f2")),
        ({}, "t2m", np.ones((3, 4), "f4")),
        ({}, "lat", np.array(LATITUDES, "f2")),
        ({}, "new", np.ones(3)),
        ({}, "title", "text"),
    ],
)
def test_values_in_memory_that_the_labels_do_not_fit_are_refused(
    stored, out, encoding, name, values
):
    source = stored(weather(), t2m=encoding)
    with pytest.raises(pt.errors.RefusalError, match="unlike-labels"):
        pt.save(out, pt.load(source) | {name: values}, companions=source)
    assert not out.exists()
