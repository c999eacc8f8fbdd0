"""Reads a launcher's port as Prometheus and Kubernetes would."""

import asyncio
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


async def get(url):
    """The status and the text."""

    def fetch():
        try:
            with urllib.request.urlopen(url, timeout=20) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    return await asyncio.to_thread(fetch)


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"covey_{name}" and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(self.values(name, **labels))


async def scrape(url):
    status, text = await get(url)
    assert status == 200
    return Scrape(text)
