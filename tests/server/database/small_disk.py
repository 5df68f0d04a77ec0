"""A real filesystem of a few megabytes, in a mount namespace, which takes no privileges."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_HOLD = 'mount -t tmpfs -o "size=$1m,mode=700" small "$2" && echo mounted && exec cat'


class SmallDisk:
    def __init__(self, path, holder):
        # As a command sees it that starts with `prefix`.
        self.path = path
        self.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self.from_outside = Path(f"/proc/{holder.pid}/root{path}")
        self._stat = self.from_outside.stat()

    def fill(self):
        """As another program would, to the last byte. PostgreSQL may give room back meanwhile."""
        for _ in range(10):
            self._run('cat /dev/zero >> "$0"/filler')
            if not shutil.disk_usage(self.from_outside).free:
                return
        raise AssertionError("the disk does not stay full")

    def unfill(self):
        self._run('rm "$0"/filler')

    def _run(self, script):
        owner = {"user": self._stat.st_uid} if os.geteuid() == 0 else {}
        subprocess.run([*self.prefix, "sh", "-c", script, self.path], stderr=subprocess.DEVNULL, **owner)


@contextlib.contextmanager
def small_disk(megabytes, user=None):
    with tempfile.TemporaryDirectory(prefix="pilothouse-disk-") as folder:
        command = ["unshare", "--map-current-user", "--keep-caps", "--mount", "sh", "-c", _HOLD, "sh"]
        with subprocess.Popen(
            [*command, str(megabytes), folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, user=user
        ) as holder:
            assert holder.stdout.readline() == b"mounted\n", "these tests need user namespaces"
            yield SmallDisk(Path(folder), holder)
