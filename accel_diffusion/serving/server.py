"""Runs the API on uvicorn, in this process."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ..errors import InputError
from .api import create_app
from .service import ServerOptions, Service

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # inherited; a small answer waits 40 ms without
    return listener


def address(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def listening(service: Service) -> Iterator[str]:
    """Answer from another thread, and yield the URL. Leaving finishes the requests that were accepted."""
    with bind(service.options.host, service.options.port) as listener:
        # uvicorn's access log is off because it holds query strings, where a client might put a prompt.
        server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        url = address(service.options.host, listener.getsockname()[1])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
            service.stop()


def wait_for_signal(ready: str) -> None:
    """Log `ready`, and return at the first SIGTERM or SIGINT. A second one ends the process at once."""
    stop, signals = threading.Event(), (signal.SIGTERM, signal.SIGINT)
    for number in signals:
        signal.signal(number, lambda *_: stop.set())
    log.info(ready)
    while not stop.wait(0.2):  # a signal that lands on another thread wakes nobody
        pass
    for number in signals:
        signal.signal(number, signal.SIG_DFL)
    log.info("Finishing the accepted requests.")


def serve_here(options: ServerOptions) -> None:
    service = Service(options)
    with listening(service) as url:
        log.info("Listening on %s. Loading %s.", url, service.name)
        service.start(options.model.load())
        wait_for_signal(f"Ready on {url}/v1")
