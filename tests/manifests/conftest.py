import os
import shutil

import pytest


@pytest.fixture(scope="session")
def docker_compose():
    if not (found := shutil.which("docker-compose")):
        problem = "no docker-compose on PATH; conda-forge has it"
        (pytest.fail if os.environ.get("SERVECAST_REQUIRE_ALL_TESTS") else pytest.skip)(problem)
    return found
