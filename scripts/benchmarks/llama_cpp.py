"""SmolVLM in llama.cpp, from a checkout whose build/bin holds its tools."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download

from mm_models.hub.defaults import DEFAULT_MODEL

KINDS = {None: "F16", 8: "Q8_0", 4: "Q4_0"}  # by our `bits`
CONTEXT = 256  # tokens of a chunk, whose second half llama-perplexity scores


def printed_by(*command):
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(run.stderr[-3000:])
    return run.stdout


def checkpoint_copy(folder, longest_edge):
    """Neither peer has an option for the size of pictures."""
    files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    shutil.copytree(snapshot_download(DEFAULT_MODEL, allow_patterns=files), folder, dirs_exist_ok=True)
    settings = Path(folder, "preprocessor_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": longest_edge}}))
    return folder


@dataclass
class LlamaCpp:
    checkout: Path
    longest_edge: int = 1024  # at 512 it would read a picture twice, as its one tile and as the overview

    def command(self, tool, *options):
        return [str(self.checkout / "build/bin" / tool), *map(str, options), "-t", str(torch.get_num_threads())]

    def file(self, kind):
        """Made on first use, in the checkout's models/. The kind "mmproj" is the vision tower in F16."""
        file = self.checkout / "models" / f"smolvlm-{kind}.gguf"
        if file.exists():
            return file
        if kind in ("F32", "F16", "mmproj"):
            source = checkpoint_copy(file.with_name("smolvlm"), self.longest_edge)
            options = ["--mmproj", "--outtype", "f16"] if kind == "mmproj" else ["--outtype", kind.lower()]
            printed_by(sys.executable, self.checkout / "convert_hf_to_gguf.py", source, *options, "--outfile", file)
        else:
            printed_by(self.checkout / "build/bin/llama-quantize", self.file("F32"), file, kind)
        return file

    def decoding_seconds(self, kind, tokens):
        """From an empty context. llama-bench feeds random tokens, and neither samples nor decodes text."""
        command = self.command("llama-bench", "-m", self.file(kind), "-p", 0, "-n", tokens, "-r", 1, "-o", "json")
        return json.loads(printed_by(*command))[0]["avg_ns"] / 1e9

    def server(self, clients):
        files = ["-m", self.file("F16"), "--mmproj", self.file("mmproj")]
        return self.command("llama-server", *files, "-np", clients, "-c", 1024 * clients, "--offline")

    def scored_tokens(self, text, folder):
        """Stores float32's logits on the text in the folder. Returns its tokens (chunks, CONTEXT)."""
        (folder / "text").write_text(text)
        self.perplexity("F32", folder, "-f", folder / "text")
        header = np.fromfile(folder / "logits", np.int32, count=3, offset=8)  # context, vocabulary, chunks
        tokens = np.fromfile(folder / "logits", np.int32, count=header[0] * header[2], offset=20)
        return torch.from_numpy(tokens).long().view(-1, CONTEXT)

    def agreement(self, kind, folder):
        """With the stored logits: the share of equal next tokens, and the mean KL divergence."""
        printed = self.perplexity(kind, folder, "--kl-divergence")
        same, divergence = (float(re.search(rf"{name}: +(\S+)", printed)[1]) for name in ("Same top p", "Mean +KLD"))
        return same / 100, divergence

    def perplexity(self, kind, folder, *options):
        common = ["-m", self.file(kind), "-c", CONTEXT, "-b", CONTEXT, "--kl-divergence-base", folder / "logits"]
        return printed_by(*self.command("llama-perplexity", *common, *options))
