import logging
import os
import tempfile
from functools import cache

import pytest

from easyr1.host_memory import importing_torch

# Set before any library reads them. Subprocesses inherit them.
os.environ.setdefault("EASYR1_CACHE", tempfile.mkdtemp(prefix="easyr1-cache-"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("WANDB_MODE", "offline")

with importing_torch():  # or every full collection in a test would scan them
    import transformers.modeling_layers  # noqa: F401

    import tests.support.tiny_models  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if "CI" in os.environ and item.get_closest_marker("extra"):
            item.add_marker(pytest.mark.skip("CI has no time for it"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family)` is the folder of a tiny random model."""

    @cache
    def folder(family):
        from tests.support.tiny_models import build

        return build(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(autouse=True)
def fresh_messages():
    from easyr1.messages import forget_warnings, log

    forget_warnings()
    log.handlers.clear()
    log.setLevel(logging.NOTSET)


@pytest.fixture
def project(tmp_path, tiny_model):
    """`project(family, rows=..., reward=...)` is a user's folder, ready to train."""
    from tests.support.runs import Project

    return lambda family="llama", **options: Project(tmp_path / "project", tiny_model(family), **options)
