"""Modules, subclasses and quantised tensors that PyTorch pickled, against what it says of them."""

import argparse
import collections
import io
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ptreecli as pt
from ptreecli.errors import DamageError
from ptreecli.lazy.leaf import arrays_of
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated|Sparse)")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.ReLU())
        self.again = self.stem[0]
        self.rnn = nn.LSTM(2, 2)
        self.heads = nn.ModuleDict({"a": nn.Linear(1, 1), "none": None})
        self.gains = nn.ParameterList([torch.ones(2)])
        self.names = {0: "cat"}
        self.helper = types.SimpleNamespace(owner=self, weight=self.again.weight)


class Attributes(dict):
    pass


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def save(tmp_path):
    def save(value, name="x.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


def arrays(path):
    return {str(at): leaf.read() for at, leaf in arrays_of(pt.open(path).tree)}


def as_numpy(state_dict):
    return {name: tensor.numpy() for name, tensor in state_dict.items()}


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_a_module_is_its_state_dict(ptree, save, options):
    file = save(net := Net(), **options)
    assert_same(arrays(file), as_numpy(net.state_dict()))
    assert pt.open(file)["again.weight"].facts.notes == {"tie": "stem.0.weight"}
    assert ptree("convert", file, file.with_suffix(".zarr"), "--json").json["left_out"] == []


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_outside_the_state_dict_are_named_as_left_out(ptree, save, protocol):
    net = Net()
    net.stem.register_buffer("cache", torch.ones(2), persistent=False)
    net.stride, net.anchors = torch.ones(3), [np.ones(2)]
    file = save({"ema": net}, pickle_protocol=protocol)
    done = ptree("convert", file, out := file.with_suffix(".zarr"), "--json").json
    assert {e["name"] for e in done["left_out"]} == {"ema.stem.cache", "ema.stride", "ema.anchors"}
    assert arrays(out).keys() == {f"ema.{name}" for name in net.state_dict()}


def test_a_module_whose_weights_are_in_an_object_is_not_converted_without_them(ptree, save):
    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    file = save(packed)
    assert "0._packed_params" in ptree("convert", file, file.with_suffix(".zarr"), status=2).err


def test_two_modules_that_differ_are_not_equal(ptree, save):
    first = save({"model": (net := Net())}, "a.pt")
    net.gains[0].data += 1
    assert "gains" in ptree("diff", first, save({"model": net}, "b.pt"), status=1).out


def test_subclasses_of_dict_and_of_tensor(save):
    weight = torch.arange(4.0)
    easy = Attributes({"a.w": weight.as_subclass(Tagged), "lr": 0.1})
    vars(easy).update(easy)
    assert_same(pt.load(save({"x": easy})), {"x": {"a": {"w": weight.numpy()}, "lr": 0.1}})


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter])
def test_a_tensors_own_arrays_lie_beside_it(save, make):
    weight = make(torch.zeros(2))
    weight.absmax, weight.remark = torch.ones(1), "no array"
    wanted = {"w": np.zeros(2, "f4"), "w_absmax": np.ones(1, "f4")}
    assert_same(pt.load(save({"w": weight})), wanted)


def hiding(value):
    """Each way in which a pickle can hold a value where ptree does not read it."""
    cycle, subclass, objects = [value], Attributes(a=1), np.empty((), object)
    cycle.append(cycle)
    subclass.extra, objects[()] = [value], value
    torch.save(value, blob := io.BytesIO())
    return {
        "attribute": argparse.Namespace(a=[{"b": (value,)}]),
        "cycle": argparse.Namespace(a=cycle),
        "argument": slice(value),
        "sequence": collections.deque([value]),
        "set": {argparse.ArgumentTypeError(value)},
        "late argument": ValueError(*range(20), value),
        "odd key": {(1, 2): value},
        "objects": objects,
        **({"blob": blob} if isinstance(value, torch.Tensor) else {}),
        **({"subclass": subclass} if hasattr(value, "__len__") else {}),
    }


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    ("value", "holds"),
    [(torch.ones(2), True), (np.ones(2), True), (np.float64(1), False), (torch.float16, False)],
    ids=["tensor", "numpy array", "numpy scalar", "dtype"],
)
def test_an_unread_object_holds_arrays_exactly_if_one_can_be_reached(save, protocol, value, holds):
    found = pt.open(save(hiding(value), pickle_protocol=protocol)).tree
    assert {name: leaf.holds_arrays for name, leaf in found.items()} == dict.fromkeys(found, holds)


def test_unread_tensors_stop_a_conversion_and_other_objects_do_not(ptree, save):
    state = {"w": torch.ones(2), "args": argparse.Namespace(), "s": torch.eye(2).to_sparse()}
    out = (file := save(state)).with_suffix(".zarr")
    assert "sparse" in ptree("convert", file, out, status=2).err
    assert "args" in ptree("convert", file, out, "--drop", "s").err


WEIGHT = torch.linspace(-1, 2, 24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda: torch.quantize_per_tensor(WEIGHT, 0.02, 3, torch.qint8),
        lambda: torch.quantize_per_tensor(WEIGHT, 0.02, 128, torch.quint8)[:, 1:],
        lambda: torch.quantize_per_tensor(WEIGHT, 1e-6, 0, torch.qint32),
        lambda: torch.quantize_per_channel(
            WEIGHT, WEIGHT[1, :, 0], torch.arange(3), 1, torch.qint8
        ),
    ],
)
def test_a_quantised_tensor_keeps_its_scale_through_a_cast(ptree, save, quantize):
    file = save({"w": (tensor := quantize())})
    ptree("convert", file, file.with_suffix(".zarr"), "--cast", "bf16")
    found = pt.load(file.with_suffix(".zarr"))
    assert_same(found["w"], tensor.int_repr().numpy())
    values = (found["w"] - found["w_zero_point"]) * found["w_scale"]
    np.testing.assert_allclose(values, tensor.dequantize().numpy(), rtol=1e-6)


def test_tensors_that_differ_only_in_their_scale_are_not_equal(ptree, save):
    a, b = (torch.quantize_per_tensor(WEIGHT * k, 0.02 * k, 0, torch.qint8) for k in (1, 2))
    assert "scale" in ptree("diff", save(a, "a.pt"), save(b, "b.pt"), status=1).out


def test_a_wrapper_subclass_is_its_inner_tensors(save):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := nn.Sequential(nn.Linear(32, 4)), Int8WeightOnlyConfig())
    weight = pt.open(save(model.state_dict()))["0.weight"]
    assert_same(weight["qdata"].read(), model[0].weight.qdata.numpy())
    assert_same(weight["scale"].read(), model[0].weight.scale.numpy())
    assert weight["scale"].fixed and weight["scale"].facts.notes == {
        "encoding": "Int8Tensor[4, 32]"
    }


def test_an_unpacked_file_is_read(save, tmp_path):
    with zipfile.ZipFile(save(state := Net().state_dict())) as archive:
        archive.extractall(tmp_path)
    assert_same(arrays(tmp_path / "x"), as_numpy(state))
    (tmp_path / "x/data/0").write_bytes(b"short")
    with pytest.raises(DamageError, match=r"data/0.*cut short"):
        pt.open(tmp_path / "x")
