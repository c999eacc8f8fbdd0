"""A model of the JetStream API, as far as covey uses it, on one server that syncs every write."""

import itertools
import json
from base64 import b64encode

from tests.simulation.consumers import Consumer
from tests.simulation.streams import Refusal, Stream, matches, modelled, stamp, unstamp

_ROOM = 1 << 32
_LONGEST_BATCH, _BATCH_IDLE, _MOST_SUBJECTS = 1000, 10.0, 1024
_QUERY = ("seq", "last_by_subj", "next_by_subj", "start_time")


class JetStream:
    def __init__(self, server):
        self._server, self._world = server, server.world
        self.streams, self._batches, self._names = {}, {}, itertools.count(1)
        self._verbs = {
            "STREAM.INFO.": self._info,
            "STREAM.UPDATE.": self._update,
            "STREAM.DELETE.": self._delete,
            "STREAM.PURGE.": self._purge,
            "STREAM.MSG.GET.": self._get,
            "STREAM.MSG.DELETE.": self._delete_message,
            "CONSUMER.CREATE.": self._create_consumer,
            "CONSUMER.INFO.": lambda stream, _, name: self._consumer(stream, name).info(),
            "CONSUMER.DELETE.": self._delete_consumer,
        }

    def crash(self):
        """Open batches, open pulls and consumers in memory are lost."""
        self._batches.clear()
        for stream in self.streams.values():
            stream.crash()
            for name, consumer in list(stream.consumers.items()):
                consumer.pulls.clear()
                if consumer.config.get("mem_storage"):
                    del stream.consumers[name]

    def receive(self, message):
        """Whether the message was for JetStream."""
        subject = message.subject
        if subject.startswith("$JS.ACK."):
            _, _, stream, name, _, seq, *_ = subject.split(".")
            if consumer := self._find_consumer(stream, name):
                consumer.acknowledge(int(seq), message.data)
                self._server.answer(message.reply)
            return bool(consumer)
        if subject.startswith("$JS.API.CONSUMER.MSG.NEXT."):
            if consumer := self._find_consumer(*subject.split(".")[5:]):
                consumer.pull(json.loads(message.data), message.reply)
            return bool(consumer)
        if subject.startswith("$JS.API.DIRECT.GET."):
            name, _, last = subject.removeprefix("$JS.API.DIRECT.GET.").partition(".")
            if served := name in self.streams and self.streams[name].config["allow_direct"]:
                query = {"last_by_subj": last} if last else json.loads(message.data)
                self._get_directly(self.streams[name], query, message.reply)
            return served
        if subject.startswith("$JS.API."):
            request = json.loads(message.data or "{}")
            self._reply(message, {}, self._api, subject.removeprefix("$JS.API."), request)
            return True
        for stream in self.streams.values():
            if any(matches(pattern, subject) for pattern in stream.config["subjects"]):
                self._reply(
                    message, {"stream": stream.name, "seq": 0}, self._write, stream, message
                )
                for consumer in stream.consumers.values():
                    consumer.serve()
                return True
        return False

    def _reply(self, message, context, action, *args):
        try:
            answer = action(*args)
        except Refusal as refusal:
            code, description = refusal.args
            answer = context | {"error": {"err_code": code, "description": description}}
        self._server.answer(message.reply, json.dumps(answer).encode() if answer else b"")

    def _write(self, stream, message):
        if "Nats-Batch-Id" in (message.headers or {}):
            return self._stage(stream, message)
        # The conditions come first, so a repeated conditional write conflicts with itself.
        stream.check(message)
        if seq := stream.duplicate_of(message):
            return {"stream": stream.name, "seq": seq, "duplicate": True}
        stream.append(message)
        return {"stream": stream.name, "seq": stream.last_seq}

    def _stage(self, stream, message):
        headers, now = message.headers, self._world.now
        if not stream.config.get("allow_atomic"):
            raise Refusal(10174, "atomic publish is disabled")
        key = stream.name, headers["Nats-Batch-Id"]
        touched, batch = self._batches.pop(key, (now, []))
        if int(headers["Nats-Batch-Sequence"]) != len(batch) + 1 or now - touched > _BATCH_IDLE:
            raise Refusal(10176, "atomic publish batch is incomplete")
        if headers.get("Nats-Batch-Commit") != "eob":
            batch.append(message)
        if len(batch) > _LONGEST_BATCH:
            raise Refusal(10199, f"atomic publish batch is too large: {_LONGEST_BATCH}")
        if "Nats-Batch-Commit" not in headers:
            self._batches[key] = now, batch
            return None
        batch[-1].headers["Nats-Batch-Commit"] = "1"
        for index, staged in enumerate(batch):
            ids = {earlier.headers.get("Nats-Msg-Id") for earlier in batch[:index]} - {None}
            if stream.duplicate_of(staged) or staged.headers.get("Nats-Msg-Id") in ids:
                raise Refusal(10201, "atomic publish batch contains duplicate message id")
            stream.check(staged, batch[:index])
        for staged in batch:
            stream.append(staged)
        return {"stream": stream.name, "seq": stream.last_seq, "batch": key[1], "count": len(batch)}

    def _api(self, verb, request):
        if verb == "INFO":
            unlimited = ("max_storage", "max_streams", "max_consumers", "storage_max_stream_bytes")
            limits = dict.fromkeys(unlimited, -1) | {"max_bytes_required": False}
            used = sum(stream.bytes for stream in self.streams.values())
            return {"limits": limits, "streams": len(self.streams), "storage": used}
        if verb in ("STREAM.NAMES", "STREAM.LIST"):
            wanted = request.get("subject", ">")
            names = sorted(
                name
                for name, stream in self.streams.items()
                if any(matches(wanted, s) or matches(s, wanted) for s in stream.config["subjects"])
            )
            page = names[request.get("offset", 0) :]
            if verb == "STREAM.LIST":
                page = [self._info(self.streams[name], {}) for name in page]
                return {"streams": page, "total": len(names)}
            return {"streams": page or None, "total": len(names)}
        if verb.startswith("STREAM.CREATE."):
            new = Stream(self._server, request)
            if self.streams.setdefault(new.name, new).config != new.config:
                raise Refusal(10058, "stream name already in use with a different configuration")
            return self._info(self.streams[new.name], {})
        for prefix, action in self._verbs.items():
            if verb.startswith(prefix):
                name, *rest = verb.removeprefix(prefix).split(".")
                if name not in self.streams:
                    raise Refusal(10059, "stream not found")
                return action(self.streams[name], request, *rest[:1])
        return modelled([verb], (), "request")

    def _info(self, stream, request):
        state = {
            "messages": len(stream.messages),
            "bytes": stream.bytes,
            "first_seq": next(iter(stream.messages), stream.last_seq and stream.last_seq + 1),
            "last_seq": stream.last_seq,
            "consumer_count": len(stream.consumers),
        }
        if stream.by_subject:
            state["num_subjects"] = len(stream.by_subject)
        if pattern := request.get("subjects_filter"):
            subjects = sorted(s for s in stream.by_subject if matches(pattern, s))
            if shown := subjects[request.get("offset", 0) :]:
                state["subjects"] = {subject: len(stream.by_subject[subject]) for subject in shown}
        times = {"created": stamp(stream.created), "ts": stamp(stream.now())}
        total = len(subjects) if pattern else 0
        return {"config": stream.config, "state": state, "total": total} | times

    def _update(self, stream, config):
        if config.get("max_bytes", 0) > _ROOM:
            raise Refusal(10047, "insufficient storage resources available")
        stream.configure(config)
        return self._info(stream, {})

    def _delete(self, stream, request):
        del self.streams[stream.name]
        return {"success": True}

    def _purge(self, stream, request):
        modelled(request, ("filter", "seq", "keep"), "purge options")
        doomed = stream.matching(request.get("filter"))
        if request.get("seq", 0) > 1:
            doomed = [stored for stored in doomed if stored.seq < request["seq"]]
        doomed = doomed[: -request.get("keep", 0) or None]
        for stored in doomed:
            stream.remove(stored.seq)
        return {"success": True, "purged": len(doomed)}

    def _delete_message(self, stream, request):
        if not stream.remove(request["seq"]):
            raise Refusal(10057, "no message found")
        return {"success": True}

    def _select(self, stream, query):
        """The message that a query names, and then those that a batch would go on with."""
        if "last_by_subj" in query:
            return stream.matching(query["last_by_subj"])[-1:]
        found = stream.matching(query.get("next_by_subj"), query.get("seq", 0))
        if "start_time" in query:
            return [stored for stored in found if stored.time >= unstamp(query["start_time"])]
        if "next_by_subj" in query or "batch" in query:
            return found
        return [stored for stored in found if stored.seq == query["seq"]]

    def _get(self, stream, query):
        modelled(query, _QUERY, "query")
        if not (found := self._select(stream, query)):
            raise Refusal(10037, "no message found")
        stored = found[0]
        parts = {"hdrs": stored.header_block, "data": stored.data}
        message = {name: b64encode(part).decode() for name, part in parts.items() if part}
        message |= {"subject": stored.subject, "seq": stored.seq, "time": stamp(stored.time)}
        return {"message": message}

    def _get_directly(self, stream, query, inbox):
        modelled(query, (*_QUERY, "batch", "max_bytes", "multi_last", "up_to_seq"), "query")
        answer = self._server.answer
        if "multi_last" in query:
            top = query.get("up_to_seq") or stream.last_seq
            every = (
                stored for pattern in query["multi_last"] for stored in stream.matching(pattern)
            )
            latest = {stored.subject: stored for stored in every if stored.seq <= top}
            if top > stream.last_seq:
                latest = {}
            if len(latest) > _MOST_SUBJECTS:
                return answer(inbox, headers={"Status": "413"})
            found = sorted(latest.values(), key=lambda stored: stored.seq)
        else:
            found = self._select(stream, query)
        if not found:
            return answer(inbox, headers={"Status": "404"})
        if "multi_last" not in query and not query.get("batch"):
            return answer(inbox, found[0].data, stream.origin(found[0]))
        found = [stored for stored in found if stored.seq >= query.get("seq", 0)]
        left, last, room = len(found), 0, query.get("max_bytes") or 64 << 20
        for stored in found[: query.get("batch") or None]:
            left -= 1
            place = {"Nats-Num-Pending": str(left), "Nats-Last-Sequence": str(last)}
            answer(inbox, stored.data, stream.origin(stored) | place)
            last, room = stored.seq, room - stored.size
            if room <= 0:
                break
        place = {"Nats-Num-Pending": str(left), "Nats-Last-Sequence": str(last)}
        return answer(inbox, headers={"Status": "204"} | place)

    def _create_consumer(self, stream, request, name=""):
        name = name or f"unnamed{next(self._names)}"
        new = Consumer(self._server, stream, name, request["config"])
        return stream.consumers.setdefault(name, new).info()

    def _delete_consumer(self, stream, request, name):
        self._consumer(stream, name).pulls.clear()
        del stream.consumers[name]
        return {"success": True}

    def _consumer(self, stream, name):
        if name not in stream.consumers:
            raise Refusal(10014, "consumer not found")
        return stream.consumers[name]

    def _find_consumer(self, stream, name):
        return self.streams[stream].consumers.get(name) if stream in self.streams else None
