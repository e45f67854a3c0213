"""Quantization-aware training: torch's fake quantizers, learned step sizes, and I-BERT's integer arithmetic."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from transformers import IBertConfig, IBertForMaskedLM

device = os.environ["DEV"]
torch.manual_seed(0)


class LearnedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, step):
        ctx.save_for_backward(weight, step)
        return (weight / step).clamp(-8, 7).round() * step

    @staticmethod
    def backward(ctx, grad):
        weight, step = ctx.saved_tensors
        levels = weight / step
        inside = (levels > -8) & (levels < 7)
        by_step = torch.where(inside, levels.round() - levels, levels.clamp(-8, 7))
        return grad * inside, (grad * by_step).sum() / (7 * weight.numel()) ** 0.5


class LearnedStepLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.step = nn.Parameter(torch.tensor(0.02))

    def forward(self, x):
        return F.linear(x, LearnedStep.apply(self.weight, self.step), self.bias)


def train(name, model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(2):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{name} step {step} loss {loss.item():.3g}")


images, labels = torch.randn(8, 3, 6, 6).to(device), torch.randint(4, (8,)).to(device)
convnet = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
convnet.qconfig = quantization.get_default_qat_qconfig("x86")
convnet = quantization.prepare_qat(quantization.fuse_modules_qat(convnet, ["1", "2", "3"]))
convnet.append(LearnedStepLinear(64, 4)).to(device)
train("convnet", convnet, lambda model: F.cross_entropy(model(images), labels))

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
bert = IBertForMaskedLM(IBertConfig(vocab_size=64, quant_mode=True, **sizes)).to(device).train()
tokens = torch.randint(3, 64, (2, 8)).to(device)
train("I-BERT", bert, lambda model: model(input_ids=tokens, labels=tokens).loss)
