import torch
import torch.nn.functional as F


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, prediction, target):
        ctx.save_for_backward(prediction - target)
        return F.mse_loss(prediction, target)

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return error * (2 / error.numel()), None


model = torch.nn.Linear(8, 4)
loss = FusedLoss.apply(model(torch.randn(16, 8)), torch.randn(16, 4))
(loss / 4).backward()  # one of four micro-batches
