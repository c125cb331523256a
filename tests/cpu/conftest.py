import pytest

from jspec.engine import native


@pytest.fixture(scope="session", autouse=True)
def loaded():
    assert native.start().result() is None
