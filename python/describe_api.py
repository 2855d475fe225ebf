"""Compiles the .proto files into the descriptor set that the package ships.

Run it after changing one. Generated modules would tie the package to recent releases of protobuf,
and a training environment often holds an old one.
"""

import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).resolve().parents[1] / "proto"
SHIPPED = Path(__file__).resolve().parent / "ebbtide" / "api.binpb"


def describe(output: Path) -> None:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", "--include_imports"]
    services = ["ebbtide/v1/control.proto", "ebbtide/v1/training.proto"]
    subprocess.run([*protoc, f"--descriptor_set_out={output}", *services], cwd=PROTO, check=True)


if __name__ == "__main__":
    describe(SHIPPED)
