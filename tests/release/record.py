"""Records a release: `PYTHONPATH=its/src python -m tests.release.record` writes surface.json and saved.zip here."""

import inspect
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer
from peft import get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models
from mm_models.cli.main import app
from tests.checkpoints import FAMILIES, build
from tests.conversations import ENCODE, ONE_PICTURE

HERE = Path(__file__).parent
METHODS = """ask stream reset forward generate generate_images encode_images decode_images generate_interleaved
attach_vq_decoder generate_from_batch from_pretrained save_pretrained push_to_hub set_attn_implementation
apply_chat_template prepare_images process decode batch_decode""".split()  # noqa: SIM905
CHANGED_SETTINGS = {"smolvlm": {"longest_edge": 32}, "molmo_o": {"max_crops": 1}}


def parameters(function):
    """name: [kind, default], in order. A default that is not plain data is only noted as present."""

    def default(value):
        is_plain = value is None or isinstance(value, bool | int | float | str | tuple)
        return "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "optional"

    return {name: [p.kind.name, default(p.default)] for name, p in inspect.signature(function).parameters.items()}


def callables():
    for name in mm_models.__all__:
        public = getattr(mm_models, name)
        if not inspect.isclass(public) or name in ("Chat", "ConversationCollator", "Point"):
            yield name, public
        if inspect.isclass(public):
            methods = [*METHODS, "__call__"] if name.endswith("Processor") else METHODS
            for method in () if name.endswith("Config") else methods:
                if getattr(getattr(public, method, None), "__module__", "").startswith("mm_models"):
                    yield f"{name}.{method}", getattr(public, method)


def commands():
    return {
        name: {
            "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
            "flags": sorted(flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag[0] == "-"),
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


@torch.no_grad()
def last_logits(model, processor):
    return model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits[0, -1].clone()


def save_with_this_release(work):
    saved, expected = work / "saved", {}
    for name in FAMILIES:
        (work / name).mkdir()
        model = AutoModelForCausalLM.from_pretrained(build(name, work / name), dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(work / name, **CHANGED_SETTINGS.get(name, {}))
        processor.save_pretrained(saved / "processors" / name)
        expected[f"processors/{name}"] = last_logits(model, processor)
        torch.manual_seed(0)
        parts = ["language"] if name == "chameleon_anole" else ["language", "connector"]
        adapted = get_peft_model(model, mm_models.lora_config(model, parts, r=1, init_lora_weights=False)).eval()
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(saved / "adapters" / name)
        (saved / "adapters" / name / "README.md").unlink()
        expected[f"adapters/{name}"] = last_logits(adapted, processor)
    model = AutoModelForCausalLM.from_pretrained(work / "smolvlm", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter * 8).round() / 8)  # few distinct values, which compress well
    processor = AutoProcessor.from_pretrained(work / "smolvlm", **CHANGED_SETTINGS["smolvlm"])
    mm_models.export(model, processor, saved / "export")
    expected["export"] = last_logits(model, processor)
    save_file(expected, saved / "logits.safetensors")
    shutil.make_archive(str(HERE / "saved"), "zip", saved)


if __name__ == "__main__":
    surface = {"names": mm_models.__all__, "calls": {n: parameters(f) for n, f in callables()}, "commands": commands()}
    text = ",\n".join(
        f"{json.dumps(key)}: {json.dumps(value)}".replace("}, ", "},\n  ") for key, value in surface.items()
    )
    (HERE / "surface.json").write_text("{\n" + text + "\n}\n")
    with TemporaryDirectory() as work:
        save_with_this_release(Path(work))
