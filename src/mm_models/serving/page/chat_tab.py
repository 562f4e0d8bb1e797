"""A conversation. The browser holds it, and sends all of it at each turn."""

import html
from collections.abc import AsyncIterator
from itertools import groupby
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool

from ...engine.request import Answer
from ..chat import Update, start_chat
from ..fields import ChatRequest
from ..refusals import Refusal
from ..service import Service
from .jobs import page_visit, picture_part, ticking

Turn = dict[str, Any]  # as Gradio's Chatbot holds it

REDRAW_SECONDS = 0.1


def chat_tab(service: Service) -> None:
    # As plain text, the tags in which a model thinks or points stay visible.
    plain = {"render_markdown": False, "latex_delimiters": []}
    log = gr.Chatbot(show_label=False, height="58vh", buttons=[], elem_id="conversation", **plain)
    box = gr.MultimodalTextbox(
        placeholder="Write a message. Paste or drop pictures here.",
        file_count="multiple",
        max_plain_text_length=service.settings.max_body_bytes,  # or a long paste would become a file
        show_label=False,
        autofocus=True,
        elem_id="message",
    )
    with gr.Accordion("Settings", open=False), gr.Row():
        system = gr.Textbox(label="System message", scale=2)
        temperature = gr.Textbox(label="Temperature", placeholder="default")
        max_tokens = gr.Textbox(label="Tokens of an answer", placeholder="default")
        think = gr.Checkbox(label="Think first", visible=service.engine.processor.can_think)

    async def reply(
        typed: dict[str, Any], shown: list[Turn] | None, system: str, temperature: str, max_tokens: str, think: bool
    ) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            turns = [*map(earlier_turn, shown or []), typed_turn(typed)]
            messages = [{"role": "system", "content": system}] if system else []
            messages += await run_in_threadpool(api_messages, turns)
            settings = {"temperature": temperature or None, "max_tokens": max_tokens or None, "think": think}
            request = ChatRequest.read({"messages": messages, "stream": True, **settings}, strict=False)
            updates = await start_chat(visit, request)  # a refusal leaves the message in its box
            yield gr.update(value=None, submit_btn=False, stop_btn=True), turns
            pieces: list[str] = []
            async for answer in ticking(collect(updates, pieces), REDRAW_SECONDS):
                written = [{"role": "assistant", "content": [text_part("".join(pieces))]}] if pieces else []
                yield gr.skip(), turns + written
                if answer and answer.finish_reason == "length":
                    gr.Info(f"The answer was cut at {answer.completion_tokens} tokens.")

    def ready() -> Any:
        return gr.update(submit_btn=True, stop_btn=False)

    # To preprocess a conversation, Gradio would build any component that the browser names in it, with any file.
    inputs = [box, log, system, temperature, max_tokens, think]
    answering = box.submit(reply, inputs, [box, log], preprocess=False, show_progress="minimal", show_progress_on=log)
    answering.then(ready, outputs=box, show_progress="hidden")
    gr.on([box.stop, log.clear], ready, outputs=box, cancels=[answering], show_progress="hidden")


async def collect(updates: AsyncIterator[Update], pieces: list[str]) -> Answer:
    while isinstance(item := (await anext(updates))[1], str):
        pieces.append(item)
    return item


def typed_turn(typed: dict[str, Any]) -> Turn:
    parts = [file_part(file["path"]) for file in typed["files"]]
    if typed["text"].strip():
        parts.append(text_part(typed["text"]))
    if not parts:
        raise Refusal("Write a message, or add a picture.")
    return {"role": "user", "content": parts}


def earlier_turn(turn: Turn) -> Turn:
    parts = [file_part(part["file"]["path"]) if "file" in part else part for part in turn["content"]]
    return {"role": turn["role"], "content": parts}


def text_part(text: str) -> dict[str, Any]:
    """Even without Markdown, Gradio would render HTML."""
    return {"type": "text", "text": html.escape(text)}


def file_part(path: str) -> dict[str, Any]:
    return {"path": path}


def api_messages(turns: list[Turn]) -> list[dict[str, Any]]:
    """A message whose answer was stopped before its first word joins the next one."""
    messages = []
    for role, own in groupby(turns, key=lambda turn: turn["role"]):
        parts = [part for turn in own for part in turn["content"]]
        messages.append({"role": role, "content": list(map(api_part, parts))})
    return messages


def api_part(part: dict[str, Any]) -> dict[str, Any]:
    return picture_part(part["path"]) if "path" in part else {"type": "text", "text": html.unescape(part["text"])}
