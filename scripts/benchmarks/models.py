"""Whole models, against transformers."""

import resource
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image

import mm_models
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.hub.defaults import DEFAULT_MODEL
from mm_models.kernels.cpu.packed_linear import PackedLinear
from mm_models.processing.image_batch import ImageGeometry, PreparedImage

from . import seeded_models
from .timing import report

STEPS, PROMPT_TOKENS = 32, 256
FOLLOW_UP = "Which colours are there?"
GREEDY = {"do_sample": False, "repetition_penalty": 1.0}


def weights_of(*modules):
    """As a step reads them: packed, where they are."""
    packed = [part.packed for module in modules for part in module.modules() if isinstance(part, PackedLinear)]
    stored = [tensor for weight in packed for tensor in (weight.words, weight.scales) if tensor is not None]
    return [*stored, *(weight for module in modules for weight in module.parameters())]


def step_weights(model):
    """What one step of text reads. Cross-attention layers rest while there is no picture."""
    layers = [layer for layer in model.model.language_model.layers if hasattr(layer, "self_attn")]
    return weights_of(*layers, model.lm_head)


def same_tokens(bench, ours, theirs):
    """In half precision, near ties between seeded logits part the two sooner or later."""
    leading = int((ours == theirs).flatten(1).cumprod(1).sum(1).min())
    if bench.dtype == torch.float32 and leading < min(STEPS, ours[0].numel()):
        raise SystemExit(f"The two models part after {leading} tokens.")
    return f"first {leading} of {ours[0].numel()} tokens equal"


def same_values(bench, ours, theirs):
    gap = (ours.float() - theirs.float()).abs().max().item()
    if bench.dtype == torch.float32 and not gap < 2e-3:
        raise SystemExit(f"The two models differ by {gap}.")
    return f"within {gap:.0e}"


def prompts(bench, rows, length):
    ids = torch.randint(20000, 40000, (rows, length), generator=torch.Generator().manual_seed(0)).to(bench.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prefill(bench, label, ours, peer, our_inputs, peer_inputs):
    first = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, **GREEDY}
    works = (lambda: ours.generate(**our_inputs, **first)), (lambda: peer.generate(**peer_inputs, **first))
    times, outputs = bench.alternate(*works)
    words = [output.logits[0][:, 20000:40000] for output in outputs]  # Chameleon's port overwrites its image logits
    report(label, *times, bench.share_of_flops(works[0], times[0]), same_values(bench, *words))


def decode(bench, label, ours, peer, rows=1, steps=STEPS):
    steps = 224 if bench.device == "cuda" else steps
    inputs, options = prompts(bench, rows, 16), {"max_new_tokens": steps, "min_new_tokens": steps, **GREEDY}
    times, outputs = bench.alternate(
        *(lambda m=model: m.generate(**inputs, **options)[:, 16:] for model in (ours, peer))
    )
    read = step_weights(ours)
    report(
        f"{label}, {steps} tokens",
        *times,
        bench.share_of_bandwidth(read, steps, times[0]),
        same_tokens(bench, *outputs),
    )


def photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 45, 3), dtype=np.uint8)).resize((450, 300))


def real_pair(bench):
    placed = {"dtype": bench.dtype, "device_map": bench.device}
    ours = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, **placed)
    return ours, transformers.Idefics3ForConditionalGeneration.from_pretrained(
        DEFAULT_MODEL, **placed, use_kernels=False
    )


def smolvlm(bench):
    """Real weights: the default path, and a second question."""
    ours, peer = real_pair(bench)
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, longest_edge=512)
    question = [
        {"role": "user", "content": [{"type": "image", "image": photo()}, {"type": "text", "text": "What is this?"}]}
    ]
    inputs = processor.apply_chat_template(question, **MODEL_INPUTS).to(bench.device)
    prefill(
        bench,
        "SmolVLM, prefill of one tile",
        ours,
        peer,
        inputs,
        {k: v for k, v in inputs.items() if k != "image_sizes"},
    )
    decode(bench, "SmolVLM, decoding", ours, peer)

    chat = mm_models.Chat(ours, processor, max_new_tokens=1, **GREEDY)
    chat.ask("What is this?", photo(), max_new_tokens=16)
    # A chat for each run, so that none finds its own question in the cache.
    resumed = [mm_models.Chat(ours, processor, max_new_tokens=1, **GREEDY) for _ in range(bench.repeats + 1)]
    for own in resumed:
        own.ask("What is this?", photo(), max_new_tokens=16)

    def afresh():
        fresh = mm_models.Chat(ours, processor, max_new_tokens=1, **GREEDY)
        fresh.messages = list(chat.messages)
        return fresh.ask(FOLLOW_UP)

    times, answers = bench.alternate(lambda: resumed.pop().ask(FOLLOW_UP), afresh)
    if answers[0] != answers[1]:
        raise SystemExit(f"The two answers differ: {answers}")
    report("SmolVLM, first token of a second question, against asking afresh", *times, "", "same token")


