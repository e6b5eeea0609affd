"""Only what loaders read comes along with a model, and an output is no more open than its input."""

import json
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from tests.support import normal, saved, snapshot
from tests.tiny_llama import save_llama

SECRET = b"hf_do_not_upload"
PRIVATE = [
    *("hf_token.txt", "credentials.json", "id_rsa", "train.jsonl", "license_key.txt", "train.py"),
    *(
        "code/.env",
        "code/.git/config",
        "code/vocab.txt",
        "wandb/run/config.json",
        "notes/README.md",
    ),
    "training_args.bin",
]


def plant(folder, names, content=SECRET):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def leaks(output):
    return [name for name, content in snapshot(output).items() if SECRET in content]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def model(tmp_path):
    save_llama(tmp_path / "model")
    for path in (tmp_path / "model").iterdir():
        path.chmod(0o644)
    return tmp_path / "model"


@pytest.mark.parametrize("to", ["safetensors", "torch", "zarr", "ocdbt"])
def test_private_files_stay_behind_and_are_named_in_one_line(ptree, model, tmp_path, to):
    plant(model, PRIVATE)
    done = ptree("convert", model, tmp_path / "out", "--to", to, "--json")
    assert not leaks(tmp_path / "out")
    assert {x["name"] for x in done.json["left_out"]} == {x.split("/")[0] for x in PRIVATE}
    assert len(done.err.splitlines()) == 1 and "--carry" in done.err


def test_carry_brings_what_it_names_but_no_hidden_file(ptree, model, tmp_path):
    plant(model, [*PRIVATE, "onnx/model.onnx"])
    carry = ["--carry=code", "--carry=*.jsonl", "--carry=onnx/"]
    ptree("convert", model, tmp_path / "a.zarr", *carry)
    ptree("convert", tmp_path / "a.zarr", tmp_path / "out", "--to=safetensors")
    assert leaks(tmp_path / "out") == ["code/vocab.txt", "onnx/model.onnx", "train.jsonl"]
    pt.convert(model, tmp_path / "orbax", format="orbax", carry="code/.env")
    assert leaks(tmp_path / "orbax") == ["code/.env"]
    said = ptree("convert", model, tmp_path / "b.zarr", "--carry=nothing", status=2).err
    assert "--carry nothing matches no file" in said


def test_remote_code_comes_with_what_it_imports(ptree, model, tmp_path):
    from transformers import AutoConfig

    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Own"}}))
    (model / "own.py").write_text("from .base import Base\nclass Own(Base): pass")
    (model / "base.py").write_text(
        "from transformers import PretrainedConfig as Base\nFILES = {'vocab_file': 'my.words'}"
    )
    plant(model, ["my.words"], b"a b")
    plant(model, ["train.py"])
    ptree("convert", model, out := tmp_path / "out", "--to=safetensors")
    assert not leaks(out) and (out / "my.words").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code"))
        patch.syspath_prepend(tmp_path / "code")
        assert type(AutoConfig.from_pretrained(out, trust_remote_code=True)).__name__ == "Own"


def test_links_lead_only_to_what_a_loader_needs(ptree, model, tmp_path):
    plant(tmp_path, ["home/id_rsa", "home/LICENSE"])
    plant(tmp_path, ["base/vocab.txt", blob := f"hub/blobs/{'ab' * 20}"], b"public")
    links = {"LICENSE": "home/LICENSE", "merges.txt": "home/id_rsa", "README.md": blob}
    for name, target in (links | {"vocab.txt": "base/vocab.txt"}).items():
        (model / name).symlink_to(tmp_path / target)
    done = ptree("convert", model, out := tmp_path / "out", "--to=safetensors")
    assert not leaks(out) and "left out LICENSE, merges.txt" in done.err
    assert (out / "vocab.txt").read_bytes() == (out / "README.md").read_bytes() == b"public"


