"""A script's answers as Anthropic's Messages API gives them, and its rule for thinking blocks."""

import hashlib
import json
import re


def _bare(value):
    """Cache marks may move and thinking may be dropped without changing a prefix."""
    if isinstance(value, dict):
        return {key: _bare(item) for key, item in value.items() if key != "cache_control"}
    if isinstance(value, list):
        return [_bare(v) for v in value if not (isinstance(v, dict) and "signature" in v)]
    return value


def signature(body, count):
    prefix = _bare([body.get("system"), body.get("tools"), body["messages"][:count]])
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()


def has_stale_thinking(body):
    return any(
        block["signature"] != signature(body, at)
        for at, message in enumerate(body["messages"])
        for block in message["content"]
        if "signature" in block
    )


def message(body, text, calls, number):
    """It always thinks first."""
    signed = signature(body, len(body["messages"]))
    content = [{"type": "thinking", "thinking": "Hm.", "signature": signed}]
    content += [{"type": "text", "text": text}] if text else []
    content += [
        {"type": "tool_use", "id": f"call-{number}-{index}", "name": name, "input": arguments}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {
        "id": f"answer-{number}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }


def _pieces(block):
    if block["type"] == "thinking":
        yield block | {"thinking": "", "signature": ""}
        yield {"type": "thinking_delta", "thinking": block["thinking"]}
        yield {"type": "signature_delta", "signature": block["signature"]}
    elif block["type"] == "text":
        yield block | {"text": ""}
        for word in re.findall(r"\S+\s*", block["text"]):
            yield {"type": "text_delta", "text": word}
    else:
        yield block | {"input": {}}
        for word in re.findall(r"\S+\s*", json.dumps(block["input"])):
            yield {"type": "input_json_delta", "partial_json": word}


def stream(whole, *, cut):
    events = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(whole["content"]):
        start, *deltas = _pieces(block)
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    ending = {"delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
    return "".join(
        f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
        for event in (events[:-3] if cut else events)
    )