def optimized(bench):
    ours, peer = real_pair(bench)
    mm_models.optimize(ours)
    for rows in (1, 8):
        decode(bench, f"SmolVLM, `optimize` and `generate`, {rows} row{'s' * (rows > 1)}", ours, peer, rows, steps=64)


def ports(bench):
    """The default path on text, for the other models that transformers has."""
    for name, family in (
        ("Janus-Pro-1B", seeded_models.janus),
        ("Chameleon-7B", seeded_models.chameleon),
        ("Mllama-11B", seeded_models.mllama),
    ):
        ours, peer = seeded_models.pair(bench, *family(bench.layers))
        inputs = prompts(bench, 1, PROMPT_TOKENS)
        prefill(bench, f"{name}, prefill of {PROMPT_TOKENS} tokens", ours, peer, inputs, inputs)
        decode(bench, f"{name}, decoding", ours, peer)
        del ours, peer


def mllama_tower(bench):
    config, port = seeded_models.mllama(bench.layers)
    config.text_config.update({"num_hidden_layers": 1, "cross_attention_layers": [], "vocab_size": 128264})
    ours, peer = seeded_models.pair(bench, config, port)
    tile = torch.randn(1, 3, 560, 560, device=bench.device)
    padded = torch.nn.functional.pad(tile, (0, 0, 0, 0, 0, 0, 0, 3))[None, None].to(bench.dtype)
    grid, real = (torch.tensor(values, device=bench.device) for values in ([[1]], [[[1, 0, 0, 0]]]))
    works = (
        lambda: ours.model.compute_image_features([PreparedImage(0, tile, ImageGeometry(1, 560, 560, details=(1, 1)))])[
            0
        ],
        lambda: peer.model.vision_model(padded, grid, real).last_hidden_state[0, 0, 0],
    )
    times, outputs = bench.alternate(*works, warm_up=bench.device == "cuda")
    check = same_values(bench, *(output[:, :1280] for output in outputs))  # the port takes the others a layer late
    report("Mllama's vision tower, one tile", *times, bench.share_of_flops(works[0], times[0]), check)


def drawn_by_transformers(ours, peer, inputs):
    first = int(inputs["input_ids"][0, 0])
    peer.generation_config.update(bos_token_id=first, pad_token_id=ours.config.pad_token_id, guidance_scale=5.0)
    peer.generation_config.generation_kwargs = {"boi_token_id": ours.config.boi_token_id}
    tokens = peer.generate(**inputs, generation_mode="image", do_sample=False, disable_compile=True)
    peer.decode_image_tokens(tokens)
    return tokens


def drawing(bench, label, ours, peer, pictures):
    inputs = prompts(bench, pictures, 16)
    inputs["input_ids"][:, 0], inputs["input_ids"][:, -1] = 100000, ours.config.boi_token_id
    theirs = partial(drawn_by_transformers, ours, peer, inputs)
    ours.generate_images(**inputs, height=32, width=32)  # warms up
    times, tokens = bench.alternate(
        lambda: ours.generate_images(**inputs, do_sample=False).tokens.flatten(1), theirs, warm_up=False
    )
    read = weights_of(ours.model.language_model.layers, ours.model.generation)
    report(label, *times, bench.share_of_bandwidth(read, tokens[0].shape[1], times[0]), same_tokens(bench, *tokens))


def janus_drawing(bench):
    ours, peer = seeded_models.pair(bench, *seeded_models.janus(bench.layers))
    mm_models.optimize(ours)
    drawing(bench, "Janus-Pro-1B, one picture with `optimize`", ours, peer, pictures=1)
    drawing(bench, "Janus-Pro-1B, four pictures with `optimize`", ours, peer, pictures=4)


def one_picture(bench):
    """Janus-Pro-1B at its real size on the default path. Run it alone: the peak is that of the process."""
    model = seeded_models.seeded(seeded_models.janus(None)[0], bench.device).to(bench.dtype)
    seconds, drawn = bench.seconds(lambda: model.generate_images(**prompts(bench, 1, 16)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    size = f"{model.num_parameters() / 1e9:.2f} B parameters, {drawn.images[0].width}x{drawn.images[0].height}"
    print(f"| Janus-Pro-1B, one picture ({size}) | {seconds:.0f} | | | | peak memory {peak:.1f} GiB |")
