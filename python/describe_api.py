"""Compiles the .proto files into the package's descriptor set and the type stub that matches it.

Run it after changing one. protoc's own modules would tie the package to recent releases of
protobuf, and a training environment often holds an old one.
"""

import keyword
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

PROTO = Path(__file__).resolve().parents[1] / "proto"
PACKAGE = Path(__file__).resolve().parent / "ebbtide"

HEADER = """\
# Written by python/describe_api.py. The .proto files say what each name means.
# ruff: noqa: E501
# fmt: off

from collections.abc import Generator, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Literal

from ebbtide._connection import Connection
"""
Field = FieldDescriptorProto
NOT_INTEGERS = {
    Field.TYPE_BOOL: "bool",
    Field.TYPE_BYTES: "bytes",
    Field.TYPE_DOUBLE: "float",
    Field.TYPE_FLOAT: "float",
    Field.TYPE_STRING: "str",
}


def describe(folder: Path) -> None:
    """Writes api.binpb and _api.pyi."""
    output = folder / "api.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", "--include_imports"]
    services = ["ebbtide/v1/control.proto", "ebbtide/v1/training.proto"]
    subprocess.run([*protoc, f"--descriptor_set_out={output}", *services], cwd=PROTO, check=True)
    classes: list[Iterator[str]] = []
    for file in FileDescriptorSet.FromString(output.read_bytes()).file:
        classes += map(enum_stub, file.enum_type)
        classes += map(message_stub, file.message_type)
        classes += map(service_stub, file.service)
    stubs = ("\n    ".join(lines) + "\n" for lines in classes)
    (folder / "_api.pyi").write_text("\n".join([HEADER, *stubs]))


def enum_stub(enum: EnumDescriptorProto) -> Iterator[str]:
    yield f"class {enum.name}(IntEnum):"
    yield from (f"{value.name} = {value.number}" for value in enum.value)


def message_stub(message: DescriptorProto) -> Iterator[str]:
    yield f"class {message.name}:"
    parameters, optional = [], []
    # A field such as `from` is there only for `getattr`.
    for field in (field for field in message.field if not keyword.iskeyword(field.name)):
        read, given = field_types(field, message)
        if field.label != Field.LABEL_REPEATED and field.type != Field.TYPE_MESSAGE:
            yield f"{field.name}: {read}"
        else:
            # protobuf refuses to assign to these.
            yield "@property"
            yield f"def {field.name}(self) -> {read}: ..."
        singular_message = field.type == Field.TYPE_MESSAGE and field.label != Field.LABEL_REPEATED
        if singular_message or field.HasField("oneof_index"):
            optional.append(f'"{field.name}"')
        parameters.append(f"{field.name}: {given} | None = ...")
    keywords = f", *, {', '.join(parameters)}" if parameters else ""
    yield f"def __init__(self{keywords}) -> None: ..."
    yield f"def MergeFrom(self, other: {message.name}, /) -> None: ..."
    if optional:
        yield f"def HasField(self, name: Literal[{', '.join(optional)}], /) -> bool: ..."


def field_types(field: Field, message: DescriptorProto) -> tuple[str, str]:
    """What reading the field gives, and what the constructor takes for it."""
    given = class_name(field.type_name) or NOT_INTEGERS.get(field.type, "int")
    # A later manager may send a value that the enum lacks.
    read = "int" if field.type == Field.TYPE_ENUM else given
    for entry in message.nested_type:
        if entry.options.map_entry and entry.name == given:
            key, value = (field_types(part, entry)[0] for part in entry.field)
            return (f"Mapping[{key}, {value}]",) * 2
    if field.label == Field.LABEL_REPEATED:
        return f"Sequence[{read}]", f"Iterable[{given}]"
    return read, given


def service_stub(service: ServiceDescriptorProto) -> Iterator[str]:
    yield f"class {service.name}(Connection):"
    for method in service.method:
        request, response = class_name(method.input_type), class_name(method.output_type)
        start = f"def {method.name}(self, request: {request}, /"
        if method.server_streaming:
            yield f"{start}) -> Generator[{response}]: ..."
        else:
            yield f"{start}, *, timeout: float = ...) -> {response}: ..."


def class_name(full_name: str) -> str:
    return full_name.rpartition(".")[2]


if __name__ == "__main__":
    describe(PACKAGE)
