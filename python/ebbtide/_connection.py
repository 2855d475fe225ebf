"""Calls to the manager, wherever it now is.

A request is given as keywords, and a message inside it as a dict. The .proto files name the fields.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Generator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ebbtide.errors import EbbtideError, ManagerAwayError, RefusedError

# gRPC reads these when it is imported. A DataLoader's forked children make no calls, and only the
# system's resolver knows all the host names of a cluster.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc

_CHANNEL_OPTIONS = (
    ("grpc.ssl_target_name_override", "ebbtide"),
    # Many sites set https_proxy on their compute nodes.
    ("grpc.enable_http_proxy", 0),
    # A channel made after a failure must not inherit the back-off of the one that failed.
    ("grpc.use_local_subchannel_pool", 1),
    # A cut cable sends no reset, so only unanswered pings end a stream across it.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", -1),
)
# A manager that dies in mid-call shows as any of these.
_LOST = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}


class ReplacedError(RefusedError):
    """The call named a generation that has been replaced."""


class Connection:
    """One service of the manager that owns `state_dir`. Threads may share it."""

    def __init__(self, state_dir: Path, token: str, service: str) -> None:
        self._state_dir = state_dir
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._service = _api().FindServiceByName(f"ebbtide.v1.{service}")
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closed = False
        atexit.register(self.close)

    def call(self, method: str, /, *, timeout: float = 10, **request: object) -> Any:
        channel = self._open()
        try:
            return self._start(channel.unary_unary, method, request, timeout)
        except grpc.RpcError as error:
            raise self._explain(error, channel) from None

    def stream(self, method: str, /, **request: object) -> Generator[Any]:
        channel = self._open()
        answers = self._start(channel.unary_stream, method, request, None)
        try:
            yield from answers
        except grpc.RpcError as error:
            raise self._explain(error, channel) from None
        finally:
            answers.cancel()

    def close(self) -> None:
        """Ends the calls in flight, and fails all later ones."""
        atexit.unregister(self.close)
        with self._lock:
            channel, self._channel, self._closed = self._channel, None, True
        if channel:
            channel.close()

    def _start(
        self, kind: Callable[..., Any], name: str, fields: dict[str, object], timeout: float | None
    ) -> Any:
        method = self._service.methods_by_name[name]
        request = message_factory.GetMessageClass(method.input_type)(**fields)
        response = message_factory.GetMessageClass(method.output_type)
        path = f"/{self._service.full_name}/{name}"
        try:
            invoke = kind(path, response_deserializer=response.FromString)
            return invoke(request.SerializeToString(), timeout=timeout, metadata=self._metadata)
        except ValueError as error:
            raise ManagerAwayError(f"the connection to the manager is closed: {error}") from None

    def _open(self) -> grpc.Channel:
        with self._lock:
            if self._closed:
                raise ManagerAwayError("the connection to the manager is closed")
            if self._channel is None:
                address = self._read("address").decode(errors="replace").strip()
                trust = grpc.ssl_channel_credentials(self._read("certificate.pem"))
                self._channel = grpc.secure_channel(address, trust, _CHANNEL_OPTIONS)
            return self._channel

    def _read(self, name: str) -> bytes:
        try:
            return (self._state_dir / name).read_bytes()
        except OSError as error:
            raise ManagerAwayError(
                f"no manager is running for {self._state_dir} ({name}: {error.strerror}); start "
                "one with `ebbtide up`, or name its state folder with EBBTIDE_DIR"
            ) from None

    def _explain(self, error: grpc.RpcError, channel: grpc.Channel) -> EbbtideError:
        if error.code() == grpc.StatusCode.ABORTED:
            return ReplacedError(error.details())
        if error.code() in _LOST:
            # The next call rereads the address, which changes with each allocation.
            with self._lock:
                if self._channel is channel:
                    self._channel = None
        elif error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            return RefusedError(error.details())
        return ManagerAwayError(
            f"the manager of {self._state_dir} does not answer ({error.details()}); check with "
            "`squeue` that its allocation still runs, or start it again with `ebbtide up`"
        )


@cache
def _api() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    described = resources.files("ebbtide").joinpath("api.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(described).file:
        pool.Add(file)
    return pool
