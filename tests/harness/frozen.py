"""What `scripts/freeze-state` records of a release, and how the same is read from a later one."""

import json
import sys
import tarfile
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from harness import prices
from harness.waiting import wait_for

FOLDER = Path(__file__).parents[1] / "frozen"
# How the release left its state folder: by `ebbtide down`, or by a power cut while a job ran.
ENDINGS = ("stopped", "crashed")

# Prints the parameters of all that the package exports.
SIGNATURES = """
import inspect, json, ebbtide, ebbtide.torch
found = {}
for module in (ebbtide, ebbtide.torch):
    for name in module.__all__:
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        own = vars(thing).keys() | getattr(thing, "__annotations__", {}).keys()
        members = sorted(own) if inspect.isclass(thing) else []
        found[path] = thing
        for member in members:
            if member == "__init__" or not member.startswith("_"):
                found[f"{path}.{member}"] = getattr(thing, member, None)
def parameters(thing):
    return inspect.signature(thing).parameters.values() if inspect.isfunction(thing) else []
print(json.dumps({
    path: [str(each.replace(annotation=each.empty)) for each in parameters(thing)]
    for path, thing in found.items()
}))
"""


class Release:
    """One folder of tests/frozen. Its README says what each file is."""

    def __init__(self, folder):
        self.folder = folder
        self.client = folder / "client.zip"

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def descriptors(self):
        with zipfile.ZipFile(self.client) as client:
            return descriptor_pb2.FileDescriptorSet.FromString(client.read("ebbtide/api.binpb"))

    def home(self, ending):
        return self.folder / f"{ending}.tar.xz"

    def thaw(self, instance, ending):
        with tarfile.open(self.home(ending)) as home:
            home.extractall(instance.home, filter="tar")
        provide_python(instance)
        stand_in_for_slurm(instance)

    def signal_values(self, instance, moments):
        """The price and the carbon intensity at each moment, through this release's messages."""
        pool = descriptor_pool.DescriptorPool()
        for file in self.descriptors().file:
            pool.Add(file)
        usage = message_factory.GetMessageClass(
            pool.FindMessageTypeByName("ebbtide.v1.GetUsageResponse")
        )
        address, certificate, token = (
            (instance.state_dir / name).read_text().strip()
            for name in ("address", "certificate.pem", "admin.token")
        )
        trust = grpc.ssl_channel_credentials(certificate.encode())
        options = [("grpc.ssl_target_name_override", "ebbtide"), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(address, trust, options) as channel:
            call = channel.unary_unary("/ebbtide.v1.Control/GetUsage", None, usage.FromString)
            answer = call(b"", metadata=[("authorization", f"Bearer {token}")], timeout=60)
        answer = json_format.MessageToDict(answer)

        def at(kind, moment):
            intervals = (each for each in answer[kind] if each["start"] <= moment < each["end"])
            return next((each.get("value", 0.0) for each in intervals), None)

        return {moment: [at("price", moment), at("carbon", moment)] for moment in moments}


def provide_python(instance):
    """The frozen jobs run `$EBBTIDE_DIR/../python`, so that they name no path of one machine."""
    package = instance.environment["PYTHONPATH"]
    _write_script(instance.home / "python", f'PYTHONPATH="{package}" exec "{instance.python}" "$@"')


def stand_in_for_slurm(instance):
    """An empty queue. What `sbatch` is given goes to the file `sbatch.calls`."""
    tools = instance.home / "slurm"
    tools.mkdir()
    for tool in ("sacct", "sacctmgr", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        _write_script(tools / tool, "")
    _write_script(tools / "sbatch", f'(echo "$@"; cat) >>"{instance.home}/sbatch.calls"; echo 900')
    instance.environment["PATH"] = f"{tools}:{instance.environment['PATH']}"


def start_manager(instance):
    """No call is made before the address is new: a crashed folder's names a host of the testbed."""
    address = instance.state_dir / "address"

    def written():
        return address.exists() and address.stat().st_mtime_ns

    before = written()
    manager = instance.start("manager")
    wait_for("the manager's address", lambda: written() not in (False, before))
    instance.ebbtide("status")
    return manager


def start_manager_alone(instance):
    """Without the pools, so that the manager has no nodes but those that a test gives it."""
    config = (instance.home / "ebbtide.toml").read_text()
    instance.configure(config.partition("[[pools]]")[0])
    return start_manager(instance)


def printed(instance, arguments):
    """Each JSON value that a command prints. `$EBBTIDE_DIR` stands for the state folder."""
    done = instance.run("env", "TZ=UTC", "ebbtide", "--json", *arguments, check=False)
    text = done.stdout.replace(str(instance.state_dir), "$EBBTIDE_DIR").strip()
    values = []
    while text:
        value, length = json.JSONDecoder().raw_decode(text)
        values.append(value)
        text = text[length:].strip()
    print(done.stderr, end="", file=sys.stderr)
    return values


def start_small_cluster(instance):
    """One node with two slots, and the files that the recorded commands name."""
    stand_in_for_slurm(instance)
    start = datetime.now(UTC).replace(minute=0, second=0) - timedelta(hours=1)
    files = {
        "prices.csv": prices.flat(50),
        "carbon.csv": prices.hourly(start, [300] * 48, "co2 (g/kWh)"),
        "nodes.csv": "node,cpu_milli,memory_mib,gpus\nn1,8000,8192,1\n",
        "requests.csv": "request,cpu_milli,memory_mib,gpus\nfits,1000,1024,1\nlarge,1000,1024,2\n",
    }
    for name, text in files.items():
        (instance.home / name).write_text(text)
    (instance.home / "examples").symlink_to(instance.programs / "examples")
    instance.configure("[agent]\ncpu_slots = 2\n[budget]\nplanned = false\n")
    instance.start("up")
    instance.wait_for_nodes(1)
    # The recorded one holds on weekdays, and `plan` must have a limit to show on any day.
    instance.ebbtide("restrict", "--gpus=9", "--for=1h")


def keys_in(value, path=""):
    """The path of each key, such as `[].devices[].id`."""
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, f"{path}[]")}
    if isinstance(value, dict):
        paths = {f"{path}.{key}": item for key, item in value.items()}
        return set(paths).union(*(keys_in(item, inner) for inner, item in paths.items()))
    return set()


def _write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
