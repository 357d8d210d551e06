"""For tests of what only later releases of a library can do."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(package, release):
    return Version(version(package)) >= Version(release)


def needs(package, release):
    return pytest.mark.skipif(not has(package, release), reason=f"needs {package} {release}")
