import json
import os
from typing import NamedTuple

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from ptreecli.cli.main import main

# Set before any library reads them: no test may look for a cloud or an accelerator.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(scope="session")
def ptree():
    """Runs the command in this process, and checks what it is `saying`, and its exit status unless
    that is None."""

    def run(*arguments, status=0, saying=""):
        result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        assert "bug in ptree" not in result.stderr, result.stderr
        assert status in (None, result.exit_code), result.output
        assert saying in result.stderr, result.stderr
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture(scope="session")
def refused(ptree):
    """Runs a command that must be refused under `code`, and leave no `output`."""

    def run(code, output, *arguments):
        message = ptree(*arguments, status=2).err
        assert f"[{code}]" in message, message
        assert not output.exists()
        return message

    return run
