"""The model as a run found it: the reference of DPO and of the KL penalty, and the frozen judge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch
from torch import nn

from ..data.collator import Processor
from ..evaluation.picture_metrics import Drawn, OwnModel, PictureMetric, Scorer
from ..evaluation.predictions import undisturbed


class Reference:
    """It keeps only the weights that train, so under LoRA it takes next to no memory."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.others = []
        for weight in self.weights:
            # Both are copies, since products round otherwise where a mapped file leaves a weight unaligned.
            self.others.append(weight.detach().clone())
            weight.data = weight.detach().clone()

    @contextmanager
    def active(self) -> Iterator[None]:
        self.swap()
        try:
            with torch.no_grad():
                yield
        finally:
            self.swap()

    def swap(self) -> None:
        for index, weight in enumerate(self.weights):
            weight.data, self.others[index] = self.others[index].to(weight), weight.data
        torch.clear_autocast_cache()  # it knows a weight by its identity


class Judges:
    """What a run compares its model with. Ask for each before training begins or resumes."""

    def __init__(self, model: nn.Module, processor: Processor, device: torch.device) -> None:
        self.model, self.processor, self.device = model, processor, device
        self.loaded: dict[PictureMetric, Scorer] = {}  # a reward is often the metric too

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.model)

    def scorers(self, metrics: Sequence[PictureMetric]) -> dict[str, Scorer]:
        self.loaded |= {metric: self.load(metric) for metric in metrics if metric not in self.loaded}
        return {metric.name: self.loaded[metric] for metric in metrics}

    def load(self, metric: PictureMetric) -> Scorer:
        scorer = metric.load(OwnModel(lambda: self.model, self.processor), str(self.device))
        weights = self.reference.active if metric.needs_own_model else nullcontext

        def score(drawn: Sequence[Drawn]) -> list[float]:
            with undisturbed(self.model), weights():
                return scorer(drawn)

        return score
