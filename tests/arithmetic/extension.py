"""The extension as setup.py describes it, for tests that build it in other ways."""

import runpy

import pytest

from tests.support.system import ROOT


def described():
    """Its sources' paths begin at the repository's root."""
    extensions = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setattr("setuptools.setup", lambda ext_modules, **_: extensions.extend(ext_modules))
        runpy.run_path("setup.py")
    [extension] = extensions
    return extension
