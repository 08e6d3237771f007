"""Kill a run at random moments, fill its disk, and check that it still ends as an unbroken run does, bit for bit."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).resolve().parents[1])]

SETTINGS = [
    *("algorithm.adv_estimator=ema_grpo", "algorithm.online_filtering=true", "algorithm.filter_key=accuracy"),
    *("algorithm.disable_kl=false", "algorithm.use_kl_loss=false", "algorithm.kl_type=adaptive"),
    "worker.actor.optim.lr=2e-5",
    *("data.val_files=val.jsonl", "trainer.val_freq=4", "trainer.save_freq=1", "trainer.save_limit=1"),
]
STEPS_PER_KILL = 5
DISK_BYTES = 200 * 2**20
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def go_private() -> bool:
    """Go on in a mount namespace, where a small file system can be made and filled. False if that is not allowed."""
    if os.environ.get("EASYR1_SOAK_PRIVATE"):
        return True
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()], check=True)
        os.execvpe("unshare", [*OWN_MOUNTS, sys.executable, *sys.argv], os.environ | {"EASYR1_SOAK_PRIVATE": "1"})
    return False


class Soak:
    def __init__(self, scratch: Path, steps: int, seed: int) -> None:
        from tests.support.runs import MIXED_ROWS, Project
        from tests.support.tiny_models import build

        self.project = Project(scratch, build("qwen2_5_vl", scratch / "model"), MIXED_ROWS)
        self.settings, self.rng = [*SETTINGS, f"trainer.max_steps={steps}"], random.Random(seed)
        self.unbroken = self.project.command(*self.settings, name="unbroken")
        times = (self.unbroken.series(f"timing_s/{phase}") for phase in ("step", "save_checkpoint"))
        self.step_seconds = sum(map(sum, times)) / steps
        self.disk, self.run = scratch / "disk", self.project.run("disk/run")
        self.disk.mkdir()

    def is_saving(self) -> bool:
        return any(self.run.folder.glob(".unfinished_*"))

    def start(self) -> subprocess.Popen:
        """Returns once the run has taken up its newest checkpoint, or has logged its first line."""
        from tests.support.runs import wait_for

        newest, process, said = self.run.steps[-1:], self.project.start(*self.settings, name="disk/run"), ""
        while newest and f"Resuming from step {newest[0]} " not in said:
            if not (line := process.stdout.readline()) or "Resuming" in said:
                process.kill()
                sys.exit(f"{said}\nIt did not resume from step {newest[0]}.")
            said += line
        wait_for((self.run.folder / "experiment_log.jsonl").exists, process=process)
        return process

    def await_a_save(self, process: subprocess.Popen) -> None:
        while not self.is_saving():
            if process.poll() is not None:
                sys.exit(f"{process.communicate()[0]}\nIt ended before its next save.")
            time.sleep(0.001)

    def kill(self, early: bool) -> None:
        """At a random moment after its first save has begun, or with `early` after it has resumed."""
        process = self.start()
        if not early:
            self.await_a_save(process)
        time.sleep(self.rng.uniform(0, 3 * self.step_seconds))
        os.kill(process.pid, signal.SIGKILL)
        output = process.communicate()[0]
        if process.returncode != -signal.SIGKILL:
            sys.exit(f"{output}\nIt ended by itself.")
        print(f"Killed {'in a save' if self.is_saving() else 'in a step'}. Checkpoints: {self.run.steps}", flush=True)

    def fill_the_disk(self) -> None:
        """Once a save has begun, so that it is a write that fails, and not the check before it."""
        process, ballast = self.start(), self.disk / "ballast"
        self.await_a_save(process)
        with ballast.open("wb", buffering=0) as file:
            while process.poll() is None:
                free = os.statvfs(self.disk)
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), ballast.stat().st_size, free.f_bavail * free.f_frsize)
                time.sleep(0.002)
        output = process.communicate()[0]
        if process.returncode != 1 or "Traceback" in output or "Free some room" not in output:
            sys.exit(f"{output}\nA full disk did not stop it cleanly.")
        ballast.unlink()
        print(f"The disk was full. Checkpoints: {self.run.steps}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    private = go_private()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as mounts:
        os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", EASYR1_CACHE=f"{scratch}/cache")
        from tests.support.runs import assert_identical

        soak = Soak(Path(scratch), STEPS_PER_KILL * (options.kills + 2), options.seed)
        if private:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", soak.disk], check=True)
            mounts.callback(subprocess.run, ["umount", soak.disk])
        else:
            print("The full disk is not tried, since this user may not mount a small file system.")
        for number in range(options.kills):
            soak.kill(early=number % 4 == 3)
            if private and number % 10 == 1:
                soak.fill_the_disk()
        soak.project.command(*soak.settings, name="disk/run")
        assert_identical(soak.run, soak.unbroken)
    print(f"After {options.kills} kills, the weights, the optimizer and the log are those of the unbroken run.")


if __name__ == "__main__":
    main()
