"""One model, written as people write for a GPU and as they write for a CPU."""

import torch
from torch import nn

GPU = "cuda"


class Portable(nn.Module):
    """What each of the others must equal."""

    def __init__(self, shape, classes):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(shape[0], 16), nn.Tanh(), nn.Linear(16, classes))
        self.prepare()
        nn.init.kaiming_normal_(self.net[0].weight)

    def prepare(self):
        pass

    def forward(self, x):
        return self.net(x - 0.5)


class ForAGpu(Portable):
    """It is initialised on the GPU, keeps a plain tensor there, and moves its input."""

    def prepare(self):
        self.to(GPU)
        self.mean = torch.full((8,), 0.5, device=GPU)

    def forward(self, x):
        return self.net(x.to(GPU) - self.mean)


class ForTheFirstGpu(Portable):
    def prepare(self):
        self.cuda()

    def forward(self, x):
        return self.net(x.cuda(0) - torch.full((8,), 0.5, device="cuda:0"))


class ForACpu(Portable):
    """It keeps plain tensors, and makes one without naming a device."""

    def prepare(self):
        self.means = [torch.full((8,), 0.25)]

    def forward(self, x):
        return self.net(x - self.means[0] - torch.full((8,), 0.25))
