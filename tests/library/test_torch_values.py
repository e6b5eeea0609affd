"""PyTorch's values in save, load, merge and the edits."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ptreecli as pt
from ptreecli import edits, walks
from ptreecli.errors import MismatchError, UsageError
from ptreecli.frameworks.torch import to_numpy
from tests.library.meshes import mesh_of_rank
from tests.support import assert_same, saved

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)
RAMP = torch.arange(40.0).reshape(8, 5)


def random_tensor(dtype, shape=(3, 4)):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8).view(dtype)


def assert_equal(actual, wanted):
    assert (type(actual), actual.dtype, actual.shape) == (type(wanted), wanted.dtype, wanted.shape)
    assert torch.equal(actual.reshape(-1).view(torch.uint8), wanted.reshape(-1).view(torch.uint8))


def model(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back(dtype, tmp_path):
    tensor = random_tensor(dtype)
    path = saved(tmp_path / "a", {"t": tensor}, chunk_size=3)
    assert_equal(pt.load(path, framework="torch")["t"], tensor)
    assert_equal(pt.load(path, like={"t": random_tensor(dtype)})["t"], tensor)


def test_safetensors_reads_what_was_saved(tmp_path):
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.bool, torch.uint16]
    tensors = {f"t.{n}": random_tensor(dtype) for n, dtype in enumerate(dtypes)}
    found = safetensors.torch.load_file(saved(tmp_path / "a.safetensors", tensors))
    for name, tensor in tensors.items():
        assert_equal(found[name], tensor)


def test_views_are_saved_as_they_read(tmp_path):
    complex_ramp = torch.complex(RAMP, -RAMP)
    views = [RAMP.T, RAMP[2:, ::2], RAMP[0].expand(3, 5), RAMP[1, 1], RAMP[:0], complex_ramp.conj()]
    views += [complex_ramp.conj().imag, nn.Parameter(RAMP) * 2]
    path = saved(tmp_path / "a", views)
    for loaded in (pt.load(path, framework="torch"), pt.load(path, like=views)):
        torch.testing.assert_close(loaded, views, rtol=0, atol=0)


def test_a_save_neither_copies_nor_pins_the_storage(tmp_path):
    tensor = RAMP.bfloat16()
    assert to_numpy(tensor).ctypes.data == tensor.data_ptr()
    pt.save(tmp_path / "a", [tensor])
    tensor.untyped_storage().resize_(0)
    with pytest.raises(UsageError, match="freed"):
        pt.save(tmp_path / "b", [tensor])


@pytest.mark.parametrize("with_template", [False, True])
def test_training_goes_on_from_state_dicts(with_template, tmp_path):
    def start(seed):
        net = model(seed)
        optimiser = torch.optim.AdamW(net.parameters(), 0.1)
        return net, optimiser, torch.optim.lr_scheduler.MultiStepLR(optimiser, [1, 3])

    def train(net, optimiser, scheduler, steps):
        for _ in range(steps):
            optimiser.zero_grad()
            net(torch.arange(5)).square().sum().backward()
            optimiser.step()
            scheduler.step()

    first, second = start(1), start(2)
    train(*first, 2)
    train(*second, 1)
    path = saved(tmp_path / "a", [each.state_dict() for each in first])
    options = (
        {"like": [x.state_dict() for x in second]} if with_template else {"framework": "torch"}
    )
    for each, state in zip(second, pt.load(path, **options), strict=True):
        each.load_state_dict(state)
    train(*first, 3)
    train(*second, 3)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["a.zarr", "a.safetensors", "torch.pt"])
def test_ties_stay_tied(name, tmp_path):
    state, path = model(1).state_dict(), tmp_path / name
    torch.save(state, path) if name == "torch.pt" else pt.save(path, state)
    flat = pt.load(path, framework="torch", flat=True)
    for loaded in (flat, pt.load(path, like=model(2).state_dict())):
        assert loaded["0.weight"] is loaded["2.weight"]
        torch.testing.assert_close(dict(loaded), dict(state), rtol=0, atol=0)
    untied = pt.load(path, like={name: each.clone() for name, each in state.items()})
    assert untied["0.weight"].data_ptr() != untied["2.weight"].data_ptr()


def test_a_subtree_may_be_a_module_of_a_state_dict(tmp_path):
    path, norm = saved(tmp_path / "a", {"model": model(1).state_dict()}), nn.BatchNorm1d(4)
    norm.load_state_dict(pt.load(path, subtree="model.1", like=norm.state_dict()))
    assert_equal(pt.load(path, subtree="model.2.bias", framework="torch"), model(1)[2].bias.data)
    with pytest.raises(UsageError, match="no such path"):
        pt.load(path, subtree="model.3")


def test_a_tied_template_needs_only_one_of_its_names(tmp_path):
    safetensors.torch.save_model(model(1), tmp_path / "a.safetensors")
    net = model(2)
    net.load_state_dict(pt.load(tmp_path / "a.safetensors", like=net.state_dict()))
    assert_equal(net[2].weight, model(1)[2].weight)


def test_weights_that_differ_are_not_tied(tmp_path):
    loaded = pt.load(saved(tmp_path / "a", [RAMP, -RAMP]), like=[RAMP, RAMP], allow="tied-apart")
    assert_equal(loaded[1], -RAMP)


def test_a_template_gives_its_kind(tmp_path):
    path = saved(tmp_path / "a", [RAMP.numpy(), RAMP.numpy(), RAMP.numpy(), 3])
    like = [nn.Parameter(RAMP + 1), nn.Parameter(RAMP + 1, False), RAMP.to("meta"), torch.tensor(0)]
    loaded = pt.load(path, like=like)
    assert [(type(x), x.requires_grad) for x in loaded] == [
        (type(x), x.requires_grad) for x in like
    ]
    torch.testing.assert_close(loaded, [RAMP, RAMP, RAMP, torch.tensor(3)])
    with pytest.raises(MismatchError, match="float16"):
        pt.load(path, like=[RAMP.half(), *like[1:]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (RAMP.to_sparse, "sparse"),
        (lambda: RAMP.to("meta"), "meta"),
        (lambda: torch.quantize_per_tensor(RAMP, 1.0, 0, torch.qint8), "quantised"),
        (lambda: torch.masked.masked_tensor(RAMP, RAMP > 3), "MaskedTensor"),
        (nn.UninitializedParameter, "uninitialised"),
        (lambda: nn.Linear(1, 1), "cannot walk"),
    ],
)
def test_what_is_no_plain_array_is_refused(make, words, tmp_path):
    with pytest.raises(UsageError, match=f"^w: .*{words}"):
        pt.save(tmp_path / "a", {"w": make()})


def test_edits_and_merges_give_tensors():
    tree = pt.merge({"w": RAMP.bfloat16(), "step": torch.tensor(4)}, {"v": RAMP})
    tree = edits.cast(edits.set(edits.transpose(tree, "w"), "step", 0), "f16", "v")
    wanted = {"w": RAMP.bfloat16().T, "step": torch.tensor(0), "v": RAMP.half()}
    torch.testing.assert_close(tree, wanted)
    floats = wanted | {"w": RAMP.T, "v": RAMP}
    torch.testing.assert_close(walks.cast(walks.auto, "f32", tree), floats)
    placed = walks.place(walks.auto, pt.Placement.on(pt.Devices.jax()), RAMP)
    assert_same(placed, RAMP.numpy())


@pytest.mark.parametrize("rank", range(6))
def test_a_dtensor_template_gets_the_shard_that_pytorch_would_cut(rank, tmp_path):
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)]]
    layouts += [[Shard(1), Shard(1)], [_StridedShard(0, split_factor=2), Shard(0)]]
    path = saved(tmp_path / "a", [RAMP.clone() for _ in layouts])
    with mesh_of_rank(rank) as mesh:
        wanted, like = (
            [distribute_tensor(whole.clone(), mesh, each, src_data_rank=None) for each in layouts]
            for whole in (RAMP, -RAMP)
        )
        loaded = pt.load(path, like=like)
        for ours, theirs in zip(loaded, wanted, strict=True):
            assert (ours.placements, ours.shape) == (theirs.placements, theirs.shape)
            assert_equal(ours.to_local(), theirs.to_local().contiguous())


def test_dtensors_that_are_no_blocks_are_refused(tmp_path):
    with mesh_of_rank(0) as mesh:
        for placement in (Partial(), _StridedShard(0, split_factor=7)):
            tensor = DTensor.from_local(RAMP, mesh, [placement, Replicate()])
            with pytest.raises(UsageError, match="redistribute"):
                pt.save(tmp_path / "a", [tensor])


def test_no_framework_is_imported_unasked(tmp_path):
    script = (
        "import sys, numpy, ptreecli as pt; tree = {'w': numpy.ones(2)}\n"
        "pt.save('a', tree); pt.load('a', like=tree)\n"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_what_a_framework_lacks_is_refused(tmp_path):
    path = saved(tmp_path / "a", {"n": np.ones(2, np.int64), "q": np.ones(2, "int4")})
    with pytest.raises(UsageError, match="q: PyTorch has no int4"):
        pt.load(path, framework="torch")
    with pytest.raises(UsageError, match=r"n: .*would narrow"):
        pt.load(path, framework="jax")


def test_without_pytorch_the_error_names_the_install_command(tmp_path, monkeypatch):
    pt.save(tmp_path / "m", {"w": np.ones(2)})
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "ptreecli.frameworks.torch", raising=False)
    monkeypatch.delattr("ptreecli.frameworks.torch", raising=False)
    with pytest.raises(pt.errors.MissingExtraError, match="pip install torch"):
        pt.load(tmp_path / "m", framework="torch")
