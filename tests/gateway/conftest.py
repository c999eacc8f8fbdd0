import pytest

from tests.gateway import office
from tests.gateway.visitors import visiting


@pytest.fixture(autouse=True)
def signs():
    office.signs.clear()
    return office.signs


@pytest.fixture
async def fleet(start_fleet):
    async with start_fleet(office.desk, office.orders(), office.assistant()) as fleet:
        yield fleet


@pytest.fixture
async def http(fleet):
    async with visiting(fleet) as http:
        yield http
