"""Tensors that several ranks saved come back whole, or not at all."""

import shutil

import pytest
import torch
import torch_checkpointing
from hypothesis import example, given, settings, strategies as st
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import ptreecli as pt
from ptreecli.errors import DamageError, FormatError, PtreeWarning, RefusalError
from tests.formats.pytorch.ranks import cut, playing
from tests.support import FIXTURES, assert_same

GRID = torch.arange(35.0).reshape(7, 5)


def save_ranks(folder, mesh_shape, make, name="model_rank_{}.pt", names=None):
    for rank in range(torch.Size(mesh_shape).numel()):
        with playing(rank, mesh_shape, names) as mesh:
            torch.save(make(mesh), folder / name.format(rank))
    return folder


def rows(mesh):
    weight = cut(GRID, mesh, [Shard(0)])
    return {"a.w": weight, "head": weight, "row": cut(GRID[:1], mesh, [Shard(0)]), "step": 3}


WHOLE = {"a": {"w": GRID.numpy()}, "head": GRID.numpy(), "row": GRID[:1].numpy(), "step": 3}
PLACEMENTS = st.sampled_from([Shard(0), Shard(1), Replicate()])


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 3), PLACEMENTS), min_size=1, max_size=2), st.integers(1, 7)
)
def test_any_placement_is_joined(tmp_path_factory, mesh, height):
    shape, placements = zip(*mesh, strict=True)
    folder = tmp_path_factory.mktemp("ranks")
    save_ranks(folder, shape, lambda mesh: {"w": cut(GRID[:height], mesh, placements)})
    assert_same(pt.load(folder), {"w": GRID[:height].numpy()})


def test_fsdp_over_tensor_parallelism(tmp_path):
    whole = torch.arange(48.0).reshape(12, 4)

    def sharded(mesh):
        layer = torch.nn.Linear(4, 12, bias=False)
        layer.weight = torch.nn.Parameter(cut(whole, mesh["tp"], [Shard(0)]))
        return fully_shard(layer, mesh=mesh["dp"]).state_dict()

    save_ranks(tmp_path, (3, 2), sharded, names=("dp", "tp"))
    assert_same(pt.load(tmp_path), {"weight": whole.numpy()})


@given(st.integers(1, 20), st.sampled_from([(3, 2), (2, 2), (2, 3)]))
@settings(max_examples=12)
@example(13, (3, 2))
def test_strided_shards_are_joined_in_order_or_refused(tmp_path_factory, length, shape):
    whole, placements = torch.arange(length), [_StridedShard(0, split_factor=shape[1]), Shard(0)]
    folder = tmp_path_factory.mktemp("strided")
    save_ranks(folder, shape, lambda mesh: {"w": cut(whole, mesh, placements)})
    try:
        assert_same(pt.load(folder), {"w": whole.numpy()})
    except FormatError as error:
        assert "not one block" in str(error) and length % (shape[0] * shape[1])


def test_the_ranks_of_torch_checkpointing_are_joined(tmp_path):
    alone = torch_checkpointing.CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
    saver = torch_checkpointing.SyncCheckpointSaverConfig(writer_config=alone)
    # Its direct writes are unaligned, which ext4 rejects.
    plain = torch_checkpointing.storage.filesystem.LocalFileSystemStorageConfig(use_direct_io=False)
    config = torch_checkpointing.CheckpointManager.Config(save=saver, storage_config=plain)
    (step := tmp_path / "step_5").mkdir()
    for rank in range(2):
        with playing(rank, (2,)) as mesh:
            manager = config.build()
            state = {"model": rows(mesh), "optimizer": {"m": cut(-GRID, mesh, [Shard(1)])}}
            manager.save(str(step), state)
            manager.close()
    for path in (tmp_path, step, step / "model_1.pt"):
        assert_same(pt.load(path), WHOLE)
    assert_same(pt.load(step / "optimizer_0.pt"), {"m": -GRID.numpy()})


def test_steps_that_one_rank_saved_are_no_ranks(tmp_path):
    with playing(0, (1,)) as mesh:
        for step in range(2):
            torch.save({"w": cut(GRID + step, mesh, [Shard(0)])}, tmp_path / f"model_{step}.pt")
    assert_same(pt.load(tmp_path), {"w": GRID.numpy() + 1})
    assert_same(pt.load(tmp_path / "model_1.pt"), {"w": GRID.numpy() + 1})


