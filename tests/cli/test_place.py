import numpy as np
import pytest
import zarr

import ptreecli as pt
from tests.ops.sharding_support import watching
from tests.support import ORBAX, assert_same, normal, saved

MESH = ("--mesh", "data=2,model=4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = [{"w": normal((4, 8), n), "b": normal((8,), n)} for n in range(3)]
    tree = {"embed": normal((10, 4)), "layers": layers, "step": 3}
    return saved(tmp_path_factory.mktemp("place") / "model.zarr", tree)


def test_windows_bytes_and_imbalance(ptree, model):
    rules = ["layers=model", "**.w=-,model", "layers.2=replicated", "embed=model+data,-"]
    with watching() as seen:
        found = ptree("place", model, *MESH, *[f"--shard={r}" for r in rules], "--json").json
    assert not seen.decodes
    windows = {tuple(leaf["path"]): leaf["windows"] for leaf in found["leaves"]}
    starts, stops = [0, 4, 6, 8, 2, 5, 7, 9], [2, 5, 7, 9, 4, 6, 8, 10]
    assert windows["embed",] == [[[a, b], [0, 4]] for a, b in zip(starts, stops, strict=True)]
    assert windows["layers", 0, "w"] == [[[0, 4], [n, n + 2]] for n in (0, 2, 4, 6)] * 2
    assert windows["layers", 2, "b"] == [[[0, 8]]] * 8
    held = [272, 256, 256, 256] * 2
    assert [(each["device"], each["bytes"]) for each in found["devices"]] == list(enumerate(held))
    assert found["imbalance"] == 272 / 260


def test_the_drawing(ptree, model):
    shown = ptree("place", model, *MESH, "--shard=**.w=-,model", "--shard=embed=model,-")
    lines = [" ".join(line.split()) for line in shown.out.splitlines()]
    assert "data=1 │ #4 │ #5 │ #6 │ #7 │" in lines
    assert "│ 240 B │ 240 B │ 224 B │ 224 B │" in lines
    assert any(
        line.startswith("layers.{0..2}.w f32[4, 8] -,model 0,4 :,0:2 32 B") for line in lines
    )
    assert "JAX refuses uneven splits, such as those of embed" in shown.err
    large = ptree("place", model, "--mesh", "a=16,b=4,c=16", "--shard=embed=a,b").out
    assert "more devices" in large and "and 36 more" in large and len(large.splitlines()) < 70


def foreign(path, array, **options):
    zarr.open_group(path).create_array("w", data=array, **options)
    return path


def npz(write, path, array):
    write(path, w=array)
    return path.with_suffix(".npz")


SOURCES = {
    "native": lambda path, w: saved(path, {"w": w}),
    "orbax": lambda path, w: saved(path, {"w": w}, format="orbax"),
    "safetensors": lambda path, w: saved(path, {"w": w}, format="safetensors"),
    "npz": lambda path, w: npz(np.savez, path, w),
    "compressed npz": lambda path, w: npz(np.savez_compressed, path, w),
    "plain chunks": lambda path, w: foreign(path, w, chunks=(50, 9000), compressors=None),
    "zstd chunks": lambda path, w: foreign(path, w, chunks=(50, 9000)),
    "one large zstd chunk": lambda path, w: foreign(path, w, chunks=w.shape),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_predicted_reads_are_those_of_a_load(ptree, tmp_path, source):
    path = SOURCES[source](tmp_path / "ckpt", normal((96, 13000)))
    mesh = pt.Mesh(pt.Devices.memory(8), {"data": 2, "model": 4})
    # A decoder reads ahead, and the first block of a zip member is not read again for its checksum.
    slack = {"one large zstd chunk": 256 << 10, "npz": 2 << 20}.get(source, 0)
    with watching() as opening:
        pt.open(path)
    cuts = {"data,model": {0: "data", 1: "model"}, "-,data": {1: "data"}, "model,-": {0: "model"}}
    for rule, axes in cuts.items():
        found = ptree("place", path, *MESH, "--shard", f"w={rule}", "--json").json
        predicted = {n: found["devices"][n]["read_bytes"] for n in (0, 6)}
        for n, amount in (predicted | {None: found["read_bytes"]}).items():
            devices = None if n is None else [mesh.devices[n]]
            with watching() as seen:
                pt.load(path, placement=pt.Placement.mesh(mesh, axes), devices=devices)
            assert amount == pytest.approx(seen.bytes - opening.bytes, abs=slack + amount / 100)


@pytest.mark.parametrize(("columns", "most"), [(2048, 1.01), (2051, 1.3)])
@pytest.mark.parametrize("format", ["zarr", "orbax"])
def test_convert_cuts_chunks_that_fit(ptree, tmp_path, format, columns, most):
    tree, options = {"w": normal((256, columns))}, (*MESH, "--shard", "w=-,data+model")
    source, out = saved(tmp_path / "a.zarr", tree), tmp_path / "out"
    assert ptree("place", source, *options, "--json").json["read_amplification"] > 7
    ptree("convert", source, out, "--to", format, *options)
    assert ptree("place", out, *options, "--json").json["read_amplification"] < most
    assert_same(zarr.open_array(out / "w")[...], tree["w"])


def test_inspect_shows_the_saved_sharding(ptree):
    assert "-,model on data=2,model=4" in ptree("inspect", ORBAX / "sharded_8dev").out


def test_nothing_to_place(ptree, tmp_path):
    for n, tree in enumerate([{"step": 1}, {"w": np.empty((0, 4))}]):
        path = saved(tmp_path / str(n), tree)
        assert ptree("place", path, *MESH, "--json").json["imbalance"] is None
        assert "0 B" in ptree("place", path, *MESH).out


@pytest.mark.parametrize(
    ("mesh", "rule", "reason"),
    [
        ("a=2", "embed=b,-", "embed: --shard 'embed=b,-': the mesh a=2 has no axis 'b'"),
        ("a=2", "embed=a,a", "embed: --shard 'embed=a,a': mesh axis 'a' is used twice"),
        ("a=2", "embed=a", "embed: --shard 'embed=a' is for 1 axis, but this is f32[10, 4]"),
        ("a=2", "layers=-,a", "layers.0.b: --shard 'layers=-,a' is for 2 axes"),
        ("a=2", "embd=a,-", "Did you mean embed?"),
        ("a=2", "step=a", "matches no array"),
        ("a=2", "embed", "is not PATTERN=AXES"),
        ("a=2", "embed=a,", "is not PATTERN=AXES"),
        ("a=2,a=2", "embed=a,-", "is not a mesh"),
        ("a=0", "embed=a,-", "is not a mesh"),
        ("2x4", "embed=a,-", "is not a mesh"),
        ("a=99999,b=99999", "embed=a,-", "past ptree's limit"),
    ],
)
def test_bad_rules_are_refused_before_any_data_is_read(ptree, model, tmp_path, mesh, rule, reason):
    for command in (("place", model), ("convert", model, tmp_path / "out")):
        with watching() as seen:
            assert reason in ptree(*command, "--mesh", mesh, "--shard", rule, status=2).err
        assert not seen.decodes and not list(tmp_path.iterdir())


def test_options_that_would_do_nothing_are_refused(ptree, model, tmp_path):
    for out, options, reason in [
        ("a", MESH, "need each other"),
        ("a", ("--shard=embed=data,-",), "need each other"),
        ("a.safetensors", (*MESH, "--shard=embed=data,-"), "cannot be used for safetensors"),
    ]:
        assert reason in ptree("convert", model, tmp_path / out, *options, status=2).err


def test_convert_records_the_new_sharding(ptree, tmp_path):
    rule = ("--mesh", "x=2", "--shard", "rows=-,x")
    ptree("convert", ORBAX / "sharded_8dev", tmp_path / "out", *rule)
    leaves = ptree("inspect", tmp_path / "out", "--json").json["leaves"]
    shardings = {leaf["path"][0]: leaf["sharding"] for leaf in leaves}
    assert (shardings["rows"], shardings["both"]) == ("-,x on x=2", "replicated on x=2")
