// Every element is built here, and a string always becomes a text node. Nothing is ever markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return show(element, children);
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const card = (title, ...children) =>
  html("section", { class: "card" }, title && html("h2", {}, title), children);

export const note = (...text) => html("p", { class: "note" }, text);

export const badge = (state, text = state) =>
  html("span", { class: "badge", "data-state": state }, text);

export const route = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

// Going to where one already is starts that view afresh.
export function go(...parts) {
  history.pushState(null, "", route(...parts));
  dispatchEvent(new Event("hashchange"));
}

export const total = (value, meaning) =>
  html("div", {}, html("b", {}, value), html("small", {}, meaning));

export const code = (value) => html("pre", {}, clip(JSON.stringify(value, null, 2) ?? "", 50_000));

export const problem = (error) => html("p", { class: "problem", role: "alert" }, error.message);

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export const plural = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(100 * share)}%`;

export const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { hourCycle: "h23" });

export function moment(time) {
  const date = new Date(1000 * time);
  const today = date.toDateString() === new Date().toDateString();
  return today ? clock(time) : `${date.toLocaleDateString()} ${clock(time)}`;
}

const figures = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
export const figure = (number) => figures.format(number < 10 ? number : Math.round(number));

// A heading that starts with ">" is that of a column of numbers.
export function table(headings, rows) {
  const style = headings.map((heading) => heading.startsWith(">") && "number");
  const head = headings.map((text, at) => html("th", { class: style[at] }, text.replace(/^>/, "")));
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      row.map((cell, at) => html("td", { class: style[at] }, cell)),
    ),
  );
  return html(
    "div",
    { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)),
  );
}

// It is disabled while its action runs, and a failure is shown beside it.
export function button(label, action, style) {
  let shown;
  async function onclick({ currentTarget: pressed }) {
    shown?.remove();
    pressed.disabled = true;
    try {
      await action();
    } catch (error) {
      pressed.parentElement?.append((shown = problem(error)));
    }
    pressed.disabled = false;
  }
  return html("button", { type: "button", class: style, onclick }, label);
}

export function form(attributes, action, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    action();
  }
  return html("form", { ...attributes, onsubmit }, children);
}

export function choice(label, options, chosen, onchange) {
  const listed = options.map((value) => html("option", { selected: value === chosen }, value));
  return html(
    "select",
    { "aria-label": label, onchange: (event) => onchange(event.target.value) },
    listed,
  );
}

// A list of links beside the one thing that is open.
export const listItem = (href, isOpen, title, state, detail) =>
  html(
    "a",
    { class: "item", href, "aria-current": isOpen },
    html("b", {}, title),
    state,
    html("small", {}, detail),
  );
