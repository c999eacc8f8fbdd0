// A pause, in a run or in a chat: a form while it is open, and its answer afterwards.

import { action, explained } from "./actions.js";
import { path, post } from "./api.js";
import { html } from "./dom.js";
import { anyValue, fieldsOf, inWords } from "./fields.js";
import { moment } from "./format.js";
import { isRecord } from "./json.js";
import { remembered, watched } from "./live.js";
import { bound, form, note, problem, row } from "./parts.js";
import { laidOut } from "./values.js";

// A user's own pause may have this `type` too, but it is not answered with an Approval.
const isToolCall = ({ value, schema }) =>
  isRecord(value) &&
  Object.keys(value).sort().join() === "agent,arguments,tool,type" &&
  value.type === "approval" &&
  (schema === undefined || Boolean(schema?.$defs?.Approval));

// `settled` is { value } if the caller knows the answer, or null if it knows that there is none.
export function pauseCard(thread, pause, isOpen, settled) {
  const draft = remembered(`pause ${thread} ${pause.id}`);
  const isAsking = isOpen && !pause.answered;
  return html(
    "div",
    { key: pause.id, class: isAsking ? "pause" : "pause settled" },
    question(pause),
    isAsking
      ? [
          answerForm(thread, pause, draft),
          pause.until && note(`It times out at ${moment(pause.until)}.`),
        ]
      : outcome(thread, pause, settled),
    html("div", { role: "alert" }, problem(draft.refusal)),
  );
}

function question(pause) {
  const { value } = pause;
  if (!isToolCall(pause)) return laidOut(value);
  const [agent, tool] = [value.agent, value.tool].map((name) => html("b", {}, String(name)));
  return [html("p", {}, agent, " asks to call ", tool), laidOut(value.arguments)];
}

function outcome(thread, pause, settled) {
  if (settled === undefined) {
    const { data, error } = watched(path`v1/threads/${thread}/answers/${pause.id}`, {
      every: 60_000,
    });
    if (data === undefined && error?.status !== 404) return note("This is no longer open.");
    settled = data === undefined ? null : { value: data };
  }
  if (!settled) return note("This was withdrawn, or timed out, with no answer.");
  const { value } = settled;
  if (!isToolCall(pause))
    return html(
      "div",
      { class: "answer" },
      "Answered: ",
      isRecord(value) ? laidOut(value) : html("b", {}, inWords(value)),
    );
  return html(
    "div",
    { class: "answer" },
    html("b", {}, (value?.approved ?? value) === true ? "Approved" : "Refused"),
    value?.note && `: ${value.note}`,
  );
}

function answerForm(thread, pause, draft) {
  const send = (label, read, options) =>
    action(
      label,
      `pause ${pause.id}`,
      async () => {
        draft.refusal = "";
        try {
          await post(path`v1/threads/${thread}/resume`, {
            pause: pause.id,
            answer: read() ?? null,
          });
        } catch (error) {
          const lost = error.type === "InvalidAnswer" && error.message.includes("already answered");
          draft.refusal = lost
            ? "Your answer was refused, because another came first."
            : explained(error);
        }
      },
      options,
    );
  if (isToolCall(pause)) {
    const decide = (approved) => () => ({ approved, note: draft.note ?? "" });
    return row(
      html("input", {
        placeholder: "A note for the model (optional)",
        "aria-label": "Note",
        ...bound(draft, "note"),
      }),
      send("Approve", decide(true), { style: "primary" }),
      send("Refuse", decide(false)),
    );
  }
  if (pause.choices)
    return row(pause.choices.map((choice) => [send(inWords(choice), () => choice)]));
  const isTyped = pause.schema && Object.keys(pause.schema).length > 0;
  const { field, read } = isTyped
    ? fieldsOf(pause.schema, "Answer", draft)
    : anyValue("Answer", draft);
  return form(
    { class: isTyped ? "fields" : "row" },
    field,
    send("Answer", read, { type: "submit", style: "primary" }),
  );
}
