"""What a run tells of itself: its plot and its model card."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..evaluation.examples import Example
from ..evaluation.scores import Evaluation, figure_text, label
from ..hub.cards import write_card
from .objectives import Objective
from .plan import HARMLESS, Plan

# The settings that say what was trained. Of the trainer's arguments, the card has only those that the user gave.
ON_CARD = (
    "objective",
    "rewards",
    "drawing",
    "method",
    "parts",
    "rank",
    "bits",
    "dtype",
    "longest_edge",
    "num_frames",
    "fps",
    "max_length",
    "pack",
)
MAX_QUOTED = 1000  # characters

History = Sequence[Mapping[str, Any]]


def curve(history: History, name: str) -> dict[int, float]:
    return {entry["step"]: entry[name] for entry in history if entry.get(name) is not None}


def save_plot(file: Path, history: History, objective: Objective, results: Mapping[str, Any]) -> None:
    names = [objective.figure, *filter(None, [objective.watched_figure])]
    figure = Figure(figsize=(7, 2 + 2 * len(names)), layout="constrained")
    for name, (axes,) in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        # A step's training figure is computed before that step's update.
        training = {step - 1: value for step, value in curve(history, name).items()}
        held_out = curve(history, f"eval_{name}")
        if "before" in results and not objective.has_its_own_loss:
            held_out = {0: results["before"]["loss"]} | held_out
        for rows, style, points in (("training", ".-", training), ("held out", "o-", held_out)):
            if points:
                axes.plot(list(points), list(points.values()), style, label=rows, clip_on=False)
                axes.legend()
        lowest = min([0, *training.values(), *held_out.values()])
        axes.set(xlabel="step", ylabel=name, xlim=(0, None), ylim=(lowest, None))
    figure.savefig(file, dpi=120)


def write_run_card(output: Path, plan: Plan, after: Evaluation | None) -> None:
    """The card is for others to read, so it quotes no row unasked."""
    recipe = plan.start.recipe
    data, settings, results = (plan.summary[key] for key in ("data", "settings", "results"))
    told = {
        **{name: settings[name] for name in ON_CARD if settings.get(name)},
        "rows": data["rows"],
        **{name: results[name] for name in ("steps", "best_step") if name in results},
        "learning_rate": settings["arguments"]["learning_rate"],
        **{name: value for name, value in recipe.arguments.items() if not name.startswith(HARMLESS)},
    }
    write_card(
        output,
        plan.summary["base_model"],
        [data["source"]],
        told,
        {when: figures(results, when) for when in ("before", "after") if when in results},
        plan.draws,
        held_out={"source": Path(data["held_out_source"]).name, "rows": len(plan.examples)} if plan.examples else {},
        example=shown_example(plan, after) if recipe.quote_rows else {},
    )


def figures(results: Mapping[str, Any], when: str) -> dict[str, str]:
    texts = {label(name): figure_text(name, value) for name, value in results[when].items() if value is not None}
    cut = results.get("cut_answers", {})
    return texts | ({"answers cut at their limit": str(cut.get(when, "unknown"))} if any(cut.values()) else {})


def shown_example(plan: Plan, after: Evaluation | None) -> dict[str, Any]:
    """The first held-out row with the model's answer, whether right or wrong. Without one, a training row's prompt."""
    answers = [row.answer for row in after.predictions.rows] if after else []
    candidates = [*zip(plan.examples, answers, strict=True), (Example.of(plan.training[0]), None)]
    shown: dict[str, Any] = {}
    for example, answer in reversed(candidates):  # so that the first of each kind stays
        if example.wants_text:
            shown |= {
                "prompt": example.question,
                "has_image": example.has_image,
                "expected": shortened(example.expected),
                "answer": shortened(answer),
            }
        elif example.prompt and not example.has_image:
            shown["drawing_prompt"] = example.question
    return {name: value for name, value in shown.items() if value is not None}


def shortened(text: str | None) -> str | None:
    return text if text is None or len(text) <= MAX_QUOTED else f"{text[:MAX_QUOTED]} [shortened]"
