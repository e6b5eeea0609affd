"""`validate` checks all of a model folder, and raises no false alarm."""

import hashlib
import os
import shutil
import time

import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save

import ptreecli as pt
from tests.models.samples import FIELD, codes, config_of, field_copy, filled, sharded, weights
from tests.support import FIXTURES, flip_bit, normal

STATE = (FIXTURES / "torch" / "state.pt").read_bytes()


@pytest.fixture
def step(tmp_path):
    return field_copy("trainer_damaged_step", tmp_path) / "out/checkpoint-5"


def failures(path, **options):
    report = pt.validate(path, **options)
    return [(each["code"], os.path.relpath(each["file"], path)) for each in report.findings]


class TestFilesBesideTheWeights:
    def test_a_sound_step_is_checked_whole(self, step):
        report = pt.validate(step, strict=True, finite=True)
        assert report.ok and not report.left_out
        assert "optimizer.pt" in report.checked[0]["notes"][-1]

    @pytest.mark.parametrize(
        "name",
        [
            *("optimizer.pt", "optimizer.bin", "rng_state_0.pth", "random_states_0.pkl"),
            *("pytorch_model.bin", "global_step5/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ],
    )
    @pytest.mark.parametrize("quick", [False, True])
    def test_one_that_is_cut_short(self, step, name, quick):
        filled(step, {name: STATE[:-300]})
        assert [file for _, file in failures(step, quick=quick)] == [name]

    def test_a_flipped_bit_in_an_optimiser(self, step):
        pt.save(step / "moments.npz", {"m": normal(500)})
        flip_bit(step / "moments.npz", 900)
        assert failures(step) == [("checksum", "moments.npz")]
        assert failures(step, drop="moments.npz") == []

    def test_an_optimiser_of_nothing_but_zeros(self, step):
        assert not pt.validate(filled(step, {"optimizer.bin": bytes(500)})).ok

    def test_a_variant_that_lacks_a_shard(self, step):
        filled(step, sharded("model.fp16", "model.safetensors.index.fp16.json", 1))
        (step / "model.fp16-00002-of-00002.safetensors").unlink()
        assert codes(pt.validate(step)) == ["missing-shard"]

    def test_a_modules_weights(self, tmp_path):
        folder = shutil.copytree(FIXTURES / "sentence_modules/encoder", tmp_path / "encoder")
        os.truncate(folder / "2_Dense/model.safetensors", 200)
        assert failures(folder) == [("truncated", "2_Dense/model.safetensors")]

    @pytest.mark.parametrize("name", ["config.json", "trainer_state.json", "sub/tokenizer.json"])
    @pytest.mark.parametrize("text", ['{"a": 1', "", '\ufeff{"a": 1}', '{"a": 1}\n{"a": 2}'])
    def test_json_that_its_loader_cannot_read(self, step, name, text):
        assert failures(filled(step, {name: text})) == [("bad-metadata", name)]
        assert not pt.validate(step).ok

    def test_what_has_no_check_is_named(self, step):
        files = {"log.json": '{"a": 1}\n{"a": 2}\n', "onnx/model.onnx": "x", "raw.bin": b"\x81\xff"}
        report = pt.validate(filled(step, files), strict=True)
        assert report.ok and {each["name"] for each in report.left_out} == {"onnx", "raw.bin"}


class TestRuns:
    def test_the_steps_under_a_final_model(self):
        report = pt.validate(out := FIELD / "trainer_damaged_step/out")
        assert [(each["subject"], each["ok"]) for each in report.checked] == [
            (str(out), True),
            (f"{out}/checkpoint-5", True),
            (f"{out}/checkpoint-10", False),
        ]
        assert pt.validate(out, step=5).ok and not report.left_out

    def test_a_final_file_beside_steps(self, tmp_path):
        output = field_copy("final_beside_steps", tmp_path) / "output"
        assert pt.validate(output, strict=True).ok
        os.truncate(output / "model_final.pth", 1000)
        assert [file for _, file in failures(output)] == ["model_final.pth"]

    @pytest.mark.parametrize("chosen", [(), ("--step", "4999")])
    def test_a_lock_file_is_held_against_what_it_was_taken_of(self, ptree, tmp_path, chosen):
        output = field_copy("final_beside_steps", tmp_path) / "output"
        for step in ("0004999", "0009999"):
            (output / f"model_{step}.pth").write_bytes((output / "model_final.pth").read_bytes())
        lock = tmp_path / "lock.json"
        lock.write_text(ptree("inspect", output, "--digest", "--json", *chosen).out)
        checked = pt.validate(output, against=lock).checked
        compared = [each["subject"] for each in checked if "and content" in each["notes"][-1]]
        assert compared == [f"{output}/model_{'0004999' if chosen else 'final'}.pth"]

    def test_a_diffusers_trainers_step(self, tmp_path):
        unet = "unet/diffusion_pytorch_model.safetensors"
        filled(tmp_path, {f"checkpoint-5/{unet}": weights(), "checkpoint-5/optimizer.bin": STATE})
        assert pt.validate(tmp_path, strict=True).ok and list(pt.load(tmp_path)) == ["unet"]


class TestTheConfig:
    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"num_hidden_layers": 2}, "num_hidden_layers is 2, but model.layers has only 1"),
            ({"vocab_size": 25}, "vocab_size is 25, but lm_head.weight has 24 rows"),
            ({"model_type": "newest", "text_config": {"n_layer": 3}}, "n_layer is 3"),
            ({"model_type": "newest", "num_hidden_layers": 12, "num_hidden_groups": 1}, None),
        ],
    )
    def test_promises_more_than_the_weights_have(self, step, change, words):
        report = pt.validate(filled(step, {"config.json": config_of(step) | change}), quick=True)
        assert report.ok and codes(report) == ["stale-config"] * bool(words)
        assert not words or words in report.findings[0]["message"]


