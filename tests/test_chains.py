"""Any chain of edits is refused, or gives what its loader takes whole. The library and the
command agree on which, and on every byte."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
import xarray
from hypothesis import event, given, settings, strategies as st

import ptreecli as pt
from tests.formats.test_datasets import weather
from tests.support import normal, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

MODEL_EDITS = [
    *[("drop", x) for x in ("lm_head", "model.norm", "**.mlp.up_proj", "model.layers.{1..2}")],
    *[("drop", f"model.layers.{n}") for n in range(3)],
    *[
        ("rename", x)
        for x in ("model.layers.2=model.layers.1", "model.norm=model.last", "model=net")
    ],
    *[("cast", x) for x in ("bf16", "f16", "lm_head=f16")],
    *[("pad", x) for x in ("**.embed_tokens=40,-:mean", "lm_head=40", "model.norm=20")],
    *[("slice", x) for x in ("**.embed_tokens=:24", "lm_head=:24", "**.up_proj=:8", "lm_head=:2")],
    *[("config", x) for x in ("use_cache=false", "num_hidden_layers=4", "intermediate_size=8")],
    *[("config", x) for x in ("tie_word_embeddings=false", "vocab_size=40")],
    ("select", "model.layers"),
    ("subtree", "model"),
]
ORBAX_EDITS = [
    *[("drop", x) for x in ("opt", "it", "params.b", "params")],
    *[
        ("rename", x)
        for x in ("params.w=params.v", "opt=moments", "params.b=opt.b", "opt.mu=it.mu")
    ],
    *[("set", x) for x in ("it.pos=0", "opt.step=0", "params.lr=0.5", 'it.name="a"')],
    *[("cast", "bf16"), ("slice", "**.w=:2"), ("pad", "params.b=9")],
    *[("select", "params"), ("subtree", "opt")],
]
DATASET_EDITS = [
    *[("drop", x) for x in ("wind", "lat", "area", "time")],
    *[("rename", x) for x in ("lat=y", "wind=u", "time=t", "t2m=inner.t2m", "area=cell")],
    *[("slice", x) for x in ("t2m=:2", "wind=:2", "wind=1:3", "t2m=:,::2", "lat=:2", "t2m=0")],
    *[("cast", "f16"), ("cast", "f64"), ("pad", "t2m=6"), ("select", "t2m"), ("select", "wind")],
]


def chains(edits):
    return st.lists(st.sampled_from(edits), min_size=1, max_size=3, unique=True)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    for name in ("tied", "untied"):
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=3, pad_token_id=3, tie_word_embeddings=name == "tied"
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
    trees = {"params": {"w": normal((4, 3)), "b": normal(3)}, "opt": {"mu": normal(3), "step": 7}}
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    with ocp.CheckpointManager(folder / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items, it=ocp.args.JsonSave({"pos": 9})))
    weather().assign(wind=weather(seed=1).t2m).to_zarr(folder / "weather")
    return folder


@pytest.fixture(scope="module")
def edited(ptree, samples):
    """Runs a chain both ways, and hands the output to `judge` unless it was refused."""

    def run(source, chain, to, judge):
        options = {}
        for name, value in chain:
            options[name] = value if name == "subtree" else [*options.get(name, ()), value]
        flags = [f"--{name}={value}" for name, value in chain]
        work = Path(tempfile.mkdtemp(dir=samples))
        done = ptree("convert", samples / source, work / "a/1", "--to", to, *flags, status=None)
        event(f"status {done.status}")
        if done.status:
            with pytest.raises(pt.PtreeError):
                pt.convert(samples / source, work / "b/1", format=to, **options)
            assert done.status == 2 and not list(work.iterdir())
        else:
            pt.convert(samples / source, work / "b/1", format=to, **options)
            one, other = (snapshot(work / name / "1") for name in "ab")
            assert one | {"_CHECKPOINT_METADATA": 0} == other | {
                "_CHECKPOINT_METADATA": 0
            }  # Times.
            assert "warning" not in done.err
            judge(work / "a/1")
        shutil.rmtree(work)

    return run


@settings(max_examples=150)
@given(source=st.sampled_from(["tied", "untied"]), chain=chains(MODEL_EDITS))
def test_of_a_model_folder(edited, source, chain):
    def judge(folder):
        if not (folder / "config.json").exists():
            assert {"select", "subtree"} & dict(chain).keys()
            return
        auto = (
            transformers.AutoModel
            if "subtree" in dict(chain)
            else transformers.AutoModelForCausalLM
        )
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert model(torch.tensor([[0, 1]]))[0].isfinite().all()

    edited(source, chain, "safetensors", judge)


@settings(max_examples=40)
@given(chain=chains(ORBAX_EDITS))
def test_of_an_orbax_step(edited, chain):
    def judge(step):
        ours = pt.open(step)
        if (step / "_METADATA").exists():
            restored = ocp.StandardCheckpointer().restore(step)
        else:
            with ocp.CheckpointManager(step.parent) as manager:
                restored = dict(manager.restore(1))
            assert {name: restored.pop(name) for name in ours.attachments} == ours.attachments
            restored = restored if restored.keys() == set(ours) else restored.popitem()[1]
        np.testing.assert_equal(restored, pt.load(step))

    edited("run", chain, "orbax", judge)


@settings(max_examples=80)
@given(chain=chains(DATASET_EDITS))
def test_of_a_dataset(edited, chain):
    whole = weather().assign(wind=weather(seed=1).t2m)

    def judge(store):
        for node in xarray.open_datatree(store, engine="zarr").subtree:
            for name in node.data_vars.keys() & {"t2m", "wind"}:
                array = node[name]
                assert array.units == "K"
                if {"time", "lat"} <= array.indexes.keys() and "pad" not in dict(chain):
                    wanted = whole[name].sel(time=array.time, lat=array.lat)
                    np.testing.assert_allclose(array, wanted, rtol=1e-3)

    edited("weather", chain, "zarr", judge)
