"""A GPU's paths in bfloat16 against float32 on the CPU, for pretend GPUs and for `scripts/gpu_check.py`.

Each check takes a float32 model on the CPU, which it uses up.
"""

import copy

import torch
from peft import get_peft_model

from mm_models import ConversationCollator, Engine, lora_config
from mm_models.checkpoints.quantizer import round_weights, widen
from mm_models.training.callbacks import FusedLora
from tests.conversations import MIXED, ONE_PICTURE, SMALL, TALL, TEXT_ONLY, assistant, user
from tests.engine.helpers import lengthy, paused

ROWS = [
    [user(SMALL, "What is this?"), assistant("A pear.")],
    [user("Name a fruit."), assistant("A plum."), user(TALL, "And this?"), assistant("A tower.")],
    [user("Hello."), assistant("Good day.")],
]
LIMITS = {"max_batch_size": 4, "max_num_batched_tokens": 100, "kv_memory": 2**25}


def distance(found, wanted):
    return float((found.cpu().float() - wanted).norm() / wanted.norm())


def lora_step(model, processor, rows):
    """The loss and the gradients of a packed batch, as `finetune` computes them."""
    batch = ConversationCollator(processor, pack=True)([{"messages": messages} for messages in rows])
    fused = FusedLora(model)
    if model.device.type == "cuda":
        fused.on_step_begin()
    torch.manual_seed(0)
    loss = model(**{name: value.to(model.device) for name, value in batch.items()}).loss
    model.zero_grad()
    loss.backward()
    fused.on_step_end()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return loss.detach(), [torch.zeros_like(own) if own.grad is None else own.grad for own in trained]


def check_training(model, processor, device):
    torch.manual_seed(0)
    tuned = get_peft_model(
        model.bfloat16().float(), lora_config(model, r=8, lora_alpha=1, init_lora_weights=False)
    ).train()
    draws = model.config.model_type == "bagel"
    rows = ROWS + [[user("A pear."), assistant(SMALL)]] * draws
    loss, gradients = lora_step(tuned, processor, rows)
    wanted = torch.cat([own.flatten() for own in gradients])
    found = lora_step(in_bfloat16(tuned, device), processor, rows)
    assert distance(found[0], loss) < 0.02
    assert distance(torch.cat([own.flatten() for own in found[1]]), wanted) < 0.25
    return tuned


def in_bfloat16(model, device):
    """As loading leaves it."""
    model.to(device, torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(".autoencoder"):
            module.float()
    return model


def scores(engine):
    with paused(engine):
        futures = [engine.score(messages, ["yes", "A red pear."]) for messages in [*MIXED, TEXT_ONLY, ONE_PICTURE]]
    return torch.tensor([future.result() for future in futures])


@torch.no_grad()
def check_engine(model, processor, device, bits=None, kv_cache_dtype=None):
    """Prefill in pieces, and decoding. With `bits`, against the plain layers with the same rounded weights."""
    on_gpu = in_bfloat16(model, device)
    if bits:
        round_weights(on_gpu, bits)
    plain = copy.deepcopy(on_gpu).to("cpu", torch.float32)
    widen(plain)
    with Engine(plain, processor) as engine:
        wanted = scores(engine)
    with Engine(on_gpu, processor, **LIMITS, kv_cache_dtype=kv_cache_dtype) as engine:
        found = scores(engine)
        answer = engine.submit(TEXT_ONLY, logprobs=0, **lengthy(8)).result()
        assert engine.core.runner.decoding_step.is_fused
    tolerance = 0.05 if "fp8" in (bits, kv_cache_dtype) else 0.02
    assert distance(found, wanted) < tolerance
    prompt = processor.apply_chat_template(TEXT_ONLY, add_generation_prompt=True, tokenize=True, return_tensors="pt")
    tokens = torch.tensor([answer.token_ids])
    logits = plain(torch.cat([prompt, tokens[:, :-1]], dim=1), prompt_checked=True).logits[:, -8:]
    logprobs = logits.log_softmax(-1).gather(2, tokens[..., None]).flatten()
    assert distance(torch.tensor([own.logprob for own in answer.logprobs]), logprobs) < 5 * tolerance
