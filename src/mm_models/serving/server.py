"""The listening socket, and the process's life from start to SIGTERM."""

import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from ..core.ranks import is_main_rank, rank_count
from ..errors import InputError
from .app import create_app
from .gate import is_remote
from .settings import KEY_VARIABLE, chosen_key

# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
KEEP_ALIVE_SECONDS = 75


def run_server(host: str, port: int, on_start: Callable[[str, str], None], **keywords: Any) -> None:
    """Serves `create_app(**keywords)` until a signal has come and the running requests have finished.

    `on_start` is told the model's name and the URL.
    """
    if rank_count() > (size := keywords.get("tensor_parallel", 1)):
        raise InputError(f"Of {rank_count()} processes, only {size} would work. Raise `tensor_parallel`.")
    if not is_main_rank():
        keywords.update(page=False, point=False)
        engine = create_app(**keywords).state.service.engine
        on_stop(signal.SIG_IGN)  # launchers signal every rank, but the first needs this one until it has finished
        engine.close()
        return
    may_be_open = bool(chosen_key(keywords.get("api_key")) or keywords.get("allow_unauthenticated"))
    with listen(host, port, may_be_open) as listener:  # a port in use shows before the weights load
        app = create_app(**keywords)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS)
        server = uvicorn.Server(config)
        on_stop(server.handle_exit)  # uvicorn repeats the signal at its end, which would kill us
        address, port = listener.getsockname()[:2]
        on_start(app.state.service.name, f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
        server.run([listener])


def listen(host: str, port: int, may_be_open: bool) -> socket.socket:
    """Clients that connect before the app runs wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        if is_remote(str(address[0])) and not may_be_open:
            raise InputError(
                f"Without a key, whoever can reach {address[0]} could use this model. Set `api_key` or "
                f"{KEY_VARIABLE}, or pass `allow_unauthenticated` if that is meant."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another `host` or `port`.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or pieces of text would wait for each other
    return listener


def on_stop(handler: Any) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    # A terminal that closes lets running requests finish too. nohup's choice stands.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, handler)
