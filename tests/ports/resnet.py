"""A small residual network, as a training script would have it."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, images):
        return F.relu(self.body(images) + self.skip(images))


class Stripes(Dataset):
    def __init__(self, count, transform=None):
        self.count, self.transform = count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % 2
        image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))
        (image if label else image.transpose(1, 2))[:, ::2] += 2
        return (self.transform(image) if self.transform else image), label


def augment(image):
    top, left = random.randrange(3), random.randrange(3)
    image = F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
    return image.flip(2) if torch.rand(()) < 0.5 else image


def make_model(width=8):
    layers = [Block(3, width, 1), Block(width, 2 * width, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(2 * width, 2)).to(memory_format=torch.channels_last)


def make_data(batch_size=16, rank=0, world_size=1, epoch=0):
    dataset = Stripes(200, augment)
    sampler = DistributedSampler(dataset, world_size, rank)
    sampler.set_epoch(epoch)
    return DataLoader(dataset, batch_size, sampler=sampler, num_workers=2, persistent_workers=True)


def make_optimizer(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=5e-4, nesterov=True)


@torch.inference_mode()
def evaluate(model, device):
    right = 0
    for images, labels in DataLoader(Stripes(64), 32, num_workers=1):
        right += (model(images.to(device)).argmax(1).cpu() == labels).sum()
    return {"accuracy": right / 64}
