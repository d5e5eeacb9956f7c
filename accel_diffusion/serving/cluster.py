"""Joins or starts a Ray cluster, and decides how many replicas it holds."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import BackendError, InputError

LOCAL = "local"


@dataclass(frozen=True)
class Replicas:
    count: int
    gpus: int  # for each: 1 or 0


@contextmanager
def joining(address: str, replicas: int | None, device: str | None) -> Iterator[Replicas]:
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray gives each replica its own GPU. Leave out --device {device}.")
    os.environ["RAY_DATA_USAGE_DISABLED"] = "1"  # or the driver polls localhost:9090 for a Prometheus
    import ray

    try:
        cluster = _start_local() if address == LOCAL else ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise BackendError(f"Cannot join a Ray cluster at {address}: {error}") from None
    with cluster:
        yield share(ray.cluster_resources(), replicas, device)


def share(resources: dict[str, float], replicas: int | None, device: str | None) -> Replicas:
    """One replica a GPU; on a cluster without GPUs, one in all unless `replicas` asks for more."""
    gpus = int(resources.get("GPU", 0))
    on_gpu = device == "cuda" or (device is None and gpus > 0)
    room, kind = (gpus, "GPUs") if on_gpu else (int(resources.get("CPU", 0)), "CPUs")
    count = replicas or (max(gpus, 1) if on_gpu else 1)
    if count > room:
        raise InputError(
            f"The Ray cluster has {room} {kind}, too few for {count} replicas. Lower --replicas."
        )
    return Replicas(count, int(on_gpu))


# Ray's ports run code for whoever reaches them, and it has no public switch that keeps them all on loopback.
# The patches below fail if a release renames what they patch, so they cannot lapse unnoticed. The switches
# are never put back, because Ray's threads and finalisers still read them after it has shut down.


def _start_local() -> Any:
    """A cluster of this machine alone, that stays on loopback and reports to nobody."""
    from unittest.mock import patch

    import ray
    from ray._private import node, ray_constants

    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A node that others may join listens on every address, and finds its own by a UDP socket to 8.8.8.8.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False).start()
    # Without the dashboard, this process only serves usage statistics. Even with those off, it asks
    # the cloud providers' metadata addresses where it is running. So does the detection of TPUs.
    with patch.object(node.Node, "start_api_server"):
        return ray.init(LOCAL, include_dashboard=False, resources={"TPU": 0}, logging_level=logging.WARNING)


def confine_replica() -> None:
    """A Serve replica opens a gRPC port on every address, even on a node that is itself on loopback."""
    import ray
    from ray.serve._private import replica

    if (node := ray.util.get_node_ip_address()) in ("127.0.0.1", "::1"):
        add_port, address = replica.add_port_to_grpc_server, "[::1]:0" if ":" in node else f"{node}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)  # type: ignore[assignment]
