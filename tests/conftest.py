import json
import os
from dataclasses import dataclass

import pytest

pytest_plugins = ["tests.hub_models", "tests.s3"]

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernel():
    """Otherwise a cold cache would decide which backend a test gets, and change it in the middle of one."""
    from ckptwatch.scan import backends

    return backends.wait_for_kernel()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not strict JSON"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process. A bug raises instead of becoming a message."""
    from ckptwatch.cli import main

    monkeypatch.setenv("CKPTWATCH_DEBUG", "1")

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Have torch measure the steps, as on a GPU. Small CPU tensors are otherwise read directly."""
    monkeypatch.setattr("ckptwatch.monitor.steps.host.address_of", lambda tensor: 0)


@pytest.fixture(params=["on the host", "as on a device"])
def both_ways_of_measuring(request):
    if request.param == "as on a device":
        request.getfixturevalue("as_on_a_device")
