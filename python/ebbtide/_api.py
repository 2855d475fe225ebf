"""A class for each message, enum and service of the gRPC API, built from api.binpb.

`_api.pyi` gives their types. A service is a `Connection` with one method for each call:

    _api.Control(state_dir, token).CancelJob(_api.CancelJobRequest(id=7))
"""

from enum import IntEnum
from functools import partialmethod
from importlib import resources

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ebbtide._connection import Connection

# Not the default pool, where a script may have put modules generated from other versions of these.
_POOL = descriptor_pool.DescriptorPool()


def _message(full_name: str) -> type:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(full_name.lstrip(".")))


def _service(package: str, service: descriptor_pb2.ServiceDescriptorProto) -> type:
    methods = {
        method.name: partialmethod(
            Connection._stream if method.server_streaming else Connection._call,
            f"/{package}.{service.name}/{method.name}",
            _message(method.output_type),
        )
        for method in service.method
    }
    return type(service.name, (Connection,), methods)


def _classes() -> dict[str, type]:
    described = resources.files("ebbtide").joinpath("api.binpb").read_bytes()
    classes = {}
    for file in descriptor_pb2.FileDescriptorSet.FromString(described).file:
        _POOL.Add(file)
        for enum in file.enum_type:
            classes[enum.name] = IntEnum(enum.name, {it.name: it.number for it in enum.value})
        for message in file.message_type:
            classes[message.name] = _message(f"{file.package}.{message.name}")
        for service in file.service:
            classes[service.name] = _service(file.package, service)
    return classes


globals().update(_classes())
