import copy

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from seafec import EEBA, MEFE, MSCA, SCARF, SEAFEC
from tests.twins import randomized


def train_on_half(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = SEAFEC(3, 8), SEAFEC(8, 8, norm=False), SCARF(8, 8), MEFE(8, 8), MSCA(8, 8), EEBA(8)
    model, batch = randomized(nn.Sequential(*layers)), torch.randn(2, 2, 3, 16, 16)
    alone, parallel = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # a second step fails if the first left a parameter unused
        parallel(batch[rank]).square().mean().backward()
        (sum(alone(half).square().mean() for half in batch) / 2).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
    dist.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path):
    mp.spawn(train_on_half, (tmp_path / "rendezvous",), nprocs=2)
