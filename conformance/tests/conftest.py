import pytest

from outlive_conformance.suite import Suite


@pytest.fixture(scope="session")
def suite():
    with Suite() as suite:
        yield suite
