"""Judge drawings against the real data: by a classifier, and by their distances in pixels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fashion import ITEMS
from torch import Tensor, nn

BATCH_SIZE, LEARNING_RATE, EPOCHS = 64, 4e-3, 2


@dataclass(frozen=True)
class Judge:
    """Images are grey levels (images, 28, 28) in 0..255."""

    classifier: nn.Module
    training_images: Tensor

    @torch.no_grad()
    def accuracy(self, levels: Tensor, labels: Tensor) -> float:
        predicted = torch.cat([self.classifier(batch[:, None] / 255).argmax(1) for batch in levels.split(BATCH_SIZE)])
        return (predicted == labels).float().mean().item()

    def report(self, levels: Tensor, labels: Tensor) -> str:
        is_sibling = (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool)
        to_sibling = distances(levels, levels).masked_fill(~is_sibling, torch.inf).amin(1)
        to_training = distances(levels, self.training_images).amin(1)
        return (
            f"{self.accuracy(levels, labels):.1%} of the right class; "
            f"nearest of its class {to_sibling.median():.1f} (least {to_sibling.min():.1f}); "
            f"nearest training image {to_training.median():.1f} (least {to_training.min():.1f})"
        )


def distances(first: Tensor, second: Tensor) -> Tensor:
    """The root mean square difference of every pair: (len(first), len(second))."""
    return torch.cdist(first.flatten(1), second.flatten(1)) / first[0].numel() ** 0.5


def train_classifier(levels: Tensor, labels: Tensor) -> nn.Module:
    """A small convolutional network. It sees real images only."""
    torch.manual_seed(0)
    classifier = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, len(ITEMS))),
    ).to(memory_format=torch.channels_last)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(levels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(classifier.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    for batch in batches:
        F.cross_entropy(classifier(levels[batch, None] / 255), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier
