"""Joins or starts a Ray cluster, and decides how many replicas it holds."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from ..errors import BackendError, InputError

LOCAL = "local"


@dataclass(frozen=True)
class Replicas:
    count: int
    gpus: int  # for each: 1 or 0


@contextmanager
def joining(address: str, replicas: int | None, device: str | None) -> Iterator[Replicas]:
    """One replica a GPU; on a cluster without GPUs, one in all unless `replicas` asks for more."""
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray gives each replica its own GPU. Leave out --device {device}.")
    import ray

    if address == LOCAL:
        start_local()
    else:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise BackendError(f"Cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield share(ray.cluster_resources(), replicas, device)
    finally:
        ray.shutdown()


def start_local(**options: Any) -> None:
    """A cluster of this machine alone, that stays on loopback and reports to nobody."""
    import ray
    from ray._private import node, ray_constants

    with (
        patch.dict(
            os.environ, {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
        ),
        # Ray's ports run code for whoever reaches them, and it has no public switch for loopback.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without the dashboard, this process only serves usage statistics. Even with those off, it asks
        # the cloud providers' metadata addresses where it is running.
        patch.object(node.Node, "start_api_server"),
    ):
        ray.init(LOCAL, include_dashboard=False, logging_level=logging.WARNING, **options)


def share(resources: dict[str, float], replicas: int | None, device: str | None) -> Replicas:
    gpus = int(resources.get("GPU", 0))
    on_gpu = device == "cuda" or (device is None and gpus > 0)
    room, kind = (gpus, "GPUs") if on_gpu else (int(resources.get("CPU", 0)), "CPUs")
    count = replicas or (max(gpus, 1) if on_gpu else 1)
    if count > room:
        raise InputError(
            f"The Ray cluster has {room} {kind}, too few for {count} replicas. Lower --replicas."
        )
    return Replicas(count, int(on_gpu))
