"""The engine on real SmolVLM, against llama.cpp and transformers, and drawing for several clients."""

import copy

import numpy as np
import torch
import transformers
from PIL import Image

import mm_models
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.hub.defaults import DEFAULT_MODEL
from mm_models.processing.messages import user_message

from . import seeded_models
from .llama_cpp import KINDS, LlamaCpp
from .models import GREEDY, real_pair, same_tokens, step_weights
from .timing import report

TOKENS, REQUESTS, BATCH = 128, 32, 8
TOPICS = ["rain", "bicycles", "bread", "the moon", "chess", "harbours", "wool", "glaciers"]


def exactly(tokens):
    return GREEDY | {"max_new_tokens": tokens, "min_new_tokens": tokens}


def one_tile_processor():
    return transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, longest_edge=512)


def one_request(bench):
    """Ours is timed whole: a short prompt, sampling and text included."""
    (exact, peer), processor = real_pair(bench), one_tile_processor()
    messages = [user_message("Tell a story.")]
    inputs = processor.apply_chat_template(messages, **MODEL_INPUTS)
    wanted = peer.generate(**inputs, **exactly(TOKENS))[0, -TOKENS:].tolist()
    for bits, kind in KINDS.items():
        model, ours, theirs = mm_models.optimize(copy.deepcopy(exact), bits), [], []
        with mm_models.Engine(model, processor, reuse_memory=0) as engine:
            engine.submit(messages, **exactly(4)).result()
            for _ in range(bench.repeats):
                seconds, answer = bench.seconds(lambda: engine.submit(messages, **exactly(TOKENS)).result())
                ours.append(seconds)
                theirs.append(LlamaCpp(bench.llama_cpp).decoding_seconds(kind, TOKENS))
        if bits is None and answer.token_ids != wanted:
            raise SystemExit("The engine and transformers give different tokens.")
        label = f"one request{f' with {bits} bits' * bool(bits)}, {TOKENS} tokens, against llama.cpp {kind}"
        share = bench.share_of_bandwidth(step_weights(model), TOKENS, ours)
        report(label, ours, theirs, share, "see fewer_bits" if bits else "transformers' tokens")


def workload(pictures, count=REQUESTS):
    """(messages, tokens) for each request. The questions differ, so only pictures can be shared."""
    chance = np.random.default_rng(0)
    images = [
        Image.fromarray(chance.integers(0, 256, (9, 12, 3), np.uint8)).resize((448, 336)) for _ in range(pictures)
    ]
    lengths = chance.permutation(np.linspace(16, 128, count).round().astype(int)).tolist()
    return [([user_message(f"{n}. What is this?", [images[n % pictures]])], lengths[n]) for n in range(count)]


def through_the_engine(model, processor, requests):
    with mm_models.Engine(model, processor, max_batch_size=BATCH) as engine:
        answers = [engine.submit(messages, **exactly(tokens)) for messages, tokens in requests]
    return [answer.result().token_ids for answer in answers]


def through_transformers(peer, processor, requests, size):
    """A padded batch runs until its longest answer ends."""
    answers = []
    for start in range(0, len(requests), size):
        conversations, lengths = zip(*requests[start : start + size], strict=True)
        inputs = processor.apply_chat_template(list(conversations), **MODEL_INPUTS).to(peer.device)
        del inputs["image_sizes"]
        new = peer.generate(**inputs, **exactly(max(lengths)))[:, -max(lengths) :].tolist()
        answers += [ids[:length] for ids, length in zip(new, lengths, strict=True)]
    return answers


def many_requests(bench):
    (ours, peer), processor = real_pair(bench), one_tile_processor()
    mm_models.optimize(ours)
    through_the_engine(ours, processor, workload(1, count=2))
    for pictures, sizes in ((REQUESTS, (1, BATCH)), (4, (1,))):
        requests = workload(pictures)
        works = [lambda requests=requests: through_the_engine(ours, processor, requests)]
        works += [lambda r=requests, size=size: through_transformers(peer, processor, r, size) for size in sizes]
        times, answers = bench.alternate(*works, warm_up=False)
        for size, seconds, theirs in zip(sizes, times[1:], answers[1:], strict=True):
            equal = sum(a == b for a, b in zip(answers[0], theirs, strict=True))
            against = "one by one" if size == 1 else f"padded batches of {size}"
            report(
                f"{REQUESTS} requests about {pictures} pictures, against {against}",
                times[0],
                seconds,
                "",
                f"{equal} answers equal",
            )


def drawing_clients(bench):
    """Janus-Pro-1B on the engine: all clients at once, and each when the one before has its picture."""
    model = seeded_models.seeded(seeded_models.janus(bench.layers)[0], bench.device).to(bench.dtype)
    with mm_models.Engine(model, seeded_models.tiny_processor("janus_pro_hf")) as engine:

        def draw(client, **size):
            return engine.draw([user_message(f"A picture of {TOPICS[client]}.")], seed=client, **size)

        draw(0, height=32, width=32).result()
        times, drawn = bench.alternate(
            lambda: [future.result() for future in list(map(draw, range(BATCH)))],
            lambda: [draw(client).result() for client in range(BATCH)],
            warm_up=False,
        )
    codes = [torch.cat([output.tokens.flatten(1) for output in outputs]) for outputs in drawn]
    report(f"Janus-Pro-1B, {BATCH} clients drawing, against one after another", *times, "", same_tokens(bench, *codes))
