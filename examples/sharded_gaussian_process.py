"""An exact Gaussian process whose covariance no rank holds whole. Each computes its own rows.

torchrun --nproc-per-node 8 examples/sharded_gaussian_process.py [POINTS]
"""

import math
import os
import sys

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import trilith

NOISE, STEPS = 0.3, 20


def start() -> tuple[DeviceMesh, torch.device]:
    """NCCL needs a GPU for each rank. With fewer, gloo lets ranks share them."""
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return DeviceMesh.from_group(distributed.group.WORLD, device.type), device


def hidden_function(points: Tensor) -> Tensor:
    """What the process is to learn."""
    return torch.sin(6 * points[:, 0]) * torch.cos(4 * points[:, 1])


def rbf(first: Tensor, second: Tensor, log_length: Tensor) -> Tensor:
    """Of points in the plane."""
    squares = (first[:, :1] - second[:, 0]).square_().add_((first[:, 1:] - second[:, 1]).square_())
    return (squares * (-0.5 * torch.exp(-2 * log_length))).exp_()


def covariance(mesh: DeviceMesh, points: Tensor, log_length: Tensor, log_noise: Tensor) -> DTensor:
    """A rank's rows are those that `torch.chunk` would give it."""
    n = len(points)
    height = math.ceil(n / mesh.size())
    first = height * mesh.get_local_rank()
    rows = rbf(points[first : first + height], points, log_length).clone()  # exp's gradient needs its result
    rows.diagonal(first).add_(torch.exp(2 * log_noise))
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size((n, n)), stride=(n, 1))


def main() -> None:
    """Fit the length scale and the noise, and then predict."""
    mesh, device = start()
    n = int(sys.argv[1]) if len(sys.argv) > 1 else 16384 if device.type == "cuda" else 1200
    torch.manual_seed(0)  # every rank has all the data, which is small
    points, unseen = torch.rand(n, 2).to(device), torch.rand(500, 2).to(device)
    values = hidden_function(points) + NOISE * torch.randn(n).to(device)

    def say(text: str) -> None:
        if mesh.get_rank() == 0:
            print(text)

    say(f"{n} points on {mesh.size()} ranks, on {device.type} over {distributed.get_backend()}")
    logarithms = torch.tensor([0.1, 0.6], device=device).log().requires_grad_()
    optimiser = torch.optim.Adam([logarithms], lr=0.1, betas=(0.5, 0.9))
    for step in range(STEPS):
        optimiser.zero_grad()
        loss = -trilith.gaussian_log_prob(values, covariance(mesh, points, *logarithms)).to_local() / n
        loss.backward()
        distributed.all_reduce(logarithms.grad)  # each rank has the part that came through its own rows
        optimiser.step()
        if step % 5 == 0:
            say(f"step {step:2}: loss {loss.item():.4f}")

    with torch.no_grad():
        weights = trilith.solve_spd(covariance(mesh, points, *logarithms), values).to_local()
        error = (rbf(unseen, points, logarithms[0]) @ weights - hidden_function(unseen)).square().mean().sqrt()
    length, noise = logarithms.exp().tolist()
    say(f"length {length:.3f}, noise {noise:.3f} (truly {NOISE}), error of the predictions {error:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
