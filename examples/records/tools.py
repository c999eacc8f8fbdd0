"""The data worker's tool. The model never sees the password or a token."""

import os
from typing import Literal

import httpx2

from covey.agents import Token, TokenExpired, secret


async def request(method: str, path: str, credential: str) -> httpx2.Response:
    address = os.environ.get("RECORDS_URL", "http://127.0.0.1:8750")
    async with httpx2.AsyncClient(base_url=address, trust_env=False) as client:
        return await client.request(method, path, headers={"Authorization": f"Bearer {credential}"})


async def log_in() -> str:
    return (await request("POST", "/login", secret("RECORDS_PASSWORD"))).raise_for_status().json()


token = Token(log_in)


async def count_records(by: Literal["category", "year"]) -> dict[str, int]:
    """Count the records that have each value of a field."""

    async def fetch(credential: str) -> dict[str, int]:
        response = await request("GET", f"/counts?by={by}", credential)
        if response.status_code == 401:
            raise TokenExpired
        return response.raise_for_status().json()

    return await token.use(fetch)
