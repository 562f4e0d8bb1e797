"""Published checkpoints as tensors, and as modules that have the authors' names and none of our code."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.conversations import ENCODE, ONE_PICTURE

STOCK = {"smolvlm": "Idefics3", "mllama": "Mllama", "chameleon": "Chameleon", "janus_pro_hf": "Janus"}
STOCK |= {"smolvlm2": "SmolVLM"}
TABLES = re.compile(r"embed_tokens|(position|tile|gated_positional|\.|^)_?embedding$|gen_embed|norm")


@torch.no_grad()
def logits(model, processor):
    return model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits


def stock_class(name):
    return getattr(transformers, f"{STOCK[name]}ForConditionalGeneration")


def stored_tensors(folder):
    files = [*map(load_file, folder.glob("*.safetensors")), *map(torch.load, folder.glob("*.bin"))]
    return {name: tensor.float().clone() for tensors in files for name, tensor in tensors.items()}


def is_linear(name, tensor):
    module, _, kind = name.rpartition(".")
    return kind == "weight" and tensor.ndim == 2 and ("patch_embedding" in module or not TABLES.search(module))


def authors_modules(folder):
    """A module for each name in the files. It cannot run, but peft can adapt and merge it."""
    tensors, root = stored_tensors(folder), nn.Module()
    for name, tensor in sorted(tensors.items(), key=lambda item: not is_linear(*item)):
        *path, kind = name.split(".")
        module = root
        for depth, step in enumerate(path, 1):
            if not hasattr(module, step):
                is_last = depth == len(path) and is_linear(name, tensor)
                module.add_module(step, nn.Linear(*tensor.shape[::-1], bias=False) if is_last else nn.Module())
            module = getattr(module, step)
        setattr(module, kind, nn.Parameter(tensor))
    return root


def with_tensors(folder, copy, tensors, **config):
    """A copy of the checkpoint with other weights, and more keys in its config."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"), dirs_exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, copy / "model.safetensors")
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return copy
