// A paged, searchable list, beside a pane for the one thing that is open.
// Its search, filters and page are in the address's query, and the open thing is in its path.

import { here, varied, within } from "./address.js";
import { getPage } from "./api.js";
import { html } from "./dom.js";
import { figure } from "./format.js";
import { kept, redraw, remembered, watched } from "./live.js";
import { choice, link, loaded, note, row } from "./parts.js";

export const PAGE = 25;
const TYPING_PAUSE = 250;

const filteredBy = (name, value) => varied({ [name]: value, cursor: "" });

// Links that set `name`. `counts` has each value's count, or null where that is not known.
export function chips(name, counts) {
  const chosen = here().query[name] ?? "";
  const chip = ([value, count]) =>
    html(
      "a",
      { key: value, href: filteredBy(name, value), "aria-current": value === chosen },
      value || "all",
      count != null && html("b", {}, ` ${figure(count)}`),
    );
  return html("div", { class: "chips" }, Object.entries({ "": null, ...counts }).map(chip));
}

export const filter = (name, label, values) =>
  choice(
    label,
    [["", `Every ${label.toLowerCase()}`], ...values],
    here().query[name] ?? "",
    (value) => location.assign(filteredBy(name, value)),
  );

function searchBox(label) {
  const typing = kept(`search ${here().view}`, (signal) => {
    signal.onabort = () => clearTimeout(typing.timer);
    return {};
  });
  function oninput({ target }) {
    typing.text = target.value;
    clearTimeout(typing.timer);
    typing.timer = setTimeout(() => {
      location.replace(filteredBy("q", typing.text));
      typing.text = null;
    }, TYPING_PAUSE);
  }
  const value = typing.text ?? here().query.q ?? "";
  return html("input", { type: "search", "aria-label": label, placeholder: label, value, oninput });
}

// `describe(item)` gives { id, title, state, detail, href }. `load` gives { items, cursor }.
export function pagedList({
  url,
  load = getPage,
  every,
  search,
  filters,
  counts,
  describe,
  open,
  empty,
  tools,
}) {
  const page = watched(url, { load, every });
  const isFiltered = Object.keys(here().query).length > 0;
  return [
    row(searchBox(search), filters),
    counts,
    tools,
    loaded(page, ({ items, cursor }) => [
      rows(url, items.map(describe), open),
      !items.length && note(isFiltered ? "Nothing matches." : empty),
      pager(cursor),
    ]),
  ];
}

// While the user points at the list or moves through it by keyboard, its rows keep their places.
function rows(url, latest, open) {
  const list = kept(`rows ${url}`, () => ({ shown: [] }));
  const byId = new Map(latest.map((item) => [item.id, item]));
  const isHeld =
    list.shown.length && (list.isPointedAt || list.element?.querySelector(":focus-visible"));
  const gone = (item) => ({ ...item, state: null, detail: "This has changed, or left this page." });
  list.shown = isHeld ? list.shown.map((item) => byId.get(item.id) ?? gone(item)) : latest;
  const isBehind = latest.some(({ id }, at) => id !== list.shown[at]?.id);
  const point = (isOn) => (event) => {
    list.isPointedAt = isOn && event.pointerType !== "touch";
    redraw();
  };
  const item = ({ id, title, state, detail, href }) =>
    html(
      "li",
      { key: id },
      html(
        "a",
        { class: "item", href: href ?? within(id), "aria-current": id === open },
        html("b", {}, title),
        state,
        html("small", {}, detail),
      ),
    );
  return [
    html("small", { class: "held" }, isBehind && "Newer rows wait until you leave the list."),
    html(
      "ul",
      {
        class: "rows",
        drawn: (element) => (list.element = element),
        onpointermove: point(true),
        onpointerleave: point(false),
      },
      list.shown.map(item),
    ),
  ];
}

function pager(next) {
  const { cursor = "" } = here().query;
  const earlier = remembered(
    `pages ${varied({ cursor: "" }).split("?")[1]} ${here().view}`,
    new Map(),
  );
  if (next) earlier.set(next, cursor);
  return html(
    "div",
    { class: "pager" },
    cursor && link(varied({ cursor: "" }), "First"),
    earlier.get(cursor) && link(varied({ cursor: earlier.get(cursor) }), "Previous"),
    next && link(varied({ cursor: next }), "Next"),
  );
}

// On a narrow screen, an open pane takes the list's place. `back` is the address that closes it.
export function withPane(list, open, pane, { otherwise, back = within(), key = open } = {}) {
  const focus = (element, isNew) =>
    isNew && open && !element.contains(document.activeElement) && element.focus();
  return html(
    "div",
    { class: open ? "split open" : "split" },
    html("div", { class: "listing" }, list),
    html(
      "div",
      { class: "pane", key, tabindex: -1, drawn: focus },
      open && html("a", { class: "back", href: back }, "← Back"),
      open ? pane(open) : otherwise,
    ),
  );
}

// A pane's first card: what is open, its state, and what can be done to it.
export const paneHead = (title, state, actions, ...children) =>
  html(
    "section",
    { class: "card" },
    html("div", { class: "head" }, html("h2", {}, html("span", {}, title), state), row(actions)),
    children,
  );
