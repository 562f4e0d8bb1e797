"""A multiple-choice row's answer, from the scores of all the ways to give each option."""

from collections.abc import Sequence

import torch

# Each model has its habit. SmolVLM writes "Answer: B", and its scores for a bare letter are no better than chance.
WORDINGS = ("{letter}", "{letter}.", "({letter})", "{line}", "Answer: {letter}", "The answer is {letter}.")


def candidates(option_lines: Sequence[str]) -> list[str]:
    return [wording.format(letter=line[0], line=line) for line in option_lines for wording in WORDINGS]


def likeliest_letter(option_lines: Sequence[str], logprobs: Sequence[float]) -> tuple[str, float]:
    """With its probability among the options, from the log-probabilities of the `candidates`."""
    shares = torch.tensor(logprobs, dtype=torch.float64).softmax(0).view(-1, len(WORDINGS)).sum(1)
    return option_lines[int(shares.argmax())][0], float(shares.max())
