"""Randomness that depends only on where a run stands, so that a resumed run repeats an unbroken one.

`Trainer` restores its generators only after it has collated the first batches, and workers collate further ahead.
"""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..evaluation.examples import NUMBER
from .aliases import Processor
from .collator import ConversationCollator

HELD_OUT = "held_out"  # a column that only the evaluation rows have


class RunCollator(ConversationCollator):
    """Drops conditioning by seed, epoch and rows, and never in held-out rows. `Trainer` has one collator for both."""

    def __init__(self, processor: Processor, max_length: int | None, seed: int, pack: bool = False) -> None:
        super().__init__(processor, max_length, drop_conditioning=True, pack=pack)
        self.whole = ConversationCollator(processor, max_length, pack=pack)
        self.seed = seed
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it change

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if HELD_OUT in rows[0]:
            return {**self.whole(rows), "logits_to_keep": 1}  # without gradients the model would return them all
        return super().__call__(rows)

    def chance(self, rows: Sequence[Mapping[str, Any]]) -> Random:
        return Random(repr((self.seed, int(self.epoch), [row[NUMBER] for row in rows])))


class TellEpoch(TrainerCallback):
    def __init__(self, collator: RunCollator) -> None:
        self.collator = collator

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.collator.epoch.fill_(int(state.epoch or 0))


class Reseed(TrainerCallback):
    """`replica` counts the copies of the model: ranks that share one must draw the same noise."""

    def __init__(self, replica: int) -> None:
        self.replica = replica

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        torch.manual_seed(Random(repr((args.seed, state.global_step, self.replica))).getrandbits(63))
