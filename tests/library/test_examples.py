"""The training scripts of the manual, in real processes."""

import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ptreecli as pt
from tests.library.meshes import mesh_of_rank
from tests.support import assert_same

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "docs/examples"


def launch(name, folder, count, *runs):
    """The exit status of the last process. If that dies the rest are ended, as by torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    if name != "jax":
        coordinator = f"file://{folder}/{uuid.uuid4().hex}"
    environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    environment |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "OMP_NUM_THREADS": "1"}
    example = "train_jax.py" if name == "jax" else f"train_torch.py,--strategy={name}"
    script = [sys.executable, HERE / "launch.py", EXAMPLES / example]
    processes = [
        subprocess.Popen(
            [*script, str(n), str(count), coordinator, *runs], cwd=folder, env=environment
        )
        for n in range(count)
    ]
    try:
        return processes[-1].wait(180) or processes[0].wait(180)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        assert launch(name, folder, 2, "whole:6", "short:3", "cut:6:4") == -signal.SIGKILL
        assert (folder / "cut/.4.ptree-tmp").exists()
        assert pt.Run(folder / "cut").latest == 3
        shutil.copytree(folder / "cut", folder / "moved")
        return folder

    return folder_of


def state(file, rank=0):
    return dict(np.load(f"{file}.{rank}.npz"))


@pytest.mark.parametrize("name", ["jax", "ddp", "fsdp"])
def test_a_killed_run_reaches_the_weights_of_a_whole_one(trained, name):
    folder = trained(name)
    assert launch(name, folder, 2, "cut:6") == 0
    first, second = (state(folder / "whole.6.2", rank) for rank in range(2))
    assert_same([state(folder / "cut.6.2", rank) for rank in range(2)], [first, second])
    if name == "jax":
        assert_same(*[first[f"model.layers.{n}.kernel.value"] for n in range(2)])
    else:
        assert (first["model.1.running_mean"] != second["model.1.running_mean"]).all()
    assert sorted(os.listdir(folder / "cut")) == sorted(os.listdir(folder / "whole"))
    assert pt.validate(folder / "cut", strict=True).ok


@pytest.mark.parametrize("name", ["jax", "fsdp"])
def test_another_number_of_processes_resumes_with_the_saved_state(trained, name):
    folder = trained(name)
    assert launch(name, folder, 1, "moved:3", "moved:4") == 0
    assert_same(state(folder / "moved.3.1"), state(folder / "short.3.2"))
    assert pt.Run(folder / "moved").latest == 4


def test_the_fsdp_checkpoint_loads_onto_a_jax_mesh(trained):
    folder, mesh = trained("fsdp"), Mesh(jax.devices(), ("x",))
    wanted = state(folder / "whole.6.2")["model.0.weight"]
    columns = NamedSharding(mesh, PartitionSpec(None, "x"))
    like = jax.ShapeDtypeStruct(wanted.shape, wanted.dtype, sharding=columns)
    loaded = pt.load(folder / "whole", subtree="model.0.weight", like=like)
    assert loaded.sharding == columns
    assert_same(loaded, wanted)


def test_the_jax_checkpoint_loads_into_dtensors(trained):
    folder, name = trained("jax"), "model.layers.0.kernel.value"
    kernel = torch.from_numpy(state(folder / "whole.6.2")[name])
    with mesh_of_rank(4) as mesh:
        wanted, like = (
            distribute_tensor(x, mesh, [Shard(1), Replicate()], src_data_rank=None)
            for x in (kernel, -kernel)
        )
        loaded = pt.load(folder / "whole", subtree=name, like=like)
        assert torch.equal(loaded.to_local(), wanted.to_local())


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_lightning_resumes_through_the_manuals_plugin(tmp_path):
    import lightning

    manual, names = (EXAMPLES.parent / "training.md").read_text(), {"pt": pt}
    exec(re.search(r"```python\n([^`]*CheckpointIO[^`]*)```", manual)[1], names)

    class Model(lightning.LightningModule):
        def __init__(self, folder=tmp_path, dtype=torch.float32):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

        def training_step(self, x):
            self.log("loss", loss := (self.net(x) - x).square().mean())
            return loss

        def configure_optimizers(self):
            adam = torch.optim.Adam(self.parameters())
            return [adam], [torch.optim.lr_scheduler.MultiStepLR(adam, [1, 3])]

    def fit(name, epochs, seed, plugins=(names["PtreeIO"],), **options):
        torch.manual_seed(seed)
        keeping = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / name, monitor="loss")
        lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            callbacks=[keeping],
            plugins=[each() for each in plugins],
        ).fit(
            model := Model(),
            torch.utils.data.DataLoader(torch.arange(24.0).cos().reshape(8, 3), 4),
            **options,
        )
        return model.state_dict()

    fit("cut", 2, seed=0)
    (path,) = (tmp_path / "cut").iterdir()
    assert pt.open(path).format == "zarr"
    assert pt.load(path)["hyper_parameters"] == {"folder": tmp_path, "dtype": torch.float32}
    renamed, back, file = (tmp_path / name for name in ("renamed", "back", "back.pt"))
    pt.convert(path, renamed, rename="state_dict.net=state_dict.old")
    pt.convert(renamed, back, rename="state_dict.old=state_dict.net")
    pt.convert(back, file)
    fit("plain", 2, seed=0, plugins=())
    wanted = fit("whole", 4, seed=0)
    for name, step in (("cut", path), ("plain", tmp_path / "plain" / path.name), ("other", file)):
        resumed = fit(name, 4, seed=1, ckpt_path=step, weights_only=False)
        torch.testing.assert_close(resumed, wanted, rtol=0, atol=0)
    assert os.listdir(tmp_path / "whole") == ["epoch=3-step=8.ckpt"]
