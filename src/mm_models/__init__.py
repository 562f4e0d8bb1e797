"""Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM for transformers. Importing the package registers them."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bagel.configuration import MMBagelConfig
    from .bagel.modeling import MMBagelForCausalLM, MMBagelModel
    from .bagel.processing import MMBagelProcessor
    from .chameleon.configuration import MMChameleonConfig
    from .chameleon.modeling import MMChameleonForCausalLM, MMChameleonModel
    from .chameleon.processing import MMChameleonProcessor
    from .checkpoints.layout import CheckpointLayout
    from .cli.ray_serve import ray_serve_app
    from .core.causal_lm import MultimodalForCausalLM
    from .core.config import DecoderConfig, MultimodalConfig
    from .core.family import Family
    from .core.model import MultimodalModel
    from .core.ranks import is_main_rank
    from .data.load import load_conversations
    from .errors import CheckpointError
    from .generation.chat import Chat
    from .engine.engine import Engine
    from .engine.request import Answer
    from .generation.optimize import optimize
    from .hub.export import export
    from .hub.push import push_to_hub
    from .hub.registration import register, register_family, unregister
    from .janus_pro.configuration import MMJanusConvertedConfig, MMJanusProConfig
    from .janus_pro.modeling import MMJanusProForCausalLM, MMJanusProModel
    from .janus_pro.processing import MMJanusProProcessor
    from .mllama.configuration import MMMllamaConfig
    from .mllama.modeling import MMMllamaForCausalLM, MMMllamaModel
    from .mllama.processing import MMMllamaProcessor
    from .molmo.configuration import MMMolmoConfig
    from .molmo.modeling import MMMolmoForCausalLM, MMMolmoModel
    from .molmo.processing import MMMolmoProcessor
    from .parallel.sharding import tensor_parallel
    from .parallel.training import deepspeed_config
    from .processing.images import read_picture
    from .processing.points import Point, draw_points, format_points, parse_points
    from .processing.processor import MultimodalProcessor
    from .smolvlm.configuration import MMSmolVLMConfig
    from .smolvlm.modeling import MMSmolVLMForCausalLM, MMSmolVLMModel
    from .smolvlm.processing import MMSmolVLMProcessor
    from .training.collator import ConversationCollator
    from .training.features import cache_features
    from .training.lora import lora_config, train_only

__all__ = [
    "Answer",
    "Chat",
    "CheckpointError",
    "CheckpointLayout",
    "ConversationCollator",
    "DecoderConfig",
    "Engine",
    "Family",
    "MMBagelConfig",
    "MMBagelForCausalLM",
    "MMBagelModel",
    "MMBagelProcessor",
    "MMChameleonConfig",
    "MMChameleonForCausalLM",
    "MMChameleonModel",
    "MMChameleonProcessor",
    "MMJanusConvertedConfig",
    "MMJanusProConfig",
    "MMJanusProForCausalLM",
    "MMJanusProModel",
    "MMJanusProProcessor",
    "MMMllamaConfig",
    "MMMllamaForCausalLM",
    "MMMllamaModel",
    "MMMllamaProcessor",
    "MMMolmoConfig",
    "MMMolmoForCausalLM",
    "MMMolmoModel",
    "MMMolmoProcessor",
    "MMSmolVLMConfig",
    "MMSmolVLMForCausalLM",
    "MMSmolVLMModel",
    "MMSmolVLMProcessor",
    "MultimodalConfig",
    "MultimodalForCausalLM",
    "MultimodalModel",
    "MultimodalProcessor",
    "Point",
    "cache_features",
    "deepspeed_config",
    "draw_points",
    "export",
    "format_points",
    "is_main_rank",
    "load_conversations",
    "lora_config",
    "optimize",
    "parse_points",
    "push_to_hub",
    "ray_serve_app",
    "read_picture",
    "register",
    "register_family",
    "tensor_parallel",
    "train_only",
    "unregister",
]

# Where each public name lives. A module is imported when one of its names is first used.
_MODULES = {
    "checkpoints.layout": ["CheckpointLayout"],
    "processing.processor": ["MultimodalProcessor"],
    "core.causal_lm": ["MultimodalForCausalLM"],
    "core.model": ["MultimodalModel"],
    "core.config": ["DecoderConfig", "MultimodalConfig"],
    "core.family": ["Family"],
    "engine.request": ["Answer"],
    "engine.engine": ["Engine"],
    "bagel.configuration": ["MMBagelConfig"],
    "bagel.modeling": ["MMBagelForCausalLM", "MMBagelModel"],
    "bagel.processing": ["MMBagelProcessor"],
    "chameleon.configuration": ["MMChameleonConfig"],
    "chameleon.modeling": ["MMChameleonForCausalLM", "MMChameleonModel"],
    "chameleon.processing": ["MMChameleonProcessor"],
    "errors": ["CheckpointError"],
    "processing.images": ["read_picture"],
    "processing.points": ["Point", "draw_points", "format_points", "parse_points"],
    "core.ranks": ["is_main_rank"],
    "generation.chat": ["Chat"],
    "generation.optimize": ["optimize"],
    "hub.export": ["export"],
    "hub.push": ["push_to_hub"],
    "hub.registration": ["register", "register_family", "unregister"],
    "janus_pro.configuration": ["MMJanusConvertedConfig", "MMJanusProConfig"],
    "janus_pro.modeling": ["MMJanusProForCausalLM", "MMJanusProModel"],
    "janus_pro.processing": ["MMJanusProProcessor"],
    "mllama.configuration": ["MMMllamaConfig"],
    "mllama.modeling": ["MMMllamaForCausalLM", "MMMllamaModel"],
    "mllama.processing": ["MMMllamaProcessor"],
    "molmo.configuration": ["MMMolmoConfig"],
    "molmo.modeling": ["MMMolmoForCausalLM", "MMMolmoModel"],
    "molmo.processing": ["MMMolmoProcessor"],
    "parallel.sharding": ["tensor_parallel"],
    "parallel.training": ["deepspeed_config"],
    "smolvlm.configuration": ["MMSmolVLMConfig"],
    "smolvlm.modeling": ["MMSmolVLMForCausalLM", "MMSmolVLMModel"],
    "smolvlm.processing": ["MMSmolVLMProcessor"],
    "training.collator": ["ConversationCollator"],
    "cli.ray_serve": ["ray_serve_app"],
    "data.load": ["load_conversations"],
    "training.features": ["cache_features"],
    "training.lora": ["lora_config", "train_only"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def _is_the_command() -> bool:
    """While `python -m` imports a package, the program is called "-m", and its name precedes the arguments."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return program == __name__ or Path(program).stem == "mm-models"


# Registering imports torch, which takes seconds. The commands find their classes without the Auto classes.
if not _is_the_command():
    import_module(".hub.registration", __name__).register()
