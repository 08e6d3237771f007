import os

import pytest

NO_TELEMETRY = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SWANLAB_PROBE_HARDWARE": "false",
    "SWANLAB_PROBE_MONITOR": "false",
    "SWANLAB_PROBE_REQUIREMENTS": "false",
    "SWANLAB_PROBE_GIT": "false",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture
def no_accounts(tmp_path_factory, monkeypatch):
    """A user who has logged in nowhere, whoever runs the tests. The loggers' telemetry is off."""
    home, before = tmp_path_factory.mktemp("home"), dict(os.environ)
    for name in before:
        if name.startswith(("WANDB_", "MLFLOW_", "SWANLAB_", "TENSORBOARD_", "XDG_", "NETRC")):
            del os.environ[name]
    os.environ.update(NO_TELEMETRY, HOME=str(home))
    monkeypatch.chdir(home)
    yield
    os.environ.clear()
    os.environ.update(before)
