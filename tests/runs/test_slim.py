"""`--slim` changes nothing but what it is told to take out."""

import argparse
import collections
import json
import os
import pickle
import shutil

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.formats.pickles.cutting import without_entries
from tests.runs.runs import native_run, orbax_run
from tests.support import snapshot


def two_steps(folder, parts, **options):
    for step in (1, 2):
        torch.save(parts, folder / f"{step}.pt", **options)
    return folder / "1.pt"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_other_object_in_a_pickle_stays_what_it_was(ptree, tmp_path, protocol):
    module, big = torch.nn.Linear(2, 2), torch.arange(1e5)
    others = {
        "module": module,
        "tied": module.weight,
        "view": big[5:8],
        "quantised": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        "array": np.arange(3),
        "empty": torch.ones(0),
        "counter": collections.Counter([2, 5]),
        "args": argparse.Namespace(a={1}),
    }
    optimiser = {"state": {0: {"mu": torch.ones(100_000)}}, "uses": [module.bias, big]}
    file = two_steps(tmp_path, {"optimizer": optimiser} | others, pickle_protocol=protocol)
    os.utime(file, (1e9, 1e9))
    done = ptree("prune", tmp_path, "--slim", "optimizer", "--yes", "--json").json
    found = torch.load(file, weights_only=False, mmap=True)
    assert repr(found) == repr(others) and found["tied"] is found["module"].weight
    assert 399_000 < done["freed_bytes"] < 401_000 and file.stat().st_mtime == 1e9


class Model(lightning.LightningModule):
    def __init__(self, sizes, counts):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(*sizes.tolist(), bias=counts.most_common(1)[0][0])


def test_lightning_loads_a_slimmed_step(ptree, tmp_path):
    model = Model(np.array([2, 3]), collections.Counter([True]))
    parts = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
    parts |= {"optimizer_states": [{"mu": torch.ones(2)}], "pytorch-lightning_version": "2.0.0"}
    file = two_steps(tmp_path, parts)
    ptree("prune", tmp_path, "--slim", "optimizer_states.0.mu", "--yes")
    assert "optimizer_states" not in pt.open(file)
    loaded = Model.load_from_checkpoint(file, weights_only=False)
    assert torch.equal(loaded.layer.weight, model.layer.weight)


SHARED = {"mu": torch.ones(1), "nu": torch.ones(1)}


@pytest.mark.parametrize(
    ("parts", "pattern", "options"),
    [
        ({"module": torch.nn.Linear(2, 2)}, "module.bias", {}),
        ({"list": [torch.ones(1), torch.zeros(1)]}, "list.0", {}),
        ({"a": SHARED, "b": argparse.Namespace(c=SHARED)}, "a.mu", {}),
        (SHARED, "mu", {"_use_new_zipfile_serialization": False}),
    ],
)
def test_where_more_would_change_it_is_refused(ptree, tmp_path, parts, pattern, options):
    two_steps(tmp_path, parts, **options)
    before = snapshot(tmp_path)
    assert "cannot take" in ptree("prune", tmp_path, "--slim", pattern, "--yes", status=2).err
    assert snapshot(tmp_path) == before


values = st.recursive(
    st.integers() | st.text(max_size=2) | st.frozensets(st.integers(), max_size=2),
    lambda x: (
        st.lists(x)
        | st.tuples(x, x)
        | st.dictionaries(st.text("ab"), x).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@given(
    st.lists(values, min_size=1),
    st.lists(st.integers(0, 9)),
    st.sets(st.integers(0, 9)),
    st.integers(0, 5),
)
def test_cutting_a_pickle_keeps_values_and_their_sharing(pool, picks, gone, protocol):
    whole = {f"k{n}": [pool[pick % len(pool)]] for n, pick in enumerate(picks)}
    wanted = {key: value for key, value in whole.items() if int(key[1:]) not in gone}
    paths = ({(), *[(key,) for key in keys]} for keys in (whole.keys() - wanted, wanted))
    found = pickle.loads(without_entries(pickle.dumps(whole, protocol), *paths))
    assert list(found.items()) == list(wanted.items())
    lists = [
        {id(x[0]) for x in each.values() if isinstance(x[0], list)} for each in (found, wanted)
    ]
    assert len(lists[0]) == len(lists[1])


def test_orbax_keeps_its_record_of_the_step(ptree, tmp_path):
    file = orbax_run(tmp_path) / "1/_CHECKPOINT_METADATA"
    before = json.loads(file.read_text())
    assert 1 in ptree("prune", tmp_path, "--slim", "opt_state", "--yes", "--json").json["slimmed"]
    assert json.loads(file.read_text()) == before


def test_on_a_full_disk_steps_are_removed_first(ptree, tmp_path, monkeypatch):
    def usage(_):
        return argparse.Namespace(
            total=size, free=size - sum(map(len, snapshot(tmp_path).values()))
        )

    size = sum(map(len, snapshot(native_run(tmp_path, [1.0] * 4)).values()))
    monkeypatch.setattr(shutil, "disk_usage", usage)
    done = ptree("prune", tmp_path, "--keep-last", 2, "--slim", "opt_state", "--yes", "--json").json
    assert (done["removed"], done["slimmed"]) == ([1, 2], [3])
