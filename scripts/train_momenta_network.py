"""Train a network to predict momenta: `python scripts/train_momenta_network.py`.

It maps the three axis lengths of an ellipsoid to the momenta that deform a sphere into it. The
ellipsoids have another mesh than the sphere, so the loss is the varifold.
"""

import pyvista
import torch

import torchfos
from torchfos.nn import GeodesicShooting, VarifoldLoss


def train_network(step_count: int = 40) -> tuple[float, float]:
    """Return the loss on held-out ellipsoids before and after training."""
    torch.manual_seed(0)
    template = torchfos.as_surface(pyvista.Icosphere(nsub=1))
    target = torchfos.as_surface(pyvista.Sphere(radius=1, theta_resolution=8, phi_resolution=8))
    shooting, loss = GeodesicShooting(template, steps=2), VarifoldLoss(template, width=0.7)
    output_layer = torch.nn.Linear(16, template.vertices.numel())
    for parameter in output_layer.parameters():
        torch.nn.init.zeros_(parameter)  # Training starts at the identity.
    network = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), output_layer)

    def compute_loss(stretches: torch.Tensor) -> torch.Tensor:
        momenta = network(stretches).unflatten(1, (-1, 3)) / 20
        ellipsoids = target.vertices * (1 + 0.3 * stretches[:, None])
        return loss(shooting(momenta), ellipsoids, target.faces).mean()

    held_out = 2 * torch.rand(8, 3) - 1
    initial_loss = compute_loss(held_out).item()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(2 * torch.rand(8, 3) - 1).backward()
        optimizer.step()
    return initial_loss, compute_loss(held_out).item()


if __name__ == "__main__":
    print("held-out loss: {:.2g} before training, {:.2g} after".format(*train_network()))
