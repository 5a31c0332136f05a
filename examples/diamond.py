"""The smallest task graph: one task, then two side by side, then one that needs both.

It computes `P @ P.T + Q @ P` for `P = X @ Y`, and then does so again for another X without being rebuilt.
"""

import torch
from _measuring import announce_device, relative_error

import trilith
from trilith import blas

device = announce_device()
x, y, q = torch.randn(3, 256, 256, device=device)
p = torch.empty_like(x)

graph = trilith.Graph()
top = graph.task(blas.gemm, x, y, p).named("P = X Y")
left = graph.task(blas.gemm, p, p.mT).named("P P'")
right = graph.task(blas.gemm, q, p).named("Q P")
top.precede(left, right)
bottom = graph.task(blas.geam, left, right).named("sum")  # tasks as arguments bring their own edges
print(graph.to_dot())

for _ in range(2):
    x.normal_()
    graph.run()
    exact = x.double() @ y.double()
    print(f"error {relative_error(bottom.result, exact @ exact.mT + q.double() @ exact):.1e}")