class TestZeros:
    LAYERS = {f"layers.{n}.weight": normal((48, 64), n) for n in range(4)}  # noqa: RUF012

    def found(self, folder, data):
        return codes(pt.validate(filled(folder, {"m.safetensors": data}) / "m.safetensors"))

    def test_the_second_half_of_a_file(self, ptree):
        file = FIELD / "zeroed_tail/model.safetensors"
        assert "turns to zeros" in ptree("validate", file, "--strict", status=1).out

    @given(lost=st.integers(5000, 4 * 48 * 64 * 4))
    def test_wherever_a_download_stops(self, tmp_path, lost):
        on_a_row = lost % 256 < 8 and lost < 2 * 48 * 256 + 8  # As padding does.
        data = save(self.LAYERS)[:-lost] + bytes(lost)
        assert on_a_row or self.found(tmp_path, data) == ["zeroed"]

    def test_a_hole_in_the_middle(self, tmp_path):
        data = bytearray(save({"w": normal((2000, 1000))}))
        data[1 << 20 : 4 << 20] = bytes(3 << 20)
        assert self.found(tmp_path, bytes(data)) == ["zeroed"]

    @pytest.mark.parametrize(
        "last",
        [
            {f"z.{n}.lora_B.weight": np.zeros((64, 32), "f4") for n in range(3)},
            {f"state.{n}.{m}": np.zeros((64, 64), "f4") for n in "01" for m in ("exp_avg", "v")},
            {"output.weight": np.zeros((64, 64), "f4"), "output.bias": np.zeros(64, "f4")},
            {"wte.weight": np.pad(normal((50, 64)), ((0, 78), (0, 0)))},
            {"tokens": np.pad(np.arange(1, 100), (0, 5000)).astype("i4")},
        ],
        ids=lambda last: next(iter(last)),
    )
    def test_arrays_that_are_zero_by_design(self, tmp_path, last):
        assert self.found(tmp_path, save(self.LAYERS | last)) == []


class TestTheHubsChecksum:
    DATA = save(weights())
    SHA256 = hashlib.sha256(DATA).hexdigest()

    @pytest.mark.parametrize("name", ["", "model.safetensors"])
    def test_in_its_cache(self, tmp_path, name):
        blob = filled(tmp_path, {f"blobs/{self.SHA256}": self.DATA}) / "blobs" / self.SHA256
        snapshot = tmp_path / "snapshots" / ("1" * 40)
        snapshot.mkdir(parents=True)
        (snapshot / "model.safetensors").symlink_to(f"../../blobs/{self.SHA256}")
        assert "the Hub's SHA-256" in pt.validate(snapshot / name).checked[0]["notes"][0]
        flip_bit(blob, len(self.DATA) - 9)
        report = pt.validate(snapshot / name)
        assert not report.ok and codes(report) == ["checksum"]

    @pytest.mark.parametrize(("age", "severity"), [(0, "error"), (60, "warning")])
    def test_in_a_download_folder(self, tmp_path, age, severity):
        note = f"{'1' * 40}\n{self.SHA256}\n{time.time() + 30}\n"
        name = "unet/diffusion_pytorch_model.safetensors"
        filled(tmp_path, {name: self.DATA, f".cache/huggingface/download/{name}.metadata": note})
        assert pt.validate(tmp_path / "unet", strict=True).ok
        flip_bit(tmp_path / name, len(self.DATA) - 9)
        os.utime(tmp_path / name, (0, time.time() + age))
        (finding,) = pt.validate(tmp_path / "unet").findings
        assert (finding["code"], finding["severity"]) == ("checksum", severity)
