"""transformers' image-text-to-text pipeline, with our picture reader and our batching for our processors."""

from typing import Any

from transformers import ImageTextToTextPipeline

from ..generation.answers import MODEL_INPUTS
from ..processing.messages import as_list
from ..processing.processor import MultimodalProcessor
from .pipelines import BatchingPipeline, Options, regroup


class ChatPipeline(BatchingPipeline, ImageTextToTextPipeline):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("processor"), MultimodalProcessor):
            return super().__new__(cls)
        return ImageTextToTextPipeline(*arguments, **keywords)

    def check_model_type(self, supported_models: Any) -> None:
        """The stock check knows only transformers' own classes."""

    def preprocess(
        self,
        batch: list[Any],
        timeout: float | None = None,
        continue_final_message: bool | None = None,
        **keywords: Any,
    ) -> Options:
        if all(hasattr(item, "messages") for item in batch):
            conversations = [chat.messages for chat in batch]
            if continue_final_message is None:
                continue_final_message = all(messages[-1]["role"] == "assistant" for messages in conversations)
            ending = {
                "continue_final_message": continue_final_message,
                "add_generation_prompt": not continue_final_message,
            }
            inputs = self.processor.apply_chat_template(conversations, **(MODEL_INPUTS | ending | keywords))
            return {**inputs, "text": batch, "items": len(batch)}
        items = [item if isinstance(item, dict) else {"text": item, "images": None} for item in batch]
        texts = [text for item in items for text in as_list(item["text"])]
        images = items[0]["images"] if len(items) == 1 else [as_list(item["images"]) for item in items]
        return {**self.processor(images, texts, return_tensors="pt", **keywords), "text": texts, "items": len(batch)}

    def _forward(self, inputs: Options, **options: Any) -> Options:
        items = inputs.pop("items")
        return super()._forward(inputs, **options) | {"items": items}

    def postprocess(self, outputs: Options, **options: Any) -> list[list[Options]]:
        # One call for each sequence, because older releases pair them wrongly when a prompt has several.
        sequences = outputs["generated_sequence"].flatten(0, -2)
        prompt_of = [index * len(outputs["prompt_text"]) // len(sequences) for index in range(len(sequences))]
        records = []
        for sequence, prompt in zip(sequences, prompt_of, strict=True):
            row = {"prompt_text": outputs["prompt_text"][prompt], "input_ids": outputs["input_ids"][prompt, None]}
            records += super().postprocess(row | {"generated_sequence": sequence[None]}, **options)
        return regroup(records, outputs["items"])
