from google.protobuf.descriptor_pb2 import FileDescriptorSet

import describe_api


def own_files(path):
    files = FileDescriptorSet.FromString(path.read_bytes()).file
    return [file for file in files if file.package == "ebbtide.v1"]


def test_the_shipped_descriptors_are_those_of_the_proto_files(tmp_path):
    describe_api.describe(tmp_path / "fresh")
    fresh = own_files(tmp_path / "fresh")
    assert fresh
    assert own_files(describe_api.SHIPPED) == fresh, "run `python python/describe_api.py`"
