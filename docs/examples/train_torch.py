"""Trains a PyTorch model with DDP or FSDP2 on several processes, and goes on after a crash."""

import argparse
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ptreecli as pt


def batches(done):
    """This process's share of the data, shuffled in each epoch, from batch number `done` on."""
    data = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 3, sampler=sampler, generator=torch.Generator())
    first, skipped = divmod(done, len(loader))
    for epoch in itertools.count(first):
        sampler.set_epoch(epoch)
        yield from itertools.islice(loader, skipped if epoch == first else 0, None)


def train(folder, steps, strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 25), nn.BatchNorm1d(25), nn.Dropout(), nn.Linear(25, 24))
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    torch.manual_seed(1 + dist.get_rank())
    losses = []

    def state():
        # Unlike optimiser.state_dict(), this has Adam's moments before the first step.
        weights, moments = get_state_dict(model, optimiser)
        return {
            "model": weights,  # The running statistics in it are each process's own,
            "optimiser": moments,
            "scheduler": scheduler.state_dict(),
            "rng": torch.get_rng_state(),  # and so are these two.
            "losses": losses,
        }

    with pt.Run(folder, keep_last=2, keep_best=1, by="min:loss") as run:
        done = run.latest or 0
        if done:
            saved = run.load(into=state())
            set_optimizer_state_dict(model, optimiser, saved["optimiser"])  # Its learning rate.
            scheduler.load_state_dict(saved["scheduler"])
            torch.set_rng_state(saved["rng"])
            losses = saved["losses"]
        for step, x in zip(range(done + 1, steps + 1), batches(done), strict=False):
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            scheduler.step()
            losses.append(loss.item())
            run.save(step, state(), metrics={"loss": loss})
    return state()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="fsdp")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument(
        "--coordinator", required=True, help="a new shared file, as file:///tmp/meet"
    )
    options = parser.parse_args()
    dist.init_process_group(
        "gloo", init_method=options.coordinator, rank=options.rank, world_size=options.processes
    )
    train(options.folder, options.steps, options.strategy)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
