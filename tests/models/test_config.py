"""The config follows edits where that is certain, and the job is refused where it is not."""

import shutil
import warnings

import pytest

import ptreecli as pt
from ptreecli.errors import RefusalError, UsageError
from tests.models.samples import FIELD, config_of, filled, names_in
from tests.support import normal, saved

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CONFIG = {
    "model_type": "llama",
    "dtype": "float32",
    "num_hidden_layers": 2,
    "vocab_size": 10,
    "tie_word_embeddings": True,
    "name": "x",
}
ARRAYS = {
    EMBEDDING: normal((10, 4)),
    "model.norm.weight": normal(4),
    **{f"model.layers.{n}.weight": normal((4, 4), n) for n in range(2)},
}


@pytest.fixture
def model(tmp_path):
    files = {"config.json": CONFIG, "model.safetensors": ARRAYS, "tokenizer.json": {}}
    return filled(tmp_path / "model", files)


@pytest.fixture
def convert(tmp_path):
    """To the folder `out`. Returns how its config differs from `CONFIG`, and the warnings."""

    def run(source, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pt.convert(source, tmp_path / "out", format="safetensors", **options)
        config = config_of(tmp_path / "out")
        changed = {k: config.get(k) for k in config | CONFIG if config.get(k) != CONFIG.get(k)}
        return changed, " ".join(str(each.message) for each in caught)

    return run


class TestDtype:
    def test_follows_a_cast(self, ptree, tmp_path):
        source = FIELD / "cast_config_dtype/model"
        ptree("convert", source, tmp_path / "out", "--to", "safetensors", "--cast", "bf16")
        assert config_of(tmp_path / "out") == config_of(source) | {"dtype": "bfloat16"}

    def test_norms_may_stay_wider(self, convert, model):
        assert convert(model, cast=["f16", "**.norm=f32"]) == ({"dtype": "float16"}, "")

    def test_under_its_old_name_and_in_sub_models(self, convert, model):
        def nested(dtype):
            return {"torch_dtype": dtype, "text_config": {"dtype": dtype}}

        filled(model, {"config.json": CONFIG | nested("float32")})
        assert convert(model, cast="bf16")[0] == nested("bfloat16") | {"dtype": "bfloat16"}

    def test_follows_a_merge(self, ptree, model, tmp_path):
        base = tmp_path / "base"
        pt.convert(model, base, format="safetensors", cast="bf16")
        ptree("merge", base, model, "--overwrite", "-o", tmp_path / "out")
        assert config_of(tmp_path / "out") == CONFIG

    def test_mixed_weights_settle_nothing(self, convert, model):
        assert convert(model, cast="model.layers.0=bf16") == ({}, "")

    def test_is_left_alone_when_no_dtype_changed(self, convert, model):
        filled(model, {"config.json": CONFIG | {"dtype": "bfloat16"}})
        assert convert(model, drop="model.layers.1")[0]["dtype"] == "bfloat16"

    def test_a_tree_saved_with_its_companions(self, model, tmp_path):
        tree = {name: array.astype("f2") for name, array in ARRAYS.items()}
        pt.save(tmp_path / "out", tree, format="safetensors", companions=model)
        assert config_of(tmp_path / "out")["dtype"] == "float16"


class TestTying:
    def grafted(self, ptree, model, head):
        out, file = model.parent / "out", saved(model.parent / "head.safetensors", {HEAD: head})
        return ptree("merge", model, file, "-o", out).err, config_of(out)["tie_word_embeddings"]

    def test_a_grafted_head_unties(self, ptree, model):
        said, is_tied = self.grafted(ptree, model, normal((10, 4), 9))
        assert not is_tied and "stale" not in said

    def test_a_copy_of_the_embedding_does_not(self, ptree, model):
        said, is_tied = self.grafted(ptree, model, ARRAYS[EMBEDDING])
        assert is_tied and "stale" not in said

    def test_an_encoder_decoder_is_not_untied(self, refused, model, tmp_path):
        unknown = {"model_type": "newest", "is_encoder_decoder": True}
        filled(model, {"config.json": CONFIG | unknown})
        head, out = saved(tmp_path / "h.safetensors", {HEAD: normal((10, 4), 9)}), tmp_path / "out"
        assert "cannot untie" in refused("stale-config", out, "merge", model, head, "-o", out)

    @pytest.mark.parametrize("seed", [0, 9])
    def test_dropping_the_head_ties_only_a_copy(self, convert, model, seed):
        untied = CONFIG | {"tie_word_embeddings": False}
        filled(model, {"config.json": untied})
        filled(model, {"model.safetensors": ARRAYS | {HEAD: normal((10, 4), seed)}})
        if seed:
            with pytest.raises(RefusalError, match=r"lm_head\.weight is gone"):
                convert(model, drop="lm_head")
        else:
            assert convert(model, drop="lm_head") == ({}, "")


class TestNamesAndShapes:
    def test_the_depth_follows_when_the_last_layer_is_dropped(self, convert, model):
        assert convert(model, drop="model.layers.1") == ({"num_hidden_layers": 1}, "")

    def test_but_not_over_a_gap(self, convert, model):
        with pytest.raises(RefusalError, match=r"is 2, but model\.layers has only 1"):
            convert(model, drop="model.layers.0")

    def test_a_size_of_an_unknown_model_answers_for_axes_in_proportion(self, convert, model):
        filled(model, {"config.json": CONFIG | {"model_type": "newest", "inner": 4}})
        with pytest.raises(RefusalError, match="another shape"):
            convert(model, slice="model.layers.*.weight=:2", config={"inner": 3})
        assert convert(model, slice="model.layers.*.weight=:2", config="inner=2")[0]["inner"] == 2

    def test_other_names(self, convert, model):
        with pytest.raises(RefusalError, match=r"model.norm.weight is gone"):
            convert(model, rename="model.norm=model.last", config="name=y")

    def test_the_vocabulary_follows_the_embedding(self, ptree, model, tmp_path):
        taller = saved(tmp_path / "e.safetensors", {EMBEDDING: normal((16, 4))})
        said = ptree("merge", model, taller, "--overwrite", "-o", tmp_path / "out").err
        assert config_of(tmp_path / "out")["vocab_size"] == 16 and "stale" not in said

    def test_the_vocabulary_waits_for_the_bias_of_the_logits(self, model, convert):
        arrays = {"model.shared.weight": normal((10, 4)), "final_logits_bias": normal((1, 10))}
        filled(model, {"model.safetensors": arrays, "config.json": CONFIG | {"model_type": "bart"}})
        with pytest.raises(RefusalError, match="still 10 in final_logits_bias"):
            convert(model, pad="model.shared.weight=16")
        both = ["model.shared.weight=16", "final_logits_bias=1,16"]
        assert convert(model, pad=both)[0]["vocab_size"] == 16

    def test_set_does_not_reach_the_config(self, ptree, model, tmp_path):
        options = ("--to", "safetensors", "--set", "config.num_hidden_layers=1")
        assert "added config.num_hidden" in ptree("convert", model, tmp_path / "out", *options).err

    def test_a_single_file_has_no_config_to_speak_of(self, ptree, model, tmp_path):
        result = ptree("convert", model, tmp_path / "m.safetensors", "--drop", "model.layers.1")
        assert "stale" not in result.err

    def test_broken_json_cannot_follow_a_cast(self, ptree, model, tmp_path):
        filled(model, {"config.json": "{"})
        result = ptree(
            "convert", model, tmp_path / "out", "--to", "safetensors", "--cast", "f16", status=2
        )
        assert "config.json: the metadata is damaged" in result.err
        assert not (tmp_path / "out").exists()


class TestSettings:
    @pytest.mark.parametrize(
        ("text", "changed"),
        [
            ("rope.factor=8.0", {"rope": {"factor": 8.0}}),
            ("tie_word_embeddings=False", {"tie_word_embeddings": False}),
            ('architectures=["A", "B"]', {"architectures": ["A", "B"]}),
            ("name=a=b.c", {"name": "a=b.c"}),
            ("name=7", {"name": "7"}),
            (" name = é ", {"name": "é"}),
            ("name=", {"name": None}),
            ("dtype=bf16", {"dtype": "bfloat16"}),
        ],
    )
    def test_values(self, convert, model, text, changed):
        assert convert(model, config=text) == (changed, "")

    def test_have_the_last_word(self, convert, model):
        assert convert(model, cast="bf16", config={"dtype": "float32"}) == ({}, "")

    def test_a_typo_is_pointed_out(self, convert, model):
        with pytest.raises(RefusalError, match="Did you mean num_hidden_layers"):
            convert(model, config="num_hiden_layers=1")

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("vocab_size", "KEY=VALUE"),
            ("vocab_size=32k", "takes a number"),
            ("vocab_size.x=1", "holds no keys"),
            ("nothing=", "no nothing to remove"),
            ("dtype=half-ish", "half-ish"),
        ],
    )
    def test_bad_ones_write_nothing(self, convert, model, tmp_path, text, words):
        with pytest.raises(UsageError, match=words):
            convert(model, config=text)
        assert not (tmp_path / "out").exists()

    def test_need_a_config_and_room_for_it(self, ptree, model, tmp_path):
        file, edit = model / "model.safetensors", ("--config", "name=y")
        assert "--config-from" in ptree("convert", file, tmp_path / "a", *edit, status=2).err
        assert "no room" in ptree("convert", model, tmp_path / "a.npz", *edit, status=2).err

    @pytest.mark.parametrize(
        "output",
        [
            ("a.ckpt", "--to", "torch"),
            ("a.tar", "--to", "torch"),
            ("a.safetensors", "--max-shard-size", "1GB"),
        ],
    )
    def test_are_refused_for_whatever_becomes_one_file(self, ptree, model, tmp_path, output):
        target, *options = output
        done = ptree("convert", model, tmp_path / target, *options, "--config", "name=y", status=2)
        assert "no room" in done.err and not (tmp_path / target).exists()

    def test_reach_a_component(self, ptree, model, tmp_path):
        shutil.copytree(model, tmp_path / "in/text")
        filled(tmp_path / "in", {"model_index.json": {"text": ["transformers", "T"]}})
        options = ("--to", "safetensors", "--config", "text.name=y")
        ptree("convert", tmp_path / "in", tmp_path / "out", *options)
        assert config_of(tmp_path / "out/text")["name"] == "y"


