"""transformers' image-text-to-text pipeline, with our picture reader and our batching for our processors."""

from typing import Any

from transformers import GenerationConfig, ImageTextToTextPipeline
from transformers.pipelines.image_text_to_text import ReturnType

from ..errors import InputError
from ..generation.answers import MODEL_INPUTS
from ..processing.messages import as_list
from ..processing.processor import MultimodalProcessor
from .pipelines import BatchingPipeline, Options, before_stop, generate_answers, regroup

# The stock pipeline hands these to the processor, unless they are inside `generate_kwargs`. `max_length` is its own.
GENERATION_OPTIONS = GenerationConfig().to_dict().keys() - {"max_length"}
GENERATION_OPTIONS |= {"seed", "json_schema", "generation_config", "assistant_model", "streamer"}
GENERATION_OPTIONS |= {"logits_processor", "stopping_criteria"}


class ChatPipeline(BatchingPipeline, ImageTextToTextPipeline):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("processor"), MultimodalProcessor):
            return super().__new__(cls)
        return ImageTextToTextPipeline(*arguments, **keywords)

    def check_model_type(self, supported_models: Any) -> None:
        """The stock check knows only transformers' own classes."""

    def _sanitize_parameters(self, generate_kwargs: Options | None = None, **keywords: Any) -> tuple[Options, ...]:
        options = {name: keywords.pop(name) for name in GENERATION_OPTIONS & keywords.keys()}
        if "stop_sequence" in keywords:
            options["stop_strings"] = keywords.pop("stop_sequence")
        if twice := options.keys() & (generate_kwargs or {}).keys():
            raise InputError(f"`{min(twice)}` is given twice: by itself, and in `generate_kwargs`.")
        before, _, after = super()._sanitize_parameters(**keywords)
        return before, options | (generate_kwargs or {}), after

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
        given = {name: inputs.pop(name) for name in ("items", "text")}
        return given | generate_answers(self.model, self.processor, inputs, options)

    def postprocess(self, outputs: Options, **options: Any) -> list[list[Options]]:
        # One call for each sequence, because older releases pair them wrongly when a prompt has several.
        records = []
        for index, sequence in enumerate(outputs["sequences"]):
            prompt = index * len(outputs["text"]) // len(outputs["sequences"])
            row = {"prompt_text": outputs["text"][prompt], "input_ids": outputs["input_ids"][prompt, None]}
            row["generated_sequence"] = sequence[None]
            (record,) = super().postprocess(row, **options)
            if outputs["stop_strings"] and "generated_text" in record:
                (new,) = super().postprocess(row, **options | {"return_type": ReturnType.NEW_TEXT})
                excess = len(new["generated_text"]) - len(before_stop(new["generated_text"], outputs["stop_strings"]))
                record["generated_text"] = shortened(record["generated_text"], excess)
            records.append(record)
        return regroup(records, outputs["items"])


def shortened(value: Any, characters: int) -> Any:
    """A text, or a chat, without its last characters."""
    if isinstance(value, str):
        return value[: len(value) - characters]
    if isinstance(value, list):
        return [*value[:-1], shortened(value[-1], characters)]
    key = "content" if "content" in value else "text"
    return value | {key: shortened(value[key], characters)}
