"""While the host waits for a GPU, it queues no work, and the GPU then idles. So steps should not wait."""

import pytest
import torch

from mm_models import optimize
from mm_models.generation.guided import sample_codes
from mm_models.generation.sampling import Sampler
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, MIXED, TEXT_ONLY
from tests.devices.pretend.ledger import ledger

DECODERS = [*FAMILIES, "molmo_e"]


def waits_per_step(run):
    """By line. `run(steps)` is called with two lengths, so that what a call does only once drops out."""
    counts = []
    for steps in (3, 3, 6):  # the first call may fill caches
        ledger.clear()
        run(steps)
        counts.append(ledger.waits)
    return {line: count / 3 for line, count in (counts[2] - counts[1]).items()}


def ours(waits):
    return {line: count for line, count in waits.items() if not line.startswith("transformers/")}


def of_length(steps):
    return {"max_new_tokens": steps, "min_new_tokens": steps}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_an_answer_adds_no_wait_to_those_of_generate(on_gpu, name, graphs):
    model, processor = on_gpu(name)
    model = optimize(model) if graphs else model
    inputs = processor.apply_chat_template(MIXED[:2], padding=True, **ENCODE).to(model.device)
    waits = waits_per_step(lambda steps: model.generate(**inputs, do_sample=True, **of_length(steps)))
    assert ours(waits) == {}
    assert sum(waits.values()) <= 2, waits
    assert (ledger.captures, ledger.replays) == ((0, 5) if graphs else (0, 0))


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
@pytest.mark.parametrize("name", ["janus_pro_hf", "chameleon_anole"])
def test_drawing_codes_never_waits(on_gpu, monkeypatch, name, device, graphs):
    model, processor = on_gpu(name)
    model = optimize(model) if graphs else model
    inputs = processor.apply_chat_template(TEXT_ONLY, generation_mode="image", **ENCODE)

    def draw(steps):
        def fewer_codes(model, head, branches, count, *rest):
            return sample_codes(model, head, branches, steps, *rest)[:, :1].expand(-1, count)

        monkeypatch.setattr("mm_models.generation.guided.sample_codes", fewer_codes)
        model.generate_images(**inputs, generator=torch.Generator(device).manual_seed(0))

    assert waits_per_step(draw) == {}
    assert not ledger.unpinned_uploads
    assert ledger.replays == (5 if graphs else 0)


@pytest.mark.filterwarnings("ignore:The model was trained at")
def test_a_step_of_the_flow_never_waits(on_gpu):
    model, processor = on_gpu("bagel")
    inputs = processor.apply_chat_template(MIXED[1], generation_mode="image", **ENCODE)
    assert waits_per_step(lambda steps: model.generate_images(**inputs, num_inference_steps=steps)) == {}


def test_the_cpus_random_numbers_are_uploaded_safely_on_other_accelerators(monkeypatch):
    """On Apple's MPS an asynchronous copy may read a temporary after it has been freed."""
    scores = torch.zeros(1, 8, device="cuda")
    monkeypatch.setattr(type(scores), "is_cuda", False)
    Sampler([torch.Generator()])(None, scores)
    assert (ledger.waits.total(), ledger.unpinned_uploads.total()) == (1, 0)
