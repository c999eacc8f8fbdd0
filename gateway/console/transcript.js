// How one turn of a conversation is drawn.

import { perform } from "./actions.js";
import { path, request } from "./api.js";
import { block } from "./blocks.js";
import { html } from "./dom.js";
import { clip, dollars, plural } from "./format.js";
import { markdown } from "./markdown.js";
import { badge, button, note, problem } from "./parts.js";
import { pauseCard } from "./pauses.js";
import { laidOut } from "./values.js";

export const spent = ({ tokens, cost }) =>
  tokens > 0 && `${plural(tokens, "token")} · ${cost === null ? "price unknown" : dollars(cost)}`;

// `open` has the thread's open pauses, and `ending` is what comes last in the turn.
export function turnOf(turn, key, { thread, open = [], ending }) {
  const { question, reply, entries } = turn;
  const blocks = new Set(); // A block comes when it is made, and again in the reply.
  const once = (data) =>
    !blocks.has(JSON.stringify(data)) && blocks.add(JSON.stringify(data)) && block(data);

  function pause(entry) {
    const still = open.find(({ id }) => id === entry.id);
    const answer = turn.all("answer").find(({ id }) => id === entry.id);
    return pauseCard(thread, still ?? entry, Boolean(still), still ? undefined : answer);
  }

  const drawers = {
    token: (entry, name) =>
      entry.parent
        ? step(entry, `says: ${entry.text}`, entry.text)
        : markdown(`${key} ${name}`, entry.text),
    handoff: (entry) => step(entry, `asks ${entry.to}: ${entry.task}`, entry.task),
    tool_call: (entry) => step(entry, `calls ${entry.name}`, entry.arguments),
    tool_result: (entry) => step(entry, `${resultVerb(entry)} ${entry.name}`, entry.result),
    report: ({ report }) =>
      report.problem && problem(`${report.worker} did not finish: ${report.problem}`),
    block: (entry) => once(entry.block),
    pause,
    failure: ({ status, reason }) =>
      status === "failed" ? problem(`It failed: ${reason}`) : note("Stopped."),
  };
  const drawn = [...entries].map(([name, entry]) => {
    const content = drawers[entry.type]?.(entry, name);
    return content && html("div", { key: name }, content);
  });
  const wasStreamed = turn
    .all("token")
    .some(({ parent, text }) => !parent && text.trim() === reply?.text.trim());
  return html(
    "div",
    { class: "turn", key },
    question &&
      html(
        "div",
        { class: "said" },
        question.text,
        question.attachments.map((file) => attached(thread, file)),
      ),
    drawn,
    reply && [
      !wasStreamed && reply.text && markdown(`${key} reply`, reply.text),
      reply.blocks.map(once),
      reply.output != null && laidOut(reply.output),
      reply.status === "stopped" && note(`It stopped early: ${reply.reason}`),
    ],
    ending,
    html("small", { class: "cost" }, spent(turn.usage)),
  );
}

const resultVerb = ({ refused, failed }) =>
  refused ? "was not allowed to call" : failed ? "has an error from" : "hears from";

const step = ({ agent, parent, attempt }, summary, detail) =>
  html(
    "details",
    { class: parent ? "step nested" : "step" },
    html(
      "summary",
      {},
      html("b", {}, agent),
      ` ${clip(summary, 200)}`,
      attempt > 1 && badge("suspect", `attempt ${attempt}`),
    ),
    laidOut(detail),
  );

// A link could not carry the token, so the file is fetched and then saved.
function attached(thread, { name, id }) {
  async function save() {
    const response = await request(path`v1/threads/${thread}/attachments/${id}`, {});
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    URL.revokeObjectURL(href);
  }
  return html(
    "div",
    { class: "attached" },
    id && thread ? button(name, () => perform(`saving ${id}`, save)) : name,
  );
}
