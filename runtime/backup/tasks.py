"""What tasks need of a backup, since their streams are copied one after another."""

from msgspec.structs import replace

from covey.runtime.tasks.depot import Depot
from covey.runtime.tasks.ledger import Records
from covey.runtime.tasks.records import Blob


async def catch_up(copy: Depot, live: Depot, *, after: int) -> None:
    """Copy again each page written since revision `after`, with its large values.

    Otherwise a task that finished between two snapshots would have neither payload nor result.
    """
    await copy.open()
    for key in {page.key async for page in live.ledger.store.scan(after=after)}:
        records, earlier = await live.ledger.page(key), None
        # A value that is gone means that the page has changed once more.
        while records != earlier and not await _copy_page(records, copy, live):
            records, earlier = await live.ledger.page(key), records


async def _copy_page(records: Records, copy: Depot, live: Depot) -> bool:
    copied = dict(records)
    for id, record in records.items():
        for field, blob in (("payload", record.payload), ("result", record.result)):
            if isinstance(blob, Blob) and await copy.load(blob) is None:
                if (value := await live.load(blob)) is None:
                    return False
                moved = replace(blob, revision=await copy.blobs.put(blob.key, value))
                copied[id] = replace(copied[id], **{field: moved})
    await copy.ledger.change(copied, lambda id, _: copied[id])
    return True
