// Where a conversation's turns come from. Both kinds give { turns, live, isBusy, ask, retry, stop }.

import { events, get, path, post, request } from "./api.js";
import { randomId } from "./format.js";
import { kept, redraw, remembered, streamed } from "./live.js";
import { resume, watchedThread } from "./runs.js";
import { Turn, turnsOf } from "./turns.js";

const SEND_WITHIN = 60_000;
// A run's other events are about the run, and the transcript has what they mean for the chat.
const LIVE = [
  "token",
  "tool_call",
  "tool_result",
  "handoff",
  "report",
  "block",
  "usage",
  "retry",
  "wait",
];
const MILESTONES = ["paused", "answered", "end"];

const isRunning = ({ status }) => status === "running" || status === "waiting";

// A role that keeps threads: the stored transcript, and over it the events of the run under way.
export function storedConversation(role, thread, patience) {
  const url = path`v1/threads/${thread}`;
  const notice = kept(`transcript ${thread}`, () => ({ isOutdated: false }));
  function isSame(before, now) {
    const isFollowed = isRunning(before) && isRunning(now) && before.runs[0] === now.runs[0];
    const isOutdated = notice.isOutdated;
    notice.isOutdated = false;
    return !isOutdated && (isFollowed || before.updated === now.updated);
  }
  const load = (url, signal) => get(`${url}/transcript`, signal);
  const state = watchedThread(thread, load, { isSame, key: "transcript" });
  const { summary, inspection, more: transcript = [] } = state.data ?? {};
  const turns = turnsOf(transcript);

  let live;
  if (summary && isRunning(summary)) {
    const run = url + path`/runs/${summary.runs[0]}/events`;
    live = kept(run, () => ({ turn: new Turn(), heard: Date.now() }));
    streamed(run, patience, (name, event) => {
      live.heard = Date.now();
      if (LIVE.includes(name)) live.turn.add((live.latest = event));
      const isQuestion = name === "step" && event.data.source === "input" && !event.path.length;
      if (isQuestion) live.askedAt = event.time;
      if (isQuestion || MILESTONES.includes(name)) {
        notice.isOutdated = true;
        state.look();
      }
    });
    // Until the transcript has this run's question, its events belong to no turn there.
    const last = turns.at(-1);
    if (last && [undefined, last.question?.time].includes(live.askedAt)) {
      for (const entry of live.turn.entries.values()) last.add(entry);
    }
  }

  // A question is shown from here until the transcript has it.
  const outbox = remembered(`outbox ${thread}`);
  const settled = transcript.filter(({ type }) => type === "question" || type === "failure").length;
  if (outbox.sent && settled > outbox.sent.settled) outbox.sent = null;
  const { sent } = outbox;
  if (sent) turns.push(failedWith(new Turn(sent.question), sent.error));

  // The same key goes with each try, so a question whose fate is unknown is never asked twice.
  async function send(sent) {
    Object.assign((outbox.sent = sent), { error: null });
    const body = { ...sent.question, thread };
    const options = {
      body,
      headers: { "idempotency-key": sent.key },
      signal: AbortSignal.timeout(SEND_WITHIN),
    };
    await request(path`v1/chat/${role}`, options).then(
      (response) => response.body.cancel(),
      (error) => (sent.error = error),
    );
    await state.look();
  }

  const hasStopped = ["failed", "cancelled"].includes(summary?.status) && !turns.at(-1)?.reply;
  return {
    turns,
    live,
    error: state.error?.status !== 404 && state.error,
    open: inspection?.pauses,
    isBusy: Boolean(live || (sent && !sent.error)),
    ask: (question) => send({ question, key: randomId(), settled }),
    retry: sent ? sent.error && (() => send(sent)) : hasStopped && (() => resume(summary)),
    stop: live && (async () => void (await post(`${url}/cancel`))),
  };
}

function failedWith(turn, error) {
  if (error) turn.add({ type: "failure", status: "failed", reason: error.message });
  return turn;
}

// A role with only an `ask` handler stores nothing, so its turns last as long as the tab.
export function passingConversation(role, thread, patience) {
  const talk = remembered(`conversation ${thread}`, { turns: [] });

  async function ask(question) {
    const [turn, stopping] = [new Turn(question), new AbortController()];
    talk.turns.push(turn);
    talk.live = { heard: Date.now(), stopping };
    try {
      const options = { body: question, signal: stopping.signal, patience };
      for await (const { data } of events(path`v1/chat/${role}`, options)) {
        turn.add(data);
        redraw();
      }
    } catch (error) {
      turn.add({
        type: "failure",
        status: stopping.signal.aborted ? "cancelled" : "failed",
        reason: error.message,
      });
    }
    talk.live = null;
    redraw();
  }

  const { turns, live } = talk;
  return {
    turns,
    live,
    isBusy: Boolean(live),
    ask,
    retry:
      !live && turns.at(-1)?.all("failure").length > 0 && (() => void ask(turns.at(-1).question)),
    stop: live && (() => live.stopping.abort()),
  };
}
