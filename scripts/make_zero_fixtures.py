"""Has DeepSpeed write `tests/fixtures/zero`, with what its own `zero_to_fp32` makes of each.

pip install deepspeed  # 0.20.4, in an environment of its own, with PyTorch for CPUs
python scripts/make_zero_fixtures.py tests/fixtures/zero
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

RANKS = 3
CASES = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 20}, "bf16": {"enabled": True}},
}


class Model(nn.Module):
    """With sizes that the ranks do not divide, a tie, a frozen layer and buffers."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(5, 11, bias=False)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 5))
        self.frozen, self.gain = nn.Linear(5, 5).requires_grad_(False), nn.Parameter(torch.ones(1))
        self.register_buffer("table", torch.randn(3).half())
        self.register_buffer("count", torch.tensor(7))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.frozen(self.layers(self.embed(tokens))) * self.gain).square().mean()


def train(rank, folder, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Gloo needs no compiler.
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    for name, config in CASES.items():
        torch.manual_seed(0)
        model = Model()
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [each for each in trained if each.ndim == n]} for n in (2, 1)]
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config["zero_optimization"] |= buckets
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(groups, 0.01),
            config=config | {"train_micro_batch_size_per_gpu": 4},
        )
        for _ in range(2):
            engine.backward(engine(torch.randint(11, (RANKS, 4))[rank]))
            engine.step()
        engine.save_checkpoint(folder / name)
        if rank == 0:
            weights = get_fp32_state_dict_from_zero_checkpoint(folder / name)
            copies = {key: each.detach().clone() for key, each in weights.items()}
            save_file(copies, folder / f"{name}.safetensors")
            for script in (folder / name).glob("*.py"):
                script.unlink()


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    shutil.rmtree(output := Path(sys.argv[1]), ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (output, f"file://{scratch}/meet"), RANKS)
