import shutil

import pytest


def require(program, install):
    """The path of an outside program. Skips the test, saying how to install it, if it is missing."""
    return shutil.which(program) or pytest.skip(f"{program} is missing; install it with: {install}")
