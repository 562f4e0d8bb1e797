"""Ask a trained model to draw, to name and to edit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fashion import EDIT, ITEMS, QUESTION, Message, message, to_image
from PIL import Image
from small_models import BAGEL_SIDE, JANUS_SIDE
from transformers import AutoModelForCausalLM, AutoProcessor, PreTrainedModel, ProcessorMixin

import mm_models

ENCODE = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
BATCH_SIZE = 10


@dataclass(frozen=True)
class Trained:
    model: PreTrainedModel
    processor: ProcessorMixin

    @classmethod
    def load(cls, folder: Path) -> "Trained":
        return cls(AutoModelForCausalLM.from_pretrained(folder), AutoProcessor.from_pretrained(folder))

    @property
    def is_bagel(self) -> bool:
        return isinstance(self.model, mm_models.MMBagelForCausalLM)

    def images(self, levels: np.ndarray) -> list[Image.Image]:
        return [to_image(grey, BAGEL_SIDE if self.is_bagel else JANUS_SIDE) for grey in levels]

    def draw(self, count: int, **options: Any) -> list[Image.Image]:
        """The ten items in turn."""
        return self.generate_images([message("user", ITEMS[n % len(ITEMS)]) for n in range(count)], **options)

    def edit(self, levels: np.ndarray) -> list[Image.Image]:
        return self.generate_images([message("user", image, EDIT) for image in self.images(levels)])

    def generate_images(self, prompts: list[Message], **options: Any) -> list[Image.Image]:
        """Prompt n is drawn with seed n."""
        images = []
        for seeds in torch.arange(len(prompts)).split(BATCH_SIZE):
            batch = [[prompts[seed]] for seed in seeds]
            inputs = self.processor.apply_chat_template(batch, generation_mode="image", **ENCODE)
            generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
            images += self.model.generate_images(**inputs, generator=generators, **options).images
        return images

    def name(self, levels: np.ndarray) -> list[str]:
        batch = [[message("user", image, QUESTION)] for image in self.images(levels)]
        inputs = self.processor.apply_chat_template(batch, **ENCODE)
        sequences = self.model.generate(**inputs, max_new_tokens=4, do_sample=False)
        answers = self.processor.batch_decode(sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]

    def reconstruct(self, levels: np.ndarray) -> list[Image.Image]:
        grids = self.model.encode_images(**self.processor.prepare_images(self.images(levels)))
        return self.model.decode_images(grids)
