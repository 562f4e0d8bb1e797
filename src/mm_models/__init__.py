"""Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM for transformers. Importing the package registers them."""

from .bagel.configuration import MMBagelConfig
from .bagel.modeling import MMBagelForCausalLM, MMBagelModel
from .bagel.processing import MMBagelProcessor
from .chameleon.configuration import MMChameleonConfig
from .chameleon.modeling import MMChameleonForCausalLM, MMChameleonModel
from .chameleon.processing import MMChameleonProcessor
from .core.errors import CheckpointError
from .core.pictures import read_picture
from .core.points import Point, draw_points, format_points, parse_points
from .core.ranks import is_main_rank
from .generation.chat import Chat
from .generation.optimize import optimize
from .hub.export import export
from .hub.push import push_to_hub
from .hub.registration import register, unregister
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
from .smolvlm.configuration import MMSmolVLMConfig
from .smolvlm.modeling import MMSmolVLMForCausalLM, MMSmolVLMModel
from .smolvlm.processing import MMSmolVLMProcessor
from .training.collator import ConversationCollator
from .training.data.load import load_conversations
from .training.features import cache_features
from .training.lora import lora_config, train_only

__all__ = [
    "Chat",
    "CheckpointError",
    "ConversationCollator",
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
    "read_picture",
    "register",
    "tensor_parallel",
    "train_only",
    "unregister",
]

register()
