"""Attachments in prompts. A message holds a reference, and gets the data only as it is sent."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    TextContent,
    UserContent,
    UserPromptPart,
)

from covey.agents.chat.attachments import Attachment, load_attachment, without_data
from covey.agents.chat.emitter import fleet_here, thread_here
from covey.agents.chat.protocol import Ask, Turn
from covey.protocol import InvalidPayload
from covey.runtime.core.bridge import on

_KEY = "attachment"


def with_references(text: str, attachments: Sequence[Attachment]) -> str | list[UserContent]:
    references = [
        TextContent(f"Attached: {file.name}", metadata={_KEY: msgspec.to_builtins(file)})
        for file in without_data(attachments)
    ]
    return [*references, text] if references else text


def reference_of(content: Any) -> Attachment | None:
    if isinstance(content, TextContent) and isinstance(content.metadata, dict):
        return msgspec.convert(content.metadata.get(_KEY), Attachment | None)
    return None


def references_in(message: ModelMessage) -> list[Attachment]:
    prompts = [part.content for part in message.parts if isinstance(part, UserPromptPart)]
    contents = [item for prompt in prompts if not isinstance(prompt, str) for item in prompt]
    return list(filter(None, map(reference_of, contents)))


class Files:
    """The attachments that one question reads, each fetched once."""

    def __init__(self, given: Sequence[Attachment]) -> None:
        self._found: dict[str, Attachment | None] = {file.id: file for file in given if file.data}

    async def _get(self, file: Attachment) -> Attachment | None:
        if file.id not in self._found and (fleet := fleet_here()):
            loading = load_attachment(fleet, thread_here(), file.id, file.name)
            self._found[file.id] = await on(fleet.loop, loading)
        found = self._found.get(file.id)
        if found and found.name != file.name:
            return msgspec.structs.replace(found, name=file.name)
        return found

    async def in_hand(self, ask: Ask, unfinished: Sequence[Turn]) -> list[Attachment]:
        """The question's attachments with their data, or else those of the unanswered one before.

        So "try again" keeps them, but a file that the model refuses does not spoil the thread.
        """
        if not ask.attachments:
            earlier = [file for turn in unfinished[-1:] for file in turn.attachments]
            return [whole for file in earlier if (whole := await self._get(file))]
        found = []
        for file in ask.attachments:
            if (whole := await self._get(file)) is None:
                raise InvalidPayload(f"This thread has no attachment {file.id}. Give its `data`.")
            found.append(whole)
        return found

    async def fill(self, message: ModelMessage) -> ModelMessage:
        if not isinstance(message, ModelRequest):
            return message
        parts = list(message.parts)
        for at, part in enumerate(parts):
            if isinstance(part, UserPromptPart) and not isinstance(part.content, str):
                content = [each for item in part.content for each in await self._filled(item)]
                parts[at] = dataclasses.replace(part, content=content)
        return dataclasses.replace(message, parts=parts)

    async def _filled(self, item: UserContent) -> list[UserContent]:
        if (reference := reference_of(item)) is None:
            return [item]
        label = f"Attached: {reference.name}"
        if (file := await self._get(reference)) is None:
            return [f"{label}, which is no longer stored."]
        if file.is_text:  # Every model reads text, while few take it as a document.
            return [f"{label}\n{file.data.decode('utf-8-sig')}"]
        return [label, BinaryContent(file.data, media_type=file.media_type, identifier=file.id[:8])]
