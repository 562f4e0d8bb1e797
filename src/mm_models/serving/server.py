"""The listening socket, and the process's life from start to SIGTERM."""

import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from ..engine.engine import Engine
from ..errors import InputError
from .gate import is_loopback

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the app runs wait for it."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or pieces of text would wait for each other
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def warn_if_open(address: str, api_key: str | None) -> None:
    if api_key is None and not is_loopback(address):
        print(f"Warning: whoever can reach {address} may use this model. Set --api-key.", file=sys.stderr)


def http_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS))


def run(app: FastAPI, listener: socket.socket) -> None:
    """Returns when a signal has come and the running requests have finished."""
    server = http_server(app)
    for number in STOP_SIGNALS:
        signal.signal(number, server.handle_exit)  # uvicorn repeats the signal at its end, which would kill us
    print(f"Serving {app.state.service.name} at {url_of(listener)}", flush=True)
    server.run([listener])


def follow(engine: Engine) -> None:
    """A rank that does not serve. Launchers signal every rank, but the first needs this one until it has finished."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    engine.close()
