"""Joining a Ray cluster, or starting a private one that only this machine can reach."""

import ipaddress
import logging
import math
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
from ray import _raylet
from ray._private import node, ray_constants

from storages.sharing import signals_postponed

_SPELL_SECONDS = 0.1
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # loopback alone would let in this machine's other users
    "RAY_worker_niceness": "0",  # the learner waits for the workers, so they must not yield
}
_PRIVATE_MARK = "relive_private"  # a resource, by which any of its processes knows a private Ray


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Be connected to the Ray at `address` while the block runs.

    Without an address it starts a private Ray, checks that it listens only on loopback, and ends
    all its processes afterwards. If this process is connected already, that connection is used.
    """
    if ray.is_initialized():
        if address is not None:
            raise ValueError(f"cannot connect to {address}: this process is connected to a Ray")
        yield
        return
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():  # Ray leaves its own handler
            cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address in (None, "local"):
            _start_private(cleanup)
        else:
            _check_reachable(str(address))
            cleanup.callback(ray.shutdown)
            ray.init(address, logging_level=logging.ERROR)
        yield


def listening(processes: Iterable[psutil.Process]) -> list[tuple[str, int]]:
    """The addresses at which these processes accept connections or datagrams."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("inet")
            found += [(s.laddr.ip, s.laddr.port) for s in sockets if s.laddr and not s.raddr]
    return found


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach an IP address."""
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def _start_private(cleanup: ExitStack) -> None:
    this = psutil.Process()
    others, their_sockets = set(this.children()), set(listening([this]))
    started: list[psutil.Process] = []

    cleanup.callback(_reload_settings)
    variables = _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    cleanup.enter_context(mock.patch.dict(os.environ, variables))
    cleanup.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    _reload_settings()
    cleanup.callback(_stop, started)
    # With no dashboard and no usage reporting, Ray would still start the dashboard's process,
    # which asks the cloud providers' metadata addresses where it runs.
    with mock.patch.object(node.Node, "start_api_server"):
        # No CPUs means no idle workers: shards and actors reserve none.
        options: Any = {"num_cpus": 0, "resources": {_PRIVATE_MARK: 1}}
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **options)
    started += set(this.children()) - others

    for host, port in set(listening([this, *_with_descendants(started)])) - their_sockets:
        if not is_loopback(host):
            raise OSError(
                f"Ray {ray.__version__} listens on {host} port {port}, which other machines could "
                "reach; upgrade Ray, or start a cluster yourself and give its address"
            )


def _reload_settings() -> None:
    """Ray reads its environment variables when it is imported, and keeps the token it found."""
    native: Any = _raylet
    native.Config.initialize("")
    if hasattr(native, "AuthenticationTokenLoader"):
        native.AuthenticationTokenLoader.instance().reset_cache()


def _stop(started: list[psutil.Process]) -> None:
    processes = _with_descendants(started)
    ray.shutdown()  # it does not wait for its workers and agents
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def _with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    processes = list(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += root.children(recursive=True)
    return processes


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "://" in host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"a Ray address is HOST:PORT of the head node, or 'auto'; got {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ConnectionError(f"no Ray answers at {address}: {error}") from None


def reservation() -> dict[str, Any]:
    """Ray's options for a shard or an actor: a CPU of its own, on the nodes in turn.

    Ray's scheduler and autoscaler see only what is reserved. A private Ray offers no CPUs, so that
    any number of actors start on one machine.
    """
    offered = ray.cluster_resources()
    if _PRIVATE_MARK in offered and "CPU" not in offered:
        return {"num_cpus": 0}
    return {"num_cpus": 1, "scheduling_strategy": "SPREAD"}


def result(reply: Any, timeout: float = math.inf) -> Any:
    """`ray.get`, but a fault in the caller's input is raised as itself, with no remote trace.

    It waits in spells, with signals only between them: Ctrl-C could leave a lock of Ray's taken.
    """
    deadline = time.monotonic() + timeout
    while True:
        left = max(0.0, deadline - time.monotonic())
        try:
            with signals_postponed():
                return ray.get(reply, timeout=min(left, _SPELL_SECONDS))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ValueError | OSError | MemoryError):
                raise error.cause from None
            raise
        except ray.exceptions.GetTimeoutError:
            if left <= _SPELL_SECONDS:
                raise