NAME = st.text("abcdefghijklmnopqrstuvwxyz_-. é", min_size=1, max_size=8).filter(
    lambda name: name.strip(".")
)
SUFFIX = st.sampled_from(["", ".json", ".txt", ".py", ".md", ".model", ".jinja", ".pt", ".bin"])
LOADED = st.sampled_from(["config.json", "vocab.txt", "LICENSE", "README.md", "spiece.model"])
PLANTED = st.one_of(
    st.tuples(st.lists(NAME, max_size=3), st.builds(str.__add__, NAME, SUFFIX), st.booleans()),
    st.tuples(st.lists(NAME, min_size=1, max_size=3), LOADED, st.booleans()),
    st.tuples(st.just([]), LOADED, st.just(True)),
)


@settings(max_examples=40)
@given(
    planted=st.lists(PLANTED, min_size=1, max_size=6),
    output=st.sampled_from(["a.zarr", "a.ocdbt", "a.npz", "a.pt", "a.safetensors", "a"]),
    is_merge=st.booleans(),
)
def test_no_planted_byte_reaches_an_output(ptree, planted, output, is_merge):
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        save_llama(model := work / "model")
        plant(work, ["secret"])
        for folders, name, is_link in planted:
            path = model.joinpath(*folders, name)
            if not (path.exists() or any(each.is_file() for each in path.parents)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(work / "secret") if is_link else path.write_bytes(SECRET)
        job = ("merge", model, model, "--average", "-o") if is_merge else ("convert", model)
        ptree(*job, work / output, *(["--to=safetensors"] if output == "a" else []))
        assert not leaks(work / output)


def test_the_input_replaces_the_whole_tokenizer_of_a_folder(ptree, model, tmp_path):
    out = Path(shutil.copytree(model, tmp_path / "out"))
    plant(out, ["added_tokens.json", "generation_config.json", "notes.txt", "README.md"], b"{}")
    ptree("convert", model, out, "--to=safetensors", "--force")
    assert snapshot(out).keys() == snapshot(model).keys() | {"notes.txt", "README.md"}


class TestModes:
    @pytest.mark.parametrize("name", ["out", "out.zarr", "out.npz"])
    @pytest.mark.parametrize(
        ("private", "bits", "closed"),
        [("model.safetensors", 0o600, 0o077), ("", 0o700, 0o077), ("", 0o750, 0o007)],
    )
    def test_follow_the_inputs(self, model, tmp_path, name, private, bits, closed):
        (model / private).chmod(bits)
        pt.convert(model, out := tmp_path / name, format=None if "." in name else "safetensors")
        assert {mode(path) for path in [out, *out.rglob("*")]} <= {0o644 & ~closed, 0o755 & ~closed}

    def test_follow_private_chunks(self, tmp_path):
        source = saved(tmp_path / "a.zarr", {"w": normal(4)})
        (source / "w/c/0").chmod(0o600)
        pt.convert(source, tmp_path / "a.npz")
        assert mode(tmp_path / "a.npz") == 0o600

    def test_follow_what_is_replaced(self, model, tmp_path):
        out = Path(shutil.copytree(model, tmp_path / "out"))
        (out / "model.safetensors").chmod(0o600)
        pt.convert(model, out, format="safetensors", force=True)
        assert mode(out / "model.safetensors") == 0o600

    def test_do_not_follow_what_is_left_out(self, model, tmp_path):
        plant(model, ["id_rsa"])
        (model / "id_rsa").chmod(0o600)
        pt.convert(model, out := tmp_path / "out", format="safetensors")
        assert (mode(out), mode(out / "model.safetensors")) == (0o755, 0o644)


@pytest.mark.parametrize("name", ["a\n::error::b", "a\n  ::error::b", "::error::b", "`force`"])
def test_names_stay_text(ptree, model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    plant(model, [name])
    plant(tmp_path, [name])
    done = [
        ptree("convert", model, "out.zarr"),
        ptree("convert", name, "other.zarr", status=2),
        ptree("validate", model),
        ptree("inspect", saved(Path("a.npz"), {name: normal(1)})),
    ]
    for said in (each.out + each.err for each in done):
        assert not any(line.strip().startswith("::") for line in said.splitlines())
        assert "--force" not in said and name[-7:] in said
