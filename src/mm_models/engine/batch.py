"""The requests that are being decoded.

Their keys and values lie end to end in one row of buffers, each request in a span that is reserved for its longest
answer. A step is then a packed row with one token of each, so joining and leaving move nothing.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import DynamicCache

from ..core.causal_lm import MultimodalForCausalLM
from ..core.request_state import RequestState, kv_layers_of, state_of
from ..generation.decoding_step import DecodingStep
from ..generation.kv_buffers import KVBuffers
from ..generation.reuse import Prefix
from ..integrations.deepspeed import shard_count
from ..layers.block import Block
from ..layers.step import Step
from ..layers.visibility import Visibility
from .request import Request

GROWTH = 1024  # tokens


@dataclass(frozen=True)
class Seat:
    start: int  # of the request's span in the buffers
    state: RequestState


def bytes_per_token(model: MultimodalForCausalLM) -> int:
    decoder = model.model.language_model
    layers, heads = sum(isinstance(layer, Block) for layer in decoder.layers), decoder.spec.attention
    return 2 * layers * heads.key_heads * heads.head_dim * model.dtype.itemsize // shard_count(decoder)


class Batch:
    def __init__(self, model: MultimodalForCausalLM, most_requests: int, most_tokens: int) -> None:
        self.model, self.most_requests, self.most_tokens = model, most_requests, most_tokens
        self.seats: dict[Request, Seat] = {}
        self.decode: DecodingStep | None = None  # made for the first request, whose cache shows shapes and devices
        self.next_step: Step | None = None  # while the same requests stay

    def free_span(self, length: int) -> int | None:
        """The start of the first gap that holds so many tokens, if there is room for another request."""
        start = 0
        for request, seat in sorted(self.seats.items(), key=lambda item: item[1].start):
            if seat.start - start >= length:
                break
            start = seat.start + request.longest
        return start if len(self.seats) < self.most_requests and start + length <= self.most_tokens else None

    def join(self, request: Request, cache: DynamicCache) -> None:
        """`cache` holds the prompt, and the request has its first token."""
        start, layers = self.free_span(request.longest), kv_layers_of(cache)
        assert start is not None
        capacity = min(-(-(start + request.longest) // GROWTH) * GROWTH, self.most_tokens)
        if self.decode is None:
            self.decode = DecodingStep(self.model.model.language_model, KVBuffers(layers, capacity))
        elif capacity > self.decode.buffers.capacity:
            self.decode.grow(capacity)
        self.decode.buffers.copy_from(layers, start)
        self.seats[request], self.next_step = Seat(start, state_of(cache)), None

    def leave(self, request: Request, failed: bool = False) -> None:
        if (seat := self.seats.pop(request, None)) is None:
            return
        self.next_step = None
        if failed and self.decode is not None:  # a value that is not finite would spread even through a mask
            for keys, values in self.decode.buffers.span(seat.start, request.longest):
                keys.zero_()
                values.zero_()

    def prefix(self, request: Request) -> Prefix:
        """A copy of the keys and values of the prompt and the answer. The last token has none."""
        assert self.decode is not None
        seat, keys = self.seats[request], request.prompt.keys(request.tokens[:-1])
        layers = [(keys.clone(), values.clone()) for keys, values in self.decode.buffers.span(seat.start, len(keys))]
        return Prefix(keys, layers, seat.state)

    def step(self) -> Tensor:
        """The logits (requests, classes) that follow each request's last token, in the order of `seats`."""
        assert self.decode is not None
        step = self.next_step or self.first_step()
        assert step.positions is not None and step.visibility is not None
        start, stop = step.visibility.start, step.visibility.stop
        extent = max(seat.start + request.length for request, seat in self.seats.items())
        step = replace(step, visibility=Visibility.spans(start, stop, extent))
        ids = torch.cat([request.sequence[:, request.length - 1, None] for request in self.seats], dim=1)
        hidden = self.decode(self.model.get_input_embeddings()(ids), step, place=stop[0] - 1)
        assert step.positions is not None
        self.next_step = replace(step, positions=step.positions + 1, visibility=Visibility.spans(start, stop + 1, 0))
        return self.model.text_logits(hidden[0])

    def first_step(self) -> Step:
        places = [[seat.start for seat in self.seats.values()], [request.length for request in self.seats]]
        start, length = torch.tensor(places, device=self.model.device)[:, None]  # each (1, requests)
        step = Step(self.model.model.backend, Visibility.spans(start, start + length, 0), positions=length - 1)
        return self.model.model.resume_requests(step, [seat.state for seat in self.seats.values()])
