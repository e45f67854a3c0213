"""Detect with a Faster R-CNN on a small backbone: anchors, roi_align and nms."""

import os

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation

device = os.environ["DEV"]
torch.manual_seed(0)

backbone = nn.Sequential(Conv2dNormActivation(3, 16, stride=2), Conv2dNormActivation(16, 32, stride=2), nn.MaxPool2d(2))
backbone.out_channels = 32
model = FasterRCNN(
    backbone,
    min_size=64,
    max_size=96,
    rpn_anchor_generator=AnchorGenerator(sizes=((16, 32),)),
    rpn_post_nms_top_n_test=50,
    box_head=TwoMLPHead(32 * 7 * 7, 64),
    box_predictor=FastRCNNPredictor(64, 4),
)
model.to(device).eval()

images = [torch.rand(3, 60, 80).to(device), torch.rand(3, 72, 56).to(device)]
with torch.no_grad():
    for found in model(images):
        print(len(found["boxes"]), "boxes")
        for label, score, box in zip(found["labels"][:3], found["scores"][:3], found["boxes"][:3], strict=True):
            print(label.item(), f"{score.item():.3g}", box.round().tolist())
