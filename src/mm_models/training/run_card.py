"""What a run tells the card of its result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..evaluation.examples import Example
from ..evaluation.scores import Evaluation, figure_text, label
from ..hub.cards import write_card
from .plan import Plan
from .resuming import HARMLESS

# The settings that say what was trained. Of the trainer's arguments, the card has only those that the user gave.
TOLD = ("objective", "rewards", "method", "parts", "rank", "bits", "dtype", "longest_edge", "max_length", "pack")
LONGEST_ANSWER = 1000  # characters


def write_run_card(output: Path, plan: Plan, held_out: Sequence[Example], after: Evaluation | None) -> None:
    data, results = plan.summary["data"], plan.summary["results"]
    tested = {"source": Path(data["held_out_source"]).name, "rows": data["held_out_rows"]} if held_out else {}
    write_card(
        output,
        plan.summary["base_model"],
        [data["source"]],
        told_settings(plan),
        {when: figures(results[when]) for when in ("before", "after") if when in results},
        plan.draws,
        held_out=tested,
        example=shown_example(plan, held_out, after),
    )


def told_settings(plan: Plan) -> dict[str, Any]:
    settings, results = plan.summary["settings"], plan.summary["results"]
    given = {name: value for name, value in plan.recipe.arguments.items() if not name.startswith(HARMLESS)}
    return {
        **{name: settings[name] for name in TOLD if settings[name]},
        "rows": plan.summary["data"]["rows"],
        **{name: results[name] for name in ("steps", "best_step") if name in results},
        "learning_rate": settings["arguments"]["learning_rate"],
        **given,
    }


def figures(results: dict[str, float | None]) -> dict[str, str]:
    return {label(name): figure_text(name, value) for name, value in results.items() if value is not None}


def shown_example(plan: Plan, held_out: Sequence[Example], after: Evaluation | None) -> dict[str, Any]:
    """The first held-out row with the model's answer, whether right or wrong. Without one, a training row's prompt."""
    answers = [row.answer for row in after.predictions.rows] if after else []
    candidates = [*zip(held_out, answers, strict=True), (Example.of(plan.training[0]), None)]
    shown: dict[str, Any] = {}
    for example, answer in reversed(candidates):  # so that the first of each kind stays
        if example.wants_text:
            shown |= {
                "prompt": example.question,
                "has_image": example.has_image,
                "expected": example.expected and example.expected[:LONGEST_ANSWER],
                "answer": answer and answer[:LONGEST_ANSWER],
            }
        elif example.prompt and not example.has_image:
            shown["drawing_prompt"] = example.question
    return {name: value for name, value in shown.items() if value is not None}
