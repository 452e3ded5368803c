"""A GAN, with two models and two optimizers. It learns to draw points on a ring."""

import argparse

import torch
from torch import nn
from torch.nn.functional import normalize, softplus

import roundhouse

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
steps = parser.parse_args().steps


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
generator, critic = network(8, 2).to(device), network(2, 1).to(device)
generator_optimizer = torch.optim.Adam(generator.parameters(), 5e-4, betas=(0.5, 0.99))
critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.99))

# A step is a step of the last optimizer. Each worker draws its own random points, since join seeds by rank.
run = roundhouse.join(critic_optimizer, generator_optimizer, generator=generator, critic=critic, steps=steps)
for step in range(run.step, steps):
    real, fake = normalize(torch.randn(128, 2, device=device)), generator(torch.randn(128, 8, device=device))
    critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()

    loss = softplus(-critic(fake)).mean()
    generator_optimizer.zero_grad()
    loss.backward()
    generator_optimizer.step()
    run.log(loss=loss, critic_loss=critic_loss)
    if step % 200 == 0:
        rows, columns = (fake.detach().cpu() * 20 + 32).long().clamp(0, 63).T
        run.log(points=torch.zeros(64, 64).index_put((rows, columns), torch.tensor(1.0)))
run.finish()

error = (generator(torch.randn(4096, 8, device=device)).norm(dim=1) - 1).abs().mean()
run.log(eval=True, distance_from_ring=error)
print(f"distance from the ring {error:.3f}")
