"""Drawings in the engine: each runs up to its next work, and waits while the engine's steps do that."""

from collections import deque
from typing import Any

import torch

from ..generation.drawing import DrawingSteps, Flow
from ..generation.guided import GuidedCodes
from .request import CodeRequest
from .request_queue import Handle


class Drawing:
    """A call of `generate_images`, which pauses wherever it yields."""

    def __init__(self, steps: DrawingSteps, adapter: str | None) -> None:
        self.steps, self.adapter = steps, adapter
        self.pictures: list[CodeRequest] = []  # while its codes are being sampled
        self.flow: Flow | None = None  # while its latents are being denoised

    @property
    def progress(self) -> tuple[int, int]:
        """Of the work that it waits for."""
        if self.flow is not None:
            return self.flow.done, self.flow.total
        return sum(len(picture.tokens) for picture in self.pictures), sum(p.max_new_tokens for p in self.pictures)

    def resume(self, device: torch.device) -> None:
        """Run it up to its next work. At its end this raises StopIteration, with the output."""
        codes = torch.tensor([picture.tokens for picture in self.pictures]).to(device) if self.pictures else None
        self.pictures, self.flow = [], None
        work: Any = self.steps.send(codes)
        if isinstance(work, GuidedCodes):
            self.pictures = [CodeRequest(work, index, self.adapter) for index in range(len(work.sampler.generators))]
        else:
            self.flow = work


class DrawingQueue:
    def __init__(self, max_batch_size: int, max_num_batched_tokens: int) -> None:
        self.max_batch_size, self.max_num_batched_tokens = max_batch_size, max_num_batched_tokens
        self.waiting: deque[tuple[Handle, Drawing]] = deque()
        self.begun: dict[Handle, Drawing] = {}

    def admit(self) -> Handle | None:
        """Codes wait in the scheduler. Other drawings keep keys outside the pool, so few are begun at a time."""
        if not self.waiting:
            return None
        outside = [drawing for drawing in self.begun.values() if not drawing.pictures]
        tokens = sum(drawing.flow.tokens for drawing in outside if drawing.flow)
        is_full = len(outside) >= self.max_batch_size or tokens >= self.max_num_batched_tokens
        if is_full or not all(drawing.flow for drawing in outside):
            return None
        handle, drawing = self.waiting.popleft()
        self.begun[handle] = drawing
        return handle

    def remove(self, handle: Handle, drawing: Drawing) -> None:
        if self.begun.pop(handle, None) is None:
            self.waiting.remove((handle, drawing))