def test_the_folder_means_the_model_and_a_file_means_its_family(ptree, tmp_path):
    save_ranks(tmp_path, (3,), rows)
    save_ranks(tmp_path, (3,), lambda mesh: {"m": cut(-GRID, mesh, [Shard(1)])}, "optim_rank_{}.pt")
    assert_same(pt.load(tmp_path), WHOLE)
    assert_same(pt.load(tmp_path / "optim_rank_2.pt"), {"m": -GRID.numpy()})
    assert pt.open(tmp_path)["head"].facts.notes == {"tie": "a.w"}
    assert "optim_rank_0.pt" in ptree("convert", tmp_path, f"{tmp_path}.zarr").err


@pytest.mark.parametrize("lost", range(3))
def test_a_lost_rank_is_damage(tmp_path, lost):
    (save_ranks(tmp_path, (3,), rows) / f"model_rank_{lost}.pt").unlink()
    with pytest.raises(DamageError, match="no rank saved some part"):
        pt.open(tmp_path)


def test_one_ranks_file_alone_is_not_converted(ptree, tmp_path):
    file = (save_ranks(tmp_path, (2,), rows) / "model_rank_0.pt").rename(tmp_path / "model.pt")
    assert "one rank's part" in ptree("convert", file, tmp_path / "out.zarr", status=2).err


def test_partial_sums_are_unread(ptree, tmp_path):
    save_ranks(tmp_path, (2,), lambda mesh: {"g": DTensor.from_local(GRID, mesh, [Partial()])})
    ptree(
        "convert",
        tmp_path / "model_rank_0.pt",
        tmp_path / "out.zarr",
        status=2,
        saying="one rank's part",
    )


def test_ranks_with_other_tensors_or_with_plain_ones_are_not_joined(tmp_path):
    save_ranks(tmp_path, (2,), lambda mesh: rows(mesh) | {f"stage{mesh.get_rank()}": GRID})
    with pytest.raises(FormatError, match="cannot be joined"):
        pt.open(tmp_path)
    save_ranks(tmp_path, (2,), lambda mesh: {"w": GRID})
    with pytest.raises(FormatError, match=r"no DTensors to join: model_rank_0\.pt"):
        pt.open(tmp_path)


class TestHuggingFaceExport:
    @pytest.fixture
    def files(self, tmp_path):
        folder = shutil.copytree(FIXTURES / "field/dcp_hf_writer/actor", tmp_path / "actor")
        return sorted(folder.iterdir())

    def test_gives_what_pytorch_consolidates(self, ptree, files, tmp_path):
        from torch.distributed.checkpoint import _consolidate_hf_safetensors as consolidate

        names = {str(path): 1 for path, leaf in pt.open(files[0]).leaves() if leaf.shape}
        (whole := tmp_path / "whole").mkdir()
        consolidate.consolidate_safetensors_files(str(files[0].parent), str(whole), names)
        for path in (*files, files[0].parent):
            ptree("diff", path, whole, "--drop", "**.num_batches_tracked")  # PyTorch fails on ints.

    def test_a_lost_first_rank_is_damage(self, files):
        files[0].unlink()
        with pytest.raises(DamageError, match="no rank saved some part"):
            pt.open(files[1].parent)

    def test_a_first_rank_alone_may_be_all_or_half(self, ptree, files):
        files[1].unlink()
        ptree("validate", "--strict", files[0].parent, status=1)
        with pytest.warns(PtreeWarning, match="only one rank"):
            pt.open(files[0])
        with pytest.raises(RefusalError, match="only one rank"):
            pt.load(files[0])

    def test_a_later_ranks_file_under_another_name_is_no_model(self, ptree, files):
        file = files[1].rename(files[1].parent.parent / "model.safetensors")
        assert "one rank's part" in ptree("validate", file, status=1).out

    def test_the_config_comes_along(self, ptree, files, tmp_path):
        (files[0].parent / "config.json").write_text("{}")
        ptree("convert", files[0].parent, tmp_path / "out", "--to", "safetensors")
        assert (tmp_path / "out/config.json").exists()
