import contextlib
import logging
import textwrap
from pathlib import Path

import pytest

from easyr1.config.schema import RewardConfig
from easyr1.messages import log
from easyr1.plugins import Script
from easyr1.rewards.pool import RewardPool


@pytest.fixture
def start_pool(tmp_path):
    """Starts a pool on a script with this source, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def start(source, file="reward.py", **settings):
            (tmp_path / file).write_text(textwrap.dedent(source))
            return stack.enter_context(RewardPool(RewardConfig(reward_function=str(tmp_path / file), **settings)))

        yield start


@pytest.fixture
def said():
    """The warnings given during the test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def shipped(repository, tmp_path_factory):
    """Loads a shipped reward from a copy that stands alone in its folder."""
    folder = tmp_path_factory.mktemp("shipped")

    def load(name):
        copy = folder / name / "reward.py"
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes((repository / "reward_functions" / f"{name}.py").read_bytes())
        return Script.read(f"{copy}:compute_score", "reward").load()

    return load
