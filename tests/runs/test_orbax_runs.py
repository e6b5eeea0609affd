"""Runs that Orbax's manager and its v1 API go on with."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.runs.runs import orbax_manager, orbax_run, sharded
from tests.support import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


def state(step):
    w = sharded(np.full((2, 8), step, np.float32))
    return {"w": w, "key": jax.random.key(step), "opt_state": [np.ones(2) * step], "step": step}


def assert_is(found, step):
    assert found["key"].dtype == jax.random.key(0).dtype and found["key"] == jax.random.key(step)
    assert found["step"] == step == found["w"][0, 0] == found["opt_state"][0][0]


def filled(folder, losses=(3, 1, np.nan), **options):
    with pt.Run(folder, **options) as run:
        for step, loss in enumerate(losses, 1):
            run.save(step, state(step), metrics={"loss": loss}, metadata={"note": "hi"})
    return run


def test_the_manager_goes_on_and_then_ptree_does(tmp_path):
    filled(tmp_path, (3, 1, 2, 0), format="orbax").rewind(3)
    with orbax_manager(tmp_path) as manager:
        assert (sorted(manager.all_steps()), manager.best_step()) == ([1, 2, 3], 2)
        assert manager.metadata(2).custom_metadata == {"note": "hi"}
        assert_is(restored := manager.restore(3).state, 3)
        assert restored["w"].sharding == state(3)["w"].sharding
        saved = ocp.args.Composite(state=ocp.args.StandardSave(state(4)))
        manager.save(4, args=saved, metrics={"loss": 0.5})
    with pt.Run(tmp_path, format="orbax", keep_best=1, by="min:loss") as run:
        assert_is(run.load(like=state(0)), 4)
        run.save(5, state(5), metrics={"loss": 9})
    assert run.steps == [4, 5]


def test_v1_goes_on(tmp_path):
    filled(tmp_path, format="orbax")
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.metadata(2).metrics == {"loss": 1}
        assert np.isnan(checkpointer.metadata(3).metrics["loss"])
        assert_is(checkpointer.load(), 3)
        assert_is(checkpointer.load(2, state(0)), 2)
        checkpointer.save(4, state(4), metrics={"loss": 0.5})
    assert_is(pt.Run(tmp_path, format="orbax").load("min:loss", like=state(0)), 4)


def test_in_a_folder_of_orbaxs_steps_a_run_is_refused_or_goes_on_as_orbax(tmp_path):
    options = ocp.CheckpointManagerOptions()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(1, args=ocp.args.StandardSave(state(1)))
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match="format='orbax'"):
        pt.Run(tmp_path, keep_last=1).save(2, state(2))
    assert snapshot(tmp_path) == before
    pt.Run(tmp_path, keep_last=1, format="orbax").save(2, state(2)).result()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert_is(manager.restore(None, args=ocp.args.StandardRestore(state(0))), 2)
        assert manager.save(3, args=ocp.args.StandardSave(state(3)))


def test_steps_with_items_that_a_run_cannot_save_are_refused(tmp_path):
    with pytest.raises(UsageError, match="would leave out: data"):
        pt.Run(orbax_run(tmp_path), format="orbax").save(6, state(6))


def test_a_manager_may_give_its_steps_any_prefix(ptree, tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="llama")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(state(step)))
    assert ptree("prune", tmp_path, "--keep-last", 1, "--yes", "--json").json["removed"] == [1]
    assert_is(ocp.CheckpointManager(tmp_path, options=options).restore(None), 2)


def test_a_native_step_is_exported_as_one_of_the_managers(ptree, tmp_path):
    filled(tmp_path / "run")
    ptree("convert", tmp_path / "run", tmp_path / "orbax/2", "--step", 2, "--to", "orbax")
    with orbax_manager(tmp_path / "orbax") as manager:
        assert manager.metrics(2) == {"loss": 1}
        assert_is(manager.restore(2).state, 2)
    with v1.training.Checkpointer(tmp_path / "orbax") as checkpointer:
        assert checkpointer.metadata(2).metrics == {"loss": 1}
        assert_is(checkpointer.load(), 2)
        assert_is(checkpointer.load(2, state(0)), 2)
