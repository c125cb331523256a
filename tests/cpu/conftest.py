import pytest

from jspec.loading import kernel_choice


@pytest.fixture(scope="session", autouse=True)
def loaded():
    assert kernel_choice.start_cpp().result() is None
