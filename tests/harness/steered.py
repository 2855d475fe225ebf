"""A job whose script is steered by the files that tests/scripts/habits.py describes."""

from harness.waiting import wait_for


class Steered:
    # What the command runs under.
    prefix = ()

    def __init__(self, local):
        local.configure("[agent]\ncpu_slots = 3\n")
        local.start("up")
        local.wait_for_nodes(1)
        self.cluster, self.home = local, local.home

    def submit(self, line, size, *options):
        sizes = [f"--gpus={size}..{size}", "--resize=in-place", "--stop-grace=5m"]
        self.id = self.cluster.submit(*sizes, *options, "--", *self.prefix, "sh", "-c", line)

    def lines(self, name):
        path = self.home / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def await_size(self, size, steps=3):
        before = len(self.lines("steps"))

        def holds(_):
            return [line.split()[1] for line in self.lines("steps")[before:]].count(
                str(size)
            ) >= steps

        self.cluster.wait_for_job(self.id, f"it trained at size {size}", holds)

    def resize(self, size):
        self.cluster.ebbtide("resize", self.id, f"--gpus={size}..{size}")

    def pause(self, meanwhile=lambda: None):
        restriction = self.cluster.json("restrict", "--gpus=0", "--for=1h")["id"]
        wait_for("its workers to leave", lambda: not self.cluster.workers())
        meanwhile()
        self.cluster.ebbtide("restrict", "lift", restriction)

    def finish(self):
        (self.home / "hurry").touch()
        return self.cluster.wait_for_success(self.id)
