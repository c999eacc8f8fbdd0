// Buttons that change the fleet. Each runs once at a time, and says what came of it.

import { Unreachable } from "./api.js";
import { html } from "./dom.js";
import { redraw, refresh, remembered } from "./live.js";

const [MOST_OUTCOMES, SUCCESS_LASTS] = [3, 8000];
const IN_DOUBT = "The gateway did not answer, so this may or may not have been done.";

const state = () =>
  remembered("actions", { busy: new Set(), outcomes: [], asking: null, count: 0 });

export const explained = (error) => (error instanceof Unreachable ? IN_DOUBT : error.message);

// A failure stays until it is dismissed.
export function report(text, failed = false) {
  const outcome = { text, failed, id: state().count++ };
  state().outcomes = [...state().outcomes.filter((old) => old.failed), outcome].slice(
    -MOST_OUTCOMES,
  );
  if (!failed) setTimeout(() => dismiss(outcome), SUCCESS_LASTS);
  redraw();
}

function dismiss(outcome) {
  state().outcomes = state().outcomes.filter((other) => other !== outcome);
  redraw();
}

// `run` gives a sentence about its outcome, if the page will not show that by itself.
export async function perform(subject, run) {
  const { busy } = state();
  if (busy.has(subject)) return;
  busy.add(subject);
  try {
    const outcome = await run();
    if (outcome) report(outcome);
  } catch (error) {
    report(explained(error), true);
  }
  await refresh();
  busy.delete(subject);
  redraw();
}

// `subject` names what is acted on. Its buttons are never reused for another subject or label, and
// all wait while one runs. With `confirm`, the user is first asked that question, and says yes
// with the button `agree`.
export function action(label, subject, run, options = {}) {
  const { confirm, agree = label, style, type = "button" } = options;
  function onclick(event) {
    if (type === "submit" && !event.currentTarget.form.reportValidity()) return;
    event.preventDefault();
    if (state().busy.has(subject)) return;
    if (confirm) state().asking = { confirm, label: agree, go: () => perform(subject, run) };
    else perform(subject, run);
  }
  const busy = state().busy.has(subject);
  const key = `${label} ${subject}`;
  return html(
    "button",
    { key, type, class: style, "data-acts": "", "aria-busy": busy, onclick },
    label,
  );
}

export function confirmation() {
  const { asking } = state();
  if (!asking) return null;
  const close = () => {
    state().asking = null;
    redraw();
  };
  // Closing the element first gives the focus back to the button that opened it.
  const choose = (go) => (event) => {
    event.target.closest("dialog").close();
    close();
    go?.();
  };
  return html(
    "dialog",
    {
      "aria-labelledby": "confirm",
      oncancel: close,
      drawn: (dialog, isNew) => isNew && dialog.showModal(),
    },
    html("p", { id: "confirm" }, asking.confirm),
    html(
      "div",
      { class: "row" },
      html("button", { "data-acts": "", onclick: choose() }, "Go back"),
      html(
        "button",
        { "data-acts": "", class: "danger", onclick: choose(asking.go) },
        asking.label,
      ),
    ),
  );
}

export const outcomes = () =>
  html(
    "footer",
    { "aria-live": "polite" },
    state().outcomes.map((outcome) =>
      html(
        "div",
        { key: outcome.id, class: "outcome", "data-state": outcome.failed ? "failed" : "done" },
        html("span", {}, outcome.text),
        html("button", { onclick: () => dismiss(outcome) }, "Dismiss"),
      ),
    ),
  );
