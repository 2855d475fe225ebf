import os

import pytest

from local_cluster import LocalCluster, environment


@pytest.fixture
def cluster(tmp_path):
    with LocalCluster(tmp_path) as cluster:
        yield cluster
        # pytest shows this only for a test that has failed.
        print(cluster.log.read_text())
        for job in cluster.client.jobs():
            print(job, cluster.run("logs", job.id), sep="\n")


@pytest.fixture
def alone(monkeypatch):
    """This process as plain `python` would have started it."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
