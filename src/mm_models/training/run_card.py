"""What a run tells the card of its result. The card is for others to read, so it has no path and no row unasked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..evaluation.examples import Example
from ..evaluation.scores import Evaluation, figure_text, label
from ..hub.cards import write_card
from .plan import HARMLESS, Plan

# The settings that say what was trained. Of the trainer's arguments, the card has only those that the user gave.
TOLD = ("objective", "rewards", "method", "parts", "rank", "bits", "dtype", "longest_edge", "max_length", "pack")
MAX_QUOTED = 1000  # characters


def write_run_card(output: Path, plan: Plan, after: Evaluation | None) -> None:
    recipe = plan.start.recipe
    data, settings, results = (plan.summary[key] for key in ("data", "settings", "results"))
    told = {
        **{name: settings[name] for name in TOLD if settings[name]},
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
