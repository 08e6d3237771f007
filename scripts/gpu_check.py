"""Run the GPU tests and short training runs on tiny models, offline, and print what passed.

Arguments go to pytest.
"""

import importlib.util
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


class Table:
    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str]] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.add(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.add(report)

    def add(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        name = report.nodeid.split("::")[-1].removeprefix("test_").replace("_", " ")
        figure = dict(getattr(report, "user_properties", [])).get("figure", "")
        note = report.longrepr[2].removeprefix("Skipped: ").split(":")[0] if report.skipped else figure
        self.rows.append(({"passed": "passed", "failed": "FAILED", "skipped": "not run"}[report.outcome], name, note))


def main() -> int:
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    os.chdir(ROOT)
    import torch

    table, has_gpu = Table(), torch.cuda.is_available()
    folders = ["tests/gpu"]
    if missing := [name for name in ("vllm", "ray", "av", "omegaconf") if not importlib.util.find_spec(name)]:
        table.rows.append(("not run", "training through vLLM", f"needs {', '.join(missing)}"))
    elif has_gpu:
        folders += ["tests/vllm", "--deselect=tests/vllm/test_vllm.py::test_the_real_smolvlm2"]  # it downloads
    code = pytest.main(["-q", "--tb=short", "--disable-warnings", *folders, *sys.argv[1:]], plugins=[table])

    print(f"\n{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, torch {torch.__version__}")
    width = max(len(name) for _, name, _ in table.rows)
    for outcome, name, note in table.rows:
        print(f"{outcome:8} {name:{width}}  {note}".rstrip())
    print(", ".join(f"{count} {outcome}" for outcome, count in Counter(row[0] for row in table.rows).items()))
    return int(code)


if __name__ == "__main__":
    sys.exit(main())
