"""Small runs to look at and to prune."""

import os
import warnings

import numpy as np

import ptreecli as pt
from tests.support import normal


def state(step, layers=3):
    """Later layers move faster."""

    def weights(*seed, speed=1):
        return normal((4, 8), seed) + normal((4, 8), (*seed, step)) * speed / 100

    params = {"layers": [{"w": weights(n, speed=n + 1)} for n in range(layers)], "head": weights(9)}
    return {"params": params, "opt_state": {"mu": normal((4, 8), step)}, "step": step}


def native_run(folder, losses, change=lambda step, tree: None):
    for step, loss in enumerate(losses, 1):
        change(step, tree := state(step))
        pt.save(f"{folder}/{step}", tree, metadata={"metrics": {"loss": loss}})
    return folder


NAN_STEP, STEPS = 4, range(1, 6)


def orbax_run(folder, *, items=False, poisoned=False):
    """Sharded over 8 devices. With `items`, the parameters and the optimiser are saved apart."""
    import jax
    import orbax.checkpoint as ocp

    with orbax_manager(folder) as manager:
        for step in STEPS:
            tree = state(step)
            if poisoned and step >= NAN_STEP:
                tree["params"]["layers"][1]["w"][2, 3] = np.nan
            tree = jax.tree.map(sharded, tree)
            parts = {name: tree[name] for name in ("params", "opt_state")}
            parts = parts if items else {"state": tree}
            saves = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
            saves["data"] = ocp.args.JsonSave({"seen": step})
            manager.save(step, args=ocp.args.Composite(**saves), metrics={"loss": (step - 2) ** 2})
    return folder


def orbax_manager(folder):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: -metrics["loss"])
    return ocp.CheckpointManager(folder, options=options)


def sharded(leaf):
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    spec = jax.sharding.PartitionSpec(*(None, "x")[: np.ndim(leaf)])
    return jax.device_put(leaf, jax.sharding.NamedSharding(mesh, spec))


def poison(layer, step):
    if step == NAN_STEP:
        layer.weight.data[0, 0] = np.nan


def trainer_fit(folder, steps=5, *, poisoned=False, resume=None, **options):
    """Trains a tiny Llama with transformers' Trainer, and returns its weights."""
    import torch
    import transformers as hf

    class Poison(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            poison(model.model.layers[1].mlp.up_proj, poisoned and state.global_step)

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, **sizes))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 4))]
    each_step = {"save_steps": 1, "logging_steps": 1, "eval_steps": 2, "eval_strategy": "steps"}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    rate = {"learning_rate": 0.01, "lr_scheduler_type": "constant"}
    settings = each_step | quiet | rate | options
    arguments = hf.TrainingArguments(str(folder), max_steps=steps, **settings)
    trainer = hf.Trainer(model, arguments, None, data, data, callbacks=[Poison()])
    trainer.train(resume_from_checkpoint=resume)
    return {name: value.numpy() for name, value in model.state_dict().items()}


def lightning_fit(folder, steps=5, *, poisoned=False, resume=None, savers=({},)):
    """Trains two layers with Lightning, a step an epoch, and returns their weights."""
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

        def training_step(self, batch, _):
            self.log("train_loss", loss := self.layers(batch).square().mean())
            return loss

        def on_train_batch_end(self, *_):
            poison(self.layers[1], poisoned and self.global_step)

        def configure_optimizers(self):
            optimiser = torch.optim.Adam(self.parameters(), 0.01)
            return [optimiser], [torch.optim.lr_scheduler.MultiStepLR(optimiser, [2, 5])]

    torch.manual_seed(0)
    usual = {"monitor": "train_loss", "save_top_k": -1}
    savers = [lightning.pytorch.callbacks.ModelCheckpoint(folder, **usual | x) for x in savers]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    model, trainer = Model(), lightning.Trainer(max_epochs=steps, callbacks=savers, **quiet)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 4), 2), ckpt_path=resume)
    return {name: value.numpy() for name, value in model.state_dict().items()}


def accelerate_fit(folder, steps, resume=None):
    """Trains a layer with accelerate, which saves after each step, and returns its weights."""
    import accelerate
    import torch

    torch.manual_seed(0)
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1)
    model, optimiser = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
    if resume:
        accelerator.load_state(folder / f"checkpoint_{resume}")
    for step in range((resume or 0) + 1, steps + 1):
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimiser.step(), optimiser.zero_grad()
        accelerator.save_state(folder / f"checkpoint_{step}")
    return {name: value.numpy() for name, value in model.state_dict().items()}


def saved_in_order(folder, names, pause=600):
    """Gives these steps times that lie `pause` seconds apart."""
    for place, name in enumerate(names):
        for file in (folder / name, *(folder / name).rglob("*")):
            os.utime(file, (1e9 + place * pause,) * 2)


def dcp_run(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    for step in STEPS:
        model = {"head": torch.from_numpy(state(step)["params"]["head"])}
        with warnings.catch_warnings(action="ignore"):
            saved = {"model": model, "optimizer": {"mu": torch.ones(3)}, "val_loss": 1 / step}
            dcp.save(saved, checkpoint_id=folder / f"step-{step}", no_dist=True)
    return folder
