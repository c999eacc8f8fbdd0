import pytest

from tests.gateway import desk, office
from tests.gateway.visitors import visiting


@pytest.fixture(autouse=True)
def signs():
    desk.signs.clear()
    return desk.signs


@pytest.fixture
async def fleet(start_fleet):
    async with start_fleet(desk.desk, office.orders(), office.assistant()) as fleet:
        yield fleet


@pytest.fixture
async def http(fleet):
    async with visiting(fleet) as http:
        yield http
