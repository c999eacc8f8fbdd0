// The form that answers a pause, in a run or in a chat.

import { button, code, html } from "./dom.js";

export function pauseForm({ value, choices }, answer) {
  const fields =
    value?.type === "approval" ? approval(value, answer) : question(value, choices, answer);
  return html("div", { class: "pause" }, fields);
}

export function inWords(answer) {
  if (typeof answer?.approved === "boolean")
    return `${answer.approved ? "Approved" : "Refused"}. ${answer.note ?? ""}`;
  return typeof answer === "string" ? answer : JSON.stringify(answer);
}

function approval({ agent, tool, arguments: given }, answer) {
  const note = html("input", {
    placeholder: "A note for the model (optional)",
    "aria-label": "Note",
  });
  const decide = (approved) => () => answer({ approved, note: note.value });
  return [
    html("p", {}, html("b", {}, String(agent)), " asks to call ", html("b", {}, String(tool))),
    code(given),
    html(
      "div",
      { class: "row" },
      note,
      button("Approve", decide(true), "primary"),
      button("Refuse", decide(false)),
    ),
  ];
}

function question(value, choices, answer) {
  const choose = (choice) => button(label(choice), () => answer(choice));
  return [
    typeof value === "string" ? html("p", {}, value) : code(value),
    html("div", { class: "row" }, choices ? choices.map(choose) : freeText(answer)),
  ];
}

function label(choice) {
  if (typeof choice === "boolean") return choice ? "Yes" : "No";
  return inWords(choice);
}

function freeText(answer) {
  const text = html("input", { placeholder: "Your answer", "aria-label": "Answer" });
  // As text, "false" would be true to Python. The box follows what is typed, until it is touched.
  const guess = () => (asJson.checked = /^\s*((true|false)\s*$|[[{])/.test(text.value));
  const asJson = html("input", {
    type: "checkbox",
    onchange: () => text.removeEventListener("input", guess),
  });
  text.addEventListener("input", guess);
  const send = button(
    "Answer",
    () => answer(asJson.checked ? JSON.parse(text.value) : text.value),
    "primary",
  );
  text.addEventListener("keydown", ({ key }) => key === "Enter" && send.click());
  return [text, html("label", {}, asJson, "as JSON"), send];
}
