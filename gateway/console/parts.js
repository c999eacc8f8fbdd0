// Small pieces that every view uses.

import { html } from "./dom.js";

const TONES = {
  good: ["ready", "done", "decided", "ran", "recovered", "rejoined", "active"],
  busy: ["running", "starting", "next", "changed", "reassigned"],
  warn: ["suspect", "paused", "waiting", "draining", "tie", "no quorum", "unfit", "refused"],
  bad: ["dead", "failed", "dead_letter"],
};

export const COLOURS = [
  "#4f6bed",
  "#0e9f8e",
  "#9a5bd6",
  "#2b9bd8",
  "#d1569f",
  "#6f9a2c",
  "#64748b",
  "#8a6d4b",
];

// The attributes that colour an element by a state.
export const toned = (state) => ({
  "data-state": state,
  "data-tone": Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "none",
});

export const card = (title, ...children) =>
  html("section", { class: "card" }, title && html("h2", {}, title), children);

export const row = (...children) => html("div", { class: "row" }, children);

export const note = (...text) => html("p", { class: "note" }, text);

export const problem = (text) => text && html("p", { class: "problem" }, text);

export const badge = (state, text = state) =>
  html("span", { class: "badge", ...toned(state) }, text);

export const total = (value, meaning) =>
  html("div", {}, html("b", {}, value), html("small", {}, meaning));

export const link = (href, ...text) => html("a", { href }, text);

export const button = (label, onclick) => html("button", { type: "button", onclick }, label);

// What scrolls can be reached by keyboard.
export const scrolling = (...children) => html("div", { class: "scroll", tabindex: 0 }, children);

export const code = (text) => html("pre", {}, text);

export const folded = (summary, content, open = false) =>
  html("details", { open: open && "" }, html("summary", {}, summary), content);

// Pairs of a name and a value. One with no value is left out.
export const facts = (...pairs) =>
  html(
    "dl",
    {},
    pairs.map(
      ([name, value]) => (value || value === 0) && [html("dt", {}, name), html("dd", {}, value)],
    ),
  );

// A heading that starts with ">" is that of a column of numbers. Each row is [key, ...cells].
export function table(headings, rows) {
  const style = headings.map((heading) => heading.startsWith(">") && "number");
  const head = headings.map((text, at) => html("th", { class: style[at] }, text.replace(/^>/, "")));
  const body = rows.map(([key, ...cells]) =>
    html(
      "tr",
      { key },
      cells.map((cell, at) => html("td", { class: style[at] }, cell)),
    ),
  );
  return scrolling(
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)),
  );
}

// Each option is a value, or a pair of a value and its text. The chosen one is always listed.
export function choice(label, options, value, choose) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (!pairs.some(([listed]) => listed === value)) pairs.push([value, value]);
  return html(
    "select",
    { "aria-label": label, value, onchange: ({ target }) => choose(target.value) },
    pairs.map(([value, text]) => html("option", { key: value, value }, text)),
  );
}

// The attributes that keep a field's text in `holder[name]`.
export const bound = (holder, name) => ({
  value: holder[name] ?? "",
  oninput: ({ target }) => (holder[name] = target.value),
});

export const form = (attributes, ...children) =>
  html("form", { onsubmit: (event) => event.preventDefault(), ...attributes }, children);

// What `watched` gave, drawn by `draw`. The page's banner reports a gateway that is away.
export const loaded = ({ data, error }, draw) => [
  error && (error.status || data === undefined) && problem(error.message),
  data === undefined ? !error && note("Loading…") : draw(data),
];
