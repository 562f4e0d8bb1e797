"""The held-out rows of a run, before and after training."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..evaluation.examples import Example
from ..evaluation.predictions import Prediction, Predictions, Predictor, answer_limit
from ..evaluation.scores import Evaluation
from .output import RunFolder
from .plan import Plan


@dataclass(frozen=True)
class HeldOut:
    plan: Plan
    predictor: Predictor
    folder: RunFolder

    @cached_property
    def examples(self) -> list[Example]:
        return [Example.of(row) for row in self.plan.held_out or []]

    def measure(self, when: str) -> Evaluation:
        plan = self.plan
        limits = [
            plan.recipe.max_new_tokens or answer_limit(row, plan.processor, plan.metrics) for row in self.examples
        ]
        return Evaluation.of(when, self.predictor.predict(self.examples, limits), self.examples, plan.metrics)

    def keep(self, evaluation: Evaluation) -> None:
        """A resumed run has lost the weights that gave these answers."""
        self.folder.write_json(self.file(evaluation.name), evaluation.predictions)

    def kept(self, when: str) -> Evaluation | None:
        if not self.file(when).exists():
            return None
        loss, rows = json.loads(self.file(when).read_bytes())
        predictions = Predictions(loss, [Prediction(*row) for row in rows])
        return Evaluation.of(when, predictions, self.examples, self.plan.metrics)

    def file(self, when: str) -> Path:
        return self.folder.progress / f"{when}.json"
