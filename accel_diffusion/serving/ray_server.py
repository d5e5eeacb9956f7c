"""The same API as a Ray Serve deployment, one replica a GPU."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import BackendError
from .api import create_app
from .cluster import Replicas, joining
from .server import address, wait_for_signal
from .service import ServerOptions, Service

NAME = "accel-diffusion"
DRAIN_SECONDS = 600


class Replica:
    async def __init__(self, options: ServerOptions) -> None:  # type: ignore[misc]
        self.service = Service(options)
        await asyncio.to_thread(lambda: self.service.start(options.model.load(progress=False)))

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self.service)

    def check_health(self) -> None:
        """Ray replaces a replica that fails this."""
        if self.service.state == "failed":
            raise BackendError("The GPU had a fatal error.")


@contextmanager
def deployed(options: ServerOptions, replicas: Replicas) -> Iterator[str]:
    """Yield the URL once every replica is warm. Leaving finishes the requests that were accepted."""
    from ray import serve

    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas.count,
        ray_actor_options={"num_cpus": 0, "num_gpus": replicas.gpus},
        # Above the replica's own queue, so that it is the one to refuse, with 429 and Retry-After.
        max_ongoing_requests=4 * options.limits.max_queue + 64,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    quiet = {"enable_access_log": False, "log_level": logging.WARNING}  # that log holds query strings
    serve.start(http_options={"host": options.host, "port": options.port}, logging_config=quiet)
    try:
        try:
            serve.run(deployment.bind(options), name=NAME, logging_config=quiet)
        except RuntimeError as error:
            raise BackendError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        yield address(options.host, options.port)
    finally:
        serve.delete(NAME)


def serve_on_ray(options: ServerOptions, cluster: str, replicas: int | None) -> None:
    with joining(cluster, replicas, options.model.device) as share, deployed(options, share) as url:
        wait_for_signal(f"Ready on {url}/v1, with {share.count} replicas")
