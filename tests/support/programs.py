import shutil

import pytest


def require(program, install):
    """The path of an outside program. If it is missing, skips, saying how to install it."""
    return shutil.which(program) or pytest.skip(f"{program} is missing; install it with: {install}")
