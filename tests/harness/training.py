"""An example as a job, and the weights that it should end with."""

import functools
import os
import re
import subprocess
import sys

from harness.waiting import wait_for

# About 1,500 steps: minutes at the slow pace, and seconds once it is lifted.
EPOCHS = 80
SLOW_STEP_S = 0.8
TOLERANCE = 1e-5


class Example:
    """A job that trains slowly until `finish` is called. `script` takes `--output`."""

    def __init__(self, site, script, *options, name, step_s=SLOW_STEP_S):
        self.site = site
        self._script = (site.programs / script[0], *script[1:])
        self._pace = site.home / f"{name}.pace"
        self._weights = site.home / f"{name}.pt"
        self._pace.write_text(str(step_s))
        paced = [site.python, site.programs / "tests/scripts/paced.py", self._pace]
        command = [*paced, *self._script, f"--output={self._weights}"]
        self.submitted = site.json("submit", f"--name={name}", *options, "--", *command)
        self.id = self.submitted["id"]

    def wait_for(self, what, holds):
        return self.site.wait_for_job(self.id, what, holds)

    def wait_to_train_on(self, size):
        """Returns the job once all of `size` workers have done new steps together."""
        before = self.site.job(self.id)["step"] or 0

        def trains(job):
            if job["size"] != size or not job["step"]:
                return False
            logged, since = (self.sizes() or [(0, 0)])[-1]
            return logged == size and job["step"] > max(before, since) + 1

        return self.wait_for(f"it trained on {size}", trains)

    def sizes(self):
        """Each size that the workers logged, with its first step."""
        found = re.findall(r"ebbtide: size (\d+) from step (\d+)", self.site.logs(self.id))
        return sorted(((int(size), int(step)) for size, step in found), key=lambda pair: pair[1])

    def resize(self, size):
        self.site.ebbtide("resize", self.id, f"--gpus={size}..{size}")
        return self.wait_to_train_on(size)

    def pause(self):
        """Returns when it has had no workers, and may have them again."""
        restriction = self.site.json("restrict", "--gpus=0", "--for=1h")["id"]
        wait_for("its workers to leave", lambda: not self.site.workers())
        self.site.ebbtide("restrict", "lift", restriction)

    def finish(self, tolerance=TOLERANCE, like=None):
        """Lets it run to its end, and checks its weights against a run that nothing disturbed."""
        import torch

        self._pace.unlink()
        job = self.site.wait_for_success(self.id)
        weights = torch.load(self._weights, map_location="cpu")
        expected = torch.load(_undisturbed_weights(self.site.programs, like or self._script), "cpu")
        assert weights.keys() == expected.keys()
        difference = max(float((weights[name] - expected[name]).abs().max()) for name in expected)
        print(f"largest difference in a weight: {difference:.1e}; sizes: {self.sizes()}")
        assert difference <= tolerance
        return job


class Digits(Example):
    def __init__(self, site, *options, name="digits", epochs=EPOCHS, step_s=SLOW_STEP_S):
        script = ["examples/digits.py", f"--epochs={epochs}"]
        super().__init__(site, script, *options, name=name, step_s=step_s)


@functools.cache
def _undisturbed_weights(programs, arguments):
    output = programs / f"undisturbed-{hash(arguments)}.pt"
    subprocess.run(
        [sys.executable, *arguments, "--output", output],
        env=os.environ
        | {"PYTHONPATH": programs / "python", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        cwd=programs,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return output
