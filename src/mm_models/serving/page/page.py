"""The page's layout: a tab for each thing that the model can do."""

import html

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware

from ..drawing import known_settings
from ..service import Service
from .chat_tab import chat_tab
from .drawing_tab import drawing_tab
from .guard import PageGuard
from .pointing_tab import pointing_tab

HOUR, DAY = 3600, 86400
STYLE = """
.gradio-container { max-width: 1100px !important; width: 100%; margin: auto; }
footer, #conversation [aria-label="Share"] { display: none; }
#conversation .md { white-space: pre-wrap; }
"""


def mount_page(app: FastAPI, service: Service) -> None:
    # No tab holds a gr.State. That would keep a connection open for each visitor, for which SIGTERM would wait.
    with gr.Blocks(title="mm-models", analytics_enabled=False, delete_cache=(HOUR, DAY)) as page:
        gr.HTML(f"<h2>{html.escape(service.name)}</h2>", padding=False)
        with gr.Tab("Chat"):
            chat_tab(service)
        if known_settings(service):
            with gr.Tab("Draw"):
                drawing_tab(service, edits=False)
        if known_settings(service) and service.engine.processor.can_edit:
            with gr.Tab("Edit"):
                drawing_tab(service, edits=True)
        if service.settings.points:
            with gr.Tab("Point"):
                pointing_tab(service)
    page.queue(default_concurrency_limit=None, max_size=service.places)  # the service has the real queue
    gr.mount_gradio_app(
        app,
        page,
        "/",
        app_kwargs={"middleware": [Middleware(PageGuard)]},
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
        css=STYLE,
        footer_links=[],
        show_error=False,
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
