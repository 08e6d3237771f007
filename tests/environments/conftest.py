from functools import cache
from pathlib import Path

import pytest

from easyr1.plugins import Script

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def shipped():
    """`shipped("environments/file.py:name")`, loaded as the trainer loads it."""
    return cache(lambda spec: Script.read(str(ROOT / spec), "worker.agent.environment").load())
