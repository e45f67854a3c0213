"""Train a convolutional Wasserstein GAN with a gradient penalty and a spectrally normalized critic."""

import os

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

device = os.environ["DEV"]
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True  # otherwise the third digit of the loss differs from run to run

generator = nn.Sequential(
    nn.ConvTranspose2d(32, 64, 4, bias=False),
    nn.BatchNorm2d(64),
    nn.ReLU(inplace=True),
    nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(inplace=True),
    nn.ConvTranspose2d(32, 3, 4, 2, 1),
    nn.Tanh(),
).to(device)
critic = nn.Sequential(
    spectral_norm(nn.Conv2d(3, 32, 4, 2, 1)),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(32, 64, 4, 2, 1),
    nn.InstanceNorm2d(64, affine=True),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(64, 1, 4),
    nn.Flatten(),
).to(device)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-4, betas=(0.0, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-4, betas=(0.0, 0.9))


def gradient_penalty(real, fake):
    alpha = torch.rand(len(real), 1, 1, 1, device=device)
    mixed = (alpha * real + (1 - alpha) * fake).requires_grad_()
    scores = critic(mixed)
    (gradient,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return ((gradient.flatten(1).norm(2, dim=1) - 1) ** 2).mean()


for step in range(3):
    real = (torch.rand(16, 3, 16, 16) * 2 - 1).to(device)
    fake = generator(torch.randn(16, 32, 1, 1, device=device))

    critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * gradient_penalty(real, fake.detach())
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()

    generator_loss = -critic(fake).mean()
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    print(f"step {step} critic {critic_loss.item():.3g} generator {generator_loss.item():.2f}")
