"""`into` fills the arrays of a state where they lie."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ptreecli as pt
from ptreecli.errors import DamageError, MismatchError, PtreeWarning, RefusalError, UsageError
from tests.library.meshes import mesh_of_rank
from tests.support import assert_same, flip_bit, normal, random_array, saved

W = normal((7, 5))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def network(seed, tied=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    if tied:
        model[2].weight = model[0].weight
    model(torch.randn(3, 4))
    return model.bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["a.zarr", "a.safetensors", "a.pt", "a.npz", "orbax"])
def test_a_model_is_filled_from_any_format(name, device, tmp_path):
    source, model = network(0).to(device), network(1).to(device)
    options = {"format": "orbax"} if name == "orbax" else {}
    path = saved(tmp_path / name, {"model": source.state_dict(), "step": 7}, **options)
    state = {"model": model.state_dict(), "step": 0}
    result = pt.load(path, into=state)
    assert result["step"] == 7
    assert all(result["model"][key] is tensor for key, tensor in state["model"].items())
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@settings(max_examples=30)
@given(
    dtype=st.sampled_from(["float32", "bfloat16", "int4", "bool", "complex64"]),
    shape=st.lists(st.integers(0, 9), max_size=3),
    step=st.sampled_from([1, 2, -1]),
    order=st.sampled_from("CF"),
)
def test_numpy_views_of_any_strides(tmp_path_factory, dtype, shape, step, order):
    array = random_array(shape, dtype)
    path = saved(tmp_path_factory.mktemp("into") / "a", [array], chunk_size=40)
    base = np.zeros([abs(step) * n for n in shape], array.dtype, order)
    view = base[(*[slice(None, None, step)] * len(shape), ...)]
    assert pt.load(path, into=[view])[0] is view
    assert_same(view, array)


def test_memory_that_numpy_cannot_fill_directly(tmp_path):
    wanted = {
        "conjugate": torch.randn(3, 2, dtype=torch.complex64),
        "pairs": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "swapped": W,
        "parameter": torch.tensor(W),
        "jax": jnp.ones(2),
    }
    state = {
        "conjugate": torch.zeros(3, 2, dtype=torch.complex64).conj(),
        "pairs": torch.zeros(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "swapped": np.zeros(W.shape, ">f4"),
        "parameter": nn.Parameter(torch.zeros(5, 7).T),
        "jax": jnp.zeros(2),
    }
    stale = state["parameter"].square().sum()
    result = pt.load(saved(tmp_path / "a", wanted), into=state)
    assert state["pairs"].view(torch.uint8).tolist() == [*range(6)]
    assert all(
        state[key].tolist() == wanted[key].tolist() for key in state.keys() - {"pairs", "jax"}
    )
    assert result["jax"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize("rank", [0, 3, 5])
def test_a_dtensor_gets_its_shard(rank, tmp_path):
    with mesh_of_rank(rank) as mesh:
        for n, placements in enumerate([[Shard(0), Shard(1)], [Replicate(), Shard(0)]]):
            wanted, tensor = (
                distribute_tensor(torch.tensor(x), mesh, placements, src_data_rank=None)
                for x in (W, -W)
            )
            assert pt.load(saved(tmp_path / str(n), [W]), into=[tensor])[0] is tensor
            assert torch.equal(tensor.to_local(), wanted.to_local())


def test_no_second_copy_is_made(tmp_path):
    path = saved(tmp_path / "a", [np.ones((12000, 4000), np.float32)])
    state = [torch.zeros(12000, 4000, dtype=torch.bfloat16)]
    with pytest.warns(PtreeWarning, match="cast"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("ptreecli.ops.load.destinations.new_buffers", pytest.fail)
        tracemalloc.start()
        pt.load(path, into=state, cast=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < state[0].nbytes and bool((state[0] == 1).all())


@pytest.mark.parametrize(
    ("last", "error", "words"),
    [
        (np.zeros((5, 7), "f4"), MismatchError, "f32"),
        (np.broadcast_to(np.float32(0), W.shape), UsageError, "read-only"),
        (torch.zeros(W.shape, device="meta"), UsageError, "to_empty"),
        (torch.zeros(5).expand(W.shape), UsageError, "overlap"),
        (nn.Linear(5, 7), UsageError, "state_dict"),
    ],
)
def test_everything_is_checked_before_anything_is_written(last, error, words, tmp_path):
    state = [np.zeros_like(W), last]
    with pytest.raises(error, match=words):
        pt.load(saved(tmp_path / "a", [W, W]), into=state)
    assert not state[0].any()


def test_damage_says_whether_the_state_is_overwritten(tmp_path):
    path, state = saved(tmp_path / "a", {"a": W, "b": W}), {"a": W * 0, "b": W * 0}
    flip_bit(path / "b/c/0/0", 3)
    with pytest.raises(DamageError, match="partly overwritten"):
        pt.load(path, into=state)
    (path / "b/c/0/0").unlink()
    with pytest.raises(DamageError) as caught:
        pt.load(path, into=(state := {"a": W * 0, "b": W * 0}))
    assert "overwritten" not in str(caught.value) and not state["a"].any()


@pytest.mark.remedy("tied-apart")
def test_weights_that_were_saved_apart_do_not_go_into_one_tensor(tmp_path):
    source, model = network(0, tied=False), network(1)
    path = saved(tmp_path / "a", source.state_dict())
    with pytest.raises(RefusalError, match=r"2\.weight.* is tied to .*0\.weight"):
        pt.load(path, into=model.state_dict())
    assert torch.equal(model[0].bias, network(1)[0].bias)
    with pytest.raises(RefusalError, match="tied"):
        pt.load(saved(tmp_path / "b", [W, -W]), into=[W * 0] * 2)
    model[2].weight = nn.Parameter(model[2].weight.clone())
    pt.load(path, into=model.state_dict())
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("background", [False, True])
def test_saves_and_loads_come_after_the_work_on_the_callers_stream(background, tmp_path):
    tensor = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        saving = pt.save(tmp_path / "a", [tensor.fill_(1)], background=background)
        assert saving is None or saving.result() is None
        torch.cuda._sleep(1 << 30)
        pt.load(tmp_path / "a", into=[tensor.fill_(2)])
    torch.cuda.synchronize()
    assert (pt.load(tmp_path / "a")[0] == 1).all() and bool((tensor == 1).all())