class TestConfigFrom:
    @pytest.fixture
    def step(self, tmp_path):
        half = {name: array.astype("f2") for name, array in ARRAYS.items()}
        return saved(tmp_path / "step", {"params": half}, format="orbax")

    @pytest.mark.parametrize("weights", [None, "", "version https://git-lfs.github.com/spec/v1"])
    def test_supplies_the_config_and_the_tokenizer(self, convert, model, step, tmp_path, weights):
        filled(model, {"trainer_state.json": {}})
        if weights is not None:
            (model / "model.safetensors").unlink()
            filled(model, {"model.safetensors": weights} if weights else {})
        assert convert(step, subtree="params", config_from=model) == ({"dtype": "float16"}, "")
        assert names_in(tmp_path / "out") == {"config.json", "tokenizer.json", "model.safetensors"}

    def test_names_that_do_not_fit_it(self, convert, model, step):
        with pytest.raises(RefusalError, match="reads none of the names"):
            convert(step, config_from=model)

    def test_needs_a_config(self, convert, step):
        with pytest.raises(UsageError, match="finds no config"):
            convert(step, config_from=step)


class TestForce:
    @pytest.fixture(autouse=True)
    def out(self, model, tmp_path):
        out = shutil.copytree(model, tmp_path / "out")
        return filled(out, {"config.json": CONFIG | {"name": "mine"}})

    def test_the_inputs_config_replaces_it(self, convert, model):
        assert convert(model, force=True, cast="bf16") == ({"dtype": "bfloat16"}, "")

    def test_weights_without_a_config_take_the_folders(self, convert, model):
        assert convert(model / "model.safetensors", force=True) == ({"name": "mine"}, "")

    def test_config_from_replaces_it(self, convert, model):
        assert convert(model, force=True, config_from=model) == ({}, "")
