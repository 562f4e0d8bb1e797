"""What a user does with an export. As a script it runs the jobs in its working folder, where mm_models is absent."""

import io
import re
import sys
from contextlib import chdir, redirect_stdout

if __name__ == "__main__":
    # Beside the library itself, these are what an export's card does not ask for.
    sys.modules.update(dict.fromkeys(["mm_models", "accelerate", "peft", "psutil", "triton", "datasets"]))

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor, pipeline

TRUST = {"trust_remote_code": True}
BRIEFLY = {"max_new_tokens": 3, "do_sample": False}


@torch.no_grad()
def logits(model, processor, messages):
    encode = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return model(**processor.apply_chat_template(messages, padding=True, **encode)).logits


def aligned(model):
    """Weights are mapped from their file, and BLAS rounds differently at different offsets. Copies are all alike."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **TRUST)
    return aligned(model), AutoProcessor.from_pretrained(folder, **TRUST)


def use(folder, messages, picture, drawing, edits, save_to=None):
    def pipe(task):
        loaded = pipeline(task, model=str(folder), dtype=torch.float32, device="cpu", **TRUST)
        aligned(loaded.model)
        return loaded

    def seeded():
        return {"generator": torch.Generator().manual_seed(0), "progress_bar": False, **drawing}

    model, processor = load(folder)
    describe = pipe("image-to-text")
    (reply,) = pipe("image-text-to-text")(text=messages[1], return_full_text=False, generate_kwargs=dict(BRIEFLY))
    results = {
        "modules": [type(part).__module__ for part in (model, model.config, processor, describe)],
        "logits": logits(model, processor, messages),
        "caption": describe(picture, **BRIEFLY),
        "reply": reply["generated_text"],
        "pictures": [],
    }
    if drawing is not None:
        results["pictures"].append(pipe("text-to-image")("A pear", **seeded()).tobytes())
    if edits:
        results["pictures"].append(pipe("image-to-image")(picture, prompt="Make it red", **seeded()).tobytes())
    if save_to:
        describe.save_pretrained(save_to)  # the model and the processor, after `pipeline` has changed the config
        results["logits when saved again"] = logits(*load(save_to), messages)
    return results


def run_example(card):
    (code,) = re.findall(r"^```python\n(.*?)^```", card, re.DOTALL | re.MULTILINE)
    exec(code, {})


def main():
    jobs = torch.load("jobs.pt", weights_only=False)
    results = {name: use(name, **job, save_to=f"{name}-saved") for name, job in jobs["exports"].items()}
    AutoProcessor.from_pretrained("smolvlm", **TRUST).save_pretrained("processor")
    results["processor alone"] = type(AutoProcessor.from_pretrained("processor", **TRUST)).__name__
    results["base model"] = type(AutoModel.from_pretrained("chameleon_anole", **TRUST)).__name__
    results["logits with 4 bits"] = logits(*load("4-bit"), jobs["exports"]["smolvlm"]["messages"])
    with redirect_stdout(io.StringIO()) as printed:
        for folder, card in jobs["cards"].items():
            with chdir(folder):
                run_example(card)
    torch.save(results | {"printed by cards": printed.getvalue()}, "results.pt")


if __name__ == "__main__":
    main()
