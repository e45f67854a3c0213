# devices: cuda
"""Train a denoising VAE on torchaudio log-mel spectrograms of resampled tones, masked by SpecAugment."""

import math
import os

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torchaudio import transforms as T

device = os.environ["DEV"]
torch.manual_seed(0)

features = nn.Sequential(T.Resample(24000, 16000), T.MelSpectrogram(n_mels=32), T.AmplitudeToDB(top_db=80)).to(device)
augment = nn.Sequential(T.FrequencyMasking(6), T.TimeMasking(8))
encoder = nn.Sequential(
    nn.Conv1d(32, 64, 5, padding=2, padding_mode="reflect"), nn.ELU(), nn.Conv1d(64, 32, 4, stride=2, padding=1)
).to(device)
decoder = nn.Sequential(
    nn.ConvTranspose1d(16, 64, 4, stride=2, padding=1),
    nn.ELU(),
    nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 32, 3, padding=1)),
).to(device)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])

seconds = torch.arange(11700) / 24000  # 40 frames
for step in range(3):
    tones = 0.5 * torch.sin(2 * math.pi * torch.empty(8, 1).uniform_(200, 2000) * seconds)
    mels = features((tones + 0.02 * torch.randn_like(tones)).to(device))
    mels = (mels - mels.mean()) / mels.std()

    mean, raw_scale = encoder(augment(mels)).chunk(2, dim=1)
    posterior = Normal(mean, F.softplus(raw_scale) + 1e-4)
    error = F.l1_loss(decoder(posterior.rsample()), mels)
    divergence = kl_divergence(posterior, Normal(torch.zeros_like(mean), torch.ones_like(mean))).mean()
    optimizer.zero_grad()
    (error + 0.1 * divergence).backward()
    optimizer.step()
    print(f"step {step} error {error.item():.3g} divergence {divergence.item():.3g}")
