"""Build the wheel, install it outside the checkout, and use it there as a new user would.

Dependencies are borrowed from the Python that runs this, and a tiny random model stands in for the starter's.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
TINY_MODEL = "import sys; from tests.support.tiny_models import build; build('smolvlm', sys.argv[1])"


def run(command: list[str | Path], folder: Path) -> str:
    start = time.monotonic()
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    shown = " ".join(Path(each).name if isinstance(each, Path) else each for each in command)
    if result.returncode:
        sys.exit(f"{result.stdout}\nFailed: {shown}")
    print(f"{time.monotonic() - start:5.1f} s  {shown[-100:]}")
    return result.stdout


def build_wheel(scratch: Path) -> Path:
    """From a copy, since setuptools would reuse a stale build/ or egg-info in the checkout."""
    source = scratch / "source"
    shutil.copytree(ROOT / "easyr1", source / "easyr1", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in (source / "easyr1").rglob("*") if path.is_file()}
    run([*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", source], scratch)
    [wheel] = scratch.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if missing := sorted(files - set(archive.namelist())):
            sys.exit(f"The wheel lacks {', '.join(missing)}. See package-data in pyproject.toml.")
    return wheel


def install(wheel: Path, home: Path) -> Path:
    """Returns the `easyr1` command."""
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run([*PIP, "--python", python, "install", "--no-deps", "--no-index", wheel], home)
    # Python reads no .pth file in a folder that one names, so the checkout's editable install stays out of sight.
    [packages] = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    if not run([python, "-c", "import easyr1; print(easyr1.__file__)"], home).startswith(str(packages)):
        sys.exit("easyr1 was not imported from the wheel.")
    return home / "bin" / "easyr1"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        model, project = scratch / "model", scratch / "project"
        os.environ.pop("PYTHONPATH", None)
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", EASYR1_CACHE=str(scratch / "cache"))
        with subprocess.Popen([sys.executable, "-c", TINY_MODEL, model], cwd=ROOT) as building:
            easyr1 = install(build_wheel(scratch), scratch / "venv")
            run([easyr1, "--version"], scratch)
            run([easyr1, "init", project], scratch)
        if building.returncode:
            sys.exit("The tiny model could not be built.")
        settings = ["config=config.yaml", f"worker.actor.model.model_path={model}", "trainer.max_steps=1"]
        run([easyr1, "check", *settings], project)
        run([easyr1, "train", *settings], project)
        folder = project / "checkpoints" / "easy_r1" / "starter"
        run([easyr1, "score", folder], project)
        steps = [json.loads(line)["step"] for line in (folder / "experiment_log.jsonl").read_text().splitlines()]
        if steps != [0, 1] or not (folder / "report.html").exists() or not any(folder.rglob("*.safetensors")):
            sys.exit(f"The run logged the steps {steps}, and left {sorted(each.name for each in folder.iterdir())}.")
    print("The wheel works.")


if __name__ == "__main__":
    main()
