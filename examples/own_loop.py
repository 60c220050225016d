"""Overlap-Local-SGD in an ordinary training loop, with one client in each process. It downloads nothing.

torchrun --standalone --nproc-per-node 2 examples/own_loop.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fedsim.optim import OverlapLocalSGD

FEATURES = 32
CLASSES = 10
EPOCHS = 4
STEPS = 50


def draw(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noisy points around one corner for each class. Your own data loader goes here."""
    labels = torch.randint(CLASSES, (count,), device=device)
    centres = 4 * torch.eye(CLASSES, FEATURES, device=device)
    return centres[labels] + torch.randn(count, FEATURES, device=device), labels


def main() -> None:
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    # Each rank draws its own data. Their weights differ too, until the optimizer broadcasts rank 0's.
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, CLASSES))
    model.to(device)
    optimizer = OverlapLocalSGD(model, lr=0.1, tau=2, alpha=0.6, gmf=0.7, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * STEPS)
    test_inputs, test_labels = draw(2000, device)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        # Every rank must take the same number of steps, or the last average would wait for ever.
        for _ in range(STEPS):
            inputs, labels = draw(32, device)
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.average()
            scheduler.step()
        # Entering is a collective, so it stays outside the rank condition.
        with optimizer.global_model(), torch.no_grad():
            if dist.get_rank() == 0:
                right = model.eval()(test_inputs).argmax(1) == test_labels
                print(f"epoch {epoch}: test accuracy {right.float().mean():.1%}")
                torch.save(model.state_dict(), "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
