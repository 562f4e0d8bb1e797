"""Short ways to write messages, and a few that many tests use."""

from tests.conformance.seeded import picture

ENCODE = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6, "min_new_tokens": 6}


def message(role, *parts):
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": typed}


def user(*parts):
    return message("user", *parts)


def assistant(*parts):
    return message("assistant", *parts)


WIDE, TALL, SMALL = picture("wide:130x70"), picture("tall:60x110"), picture("small:40x40")
TEXT_ONLY = [user("Name a fruit.")]
ONE_PICTURE = [user(WIDE, "What is this?")]
TWO_PICTURES = [user(TALL, "And this?"), assistant("A tower."), user(SMALL, "Compare them, please.")]
MIXED = [TEXT_ONLY, ONE_PICTURE, TWO_PICTURES]
