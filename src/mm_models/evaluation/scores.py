"""One model's predictions with their scores, and the figures that sum them up."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from .examples import Example
from .metrics import FIELD_ACCURACY, SHARES, Judgement, Metric, Tally, benchmark_metrics, judge
from .predictions import Prediction, Predictions

MAX_FIELDS_SHOWN = 20
LABELS = {"anls": "ANLS", "cer": "CER", "json": "JSON score", "points": "point F1", "valid_json": "valid JSON"}
LABELS |= {"vqa_accuracy": "VQA accuracy", "pope_f1": "POPE F1"}


@dataclass(frozen=True)
class Evaluation:
    name: str  # of the model
    predictions: Predictions
    judgements: list[dict[str, Judgement]]  # for each row, by the name of the metric

    @classmethod
    def of(
        cls, name: str, predictions: Predictions, examples: Sequence[Example], metrics: Sequence[Metric]
    ) -> "Evaluation":
        of_benchmark = benchmark_metrics(examples)
        judgements = [
            mean_scores(row) if row.answer is None else judge(row.answer, example, metrics, of_benchmark)
            for row, example in zip(predictions.rows, examples, strict=True)
        ]
        return cls(name, predictions, judgements)

    @property
    def cut_answers(self) -> int:
        return sum(row.is_cut for row in self.predictions.rows)

    def tallies(self) -> dict[str, Tally]:
        """Summed over the rows. Exact match comes first, and the single fields last."""
        each = [item for row in self.judgements for judgement in row.values() for item in judgement.tallies.items()]
        preferences = [row.prefers_chosen for row in self.predictions.rows if row.prefers_chosen is not None]
        each += [("preference_accuracy", Tally(int(prefers))) for prefers in preferences]
        each += [("variety", Tally(row.variety)) for row in self.predictions.rows if row.variety is not None]
        sums: dict[str, Tally] = {}
        for name, tally in sorted(each, key=lambda item: (item[0] != "exact_match", is_field(item[0]))):
            amount, total = sums.get(name, (0, 0))
            sums[name] = Tally(amount + tally.amount, total + tally.total)
        return sums

    def results(self) -> dict[str, float | None]:
        """None where there is nothing to divide by, as for the precision of no points."""
        figures = {name: amount / total if total else None for name, (amount, total) in self.tallies().items()}
        return {"loss": self.predictions.loss, "exact_match": None} | figures

    def figures(self) -> dict[str, str]:
        """The results as text."""
        texts = {} if self.predictions.loss is None else {"loss": f"{self.predictions.loss:.4f}"}
        for name, (amount, total) in self.tallies().items():
            texts[name] = figure_text(name, amount / total if total else None)
            if is_share(name):
                texts[name] += f" ({amount:.0f} of {total:.0f})"
        return texts

    def __str__(self) -> str:
        figures = self.figures()
        lines = [", ".join(f"{label(name)} {text}" for name, text in figures.items() if not is_field(name))]
        lines += [f"  {label(name)}: {text}" for name, text in figures.items() if is_field(name)][:MAX_FIELDS_SHOWN]
        if self.cut_answers:
            lines.append(f"  Answers cut at their limit: {self.cut_answers}. `max_new_tokens` sets another.")
        return "\n".join(lines)


def mean_scores(prediction: Prediction) -> dict[str, Judgement]:
    """Over the pictures of a row."""
    names = prediction.pictures[0]["scores"] if prediction.pictures else ()
    means = {name: fmean(picture["scores"][name] for picture in prediction.pictures) for name in names}
    return {name: Judgement(mean, {name: Tally(mean)}, None) for name, mean in means.items()}


def is_field(figure: str) -> bool:
    return figure.startswith(f"{FIELD_ACCURACY}.")


def is_share(figure: str) -> bool:
    return figure in SHARES or is_field(figure)


def label(figure: str) -> str:
    if is_field(figure):
        return f"field {figure.partition('.')[2]}"
    return LABELS.get(figure, figure.replace("pope", "POPE").replace("_", " ") if figure in SHARES else figure)


def figure_text(figure: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.1%}" if is_share(figure) else f"{value:.4f}"


def row_records(examples: Sequence[Example], evaluation: Evaluation) -> list[dict[str, Any]]:
    return [
        {
            "row": example.number,
            "prompt": example.question,
            "expected": example.expected,
            **({"accepted": example.accepted} if example.accepted else {}),
            "answer": prediction.answer,
            "finish_reason": prediction.finish_reason,
            "cut": prediction.is_cut,
            **({} if prediction.prefers_chosen is None else {"prefers_chosen": prediction.prefers_chosen}),
            **({} if prediction.probability is None else {"probability": prediction.probability}),
            **(picture_records(prediction) if prediction.pictures else {}),
            "scores": {name: judgement.score for name, judgement in judgements.items()},
        }
        for example, prediction, judgements in zip(
            examples, evaluation.predictions.rows, evaluation.judgements, strict=True
        )
    ]


def picture_records(prediction: Prediction) -> dict[str, Any]:
    pictures = [{"seed": picture["seed"], "scores": picture["scores"]} for picture in prediction.pictures]
    return {"pictures": pictures, "variety": prediction.variety}
