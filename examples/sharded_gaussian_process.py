"""An exact Gaussian process whose covariance no rank holds whole. Each computes its own rows.

torchrun --nproc-per-node 8 examples/sharded_gaussian_process.py [POINTS]
"""

import math
import os
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import trilith

NOISE, STEPS, ROWS_AT_ONCE = 0.3, 20, 256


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
    """The kernel, between two sets of points."""
    return torch.exp((first[:, None] - second).square().sum(-1) * (-0.5 * torch.exp(-2 * log_length)))


def own_rows(mesh: DeviceMesh, points: Tensor, logarithms: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The covariance's rows that `torch.chunk` would give this rank, a few at a time, each with its place."""
    height = math.ceil(len(points) / mesh.size())
    own = range(len(points))[height * mesh.get_local_rank() :][:height]
    for place in range(0, len(own), ROWS_AT_ONCE):
        some = own[place : place + ROWS_AT_ONCE]
        rows = rbf(points[some.start : some.stop], points, logarithms[0]).clone()  # exp's gradient needs its result
        rows.diagonal(some.start).add_(torch.exp(2 * logarithms[1]))
        yield slice(place, place + len(some)), rows


@torch.no_grad()
def covariance(mesh: DeviceMesh, points: Tensor, logarithms: Tensor) -> DTensor:
    """Without a graph, which would hold several more shares."""
    n = len(points)
    share = torch.cat([points.new_empty(0, n), *(rows for _, rows in own_rows(mesh, points, logarithms))])
    return DTensor.from_local(share, mesh, [Shard(0)], shape=torch.Size((n, n)), stride=(n, 1))


def loss_and_gradient(mesh: DeviceMesh, points: Tensor, values: Tensor, logarithms: Tensor) -> tuple[Tensor, Tensor]:
    """The negative log-likelihood of a point, and its gradient for the logarithms of the length scale and the noise."""
    matrix = covariance(mesh, points, logarithms).requires_grad_()
    loss = -trilith.gaussian_log_prob(values, matrix).to_local() / len(values)
    loss.backward()
    weights, gradient = matrix.grad.to_local(), torch.zeros_like(logarithms)
    for place, rows in own_rows(mesh, points, logarithms):
        gradient += torch.autograd.grad(rows, logarithms, weights[place])[0]
    distributed.all_reduce(gradient)  # each rank has the part that came through its own rows
    return loss.detach(), gradient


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
        loss, logarithms.grad = loss_and_gradient(mesh, points, values, logarithms)
        optimiser.step()
        if step % 5 == 0:
            say(f"step {step:2}: loss {loss.item():.4f}")

    with torch.no_grad():
        weights = trilith.solve_spd(covariance(mesh, points, logarithms), values).to_local()
        error = (rbf(unseen, points, logarithms[0]) @ weights - hidden_function(unseen)).square().mean().sqrt()
    length, noise = logarithms.exp().tolist()
    say(f"length {length:.3f}, noise {noise:.3f} (truly {NOISE}), error of the predictions {error:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
