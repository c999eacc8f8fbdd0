// A JSON value, laid out for reading.

import { html } from "./dom.js";
import { clip, figure } from "./format.js";
import { asText, isRecord } from "./json.js";
import { remembered } from "./live.js";
import { button, code, folded, note, table } from "./parts.js";

const [MOST_ITEMS, MOST_COLUMNS, DEEPEST, LONGEST_TEXT, MOST_PARTS] = [100, 8, 6, 5000, 3000];

const isFlat = (value) => !Array.isArray(value) && !isRecord(value);

export function laidOut(whole) {
  let parts = 0;

  function lay(value, depth) {
    parts++;
    if (typeof value === "string" && value)
      return html("span", { class: "words" }, clip(value, LONGEST_TEXT));
    if (isFlat(value) || !Object.keys(value).length || depth > DEEPEST || parts > MOST_PARTS) {
      return html("code", {}, clip(JSON.stringify(value) ?? "", 200));
    }
    const entries = Object.entries(value);
    const shown = entries.slice(0, MOST_ITEMS);
    const inner = (item) => lay(item, depth + 1);
    const more = entries.length - shown.length;
    return [
      Array.isArray(value)
        ? listed(
            shown.map(([, item]) => item),
            inner,
          )
        : html(
            "dl",
            {},
            shown.map(([name, item]) => [html("dt", {}, name), html("dd", {}, inner(item))]),
          ),
      more > 0 && note(`and ${figure(more)} more`),
    ];
  }

  return html("div", { class: "value" }, lay(whole, 0));
}

// Records of a few plain fields make a table.
function listed(items, lay) {
  const areRows = items.every((item) => isRecord(item) && Object.values(item).every(isFlat));
  const names = areRows ? [...new Set(items.flatMap(Object.keys))] : [];
  if (items.length < 2 || !names.length || names.length > MOST_COLUMNS) {
    return html(
      "ul",
      {},
      items.map((item) => html("li", {}, lay(item))),
    );
  }
  const cells = (item) => names.map((name) => Object.hasOwn(item, name) && lay(item[name]));
  return table(
    names.map((name) => ` ${name}`),
    items.map((item, at) => [at, ...cells(item)]),
  );
}

// The layout leaves out the ends of long things, so all of the JSON is a click away.
export function withJson(value) {
  const shown = remembered("json");
  return [
    shown.isOn ? code(JSON.stringify(value, null, 2)) : laidOut(value),
    !isFlat(value) || asText(value).length > LONGEST_TEXT || shown.isOn
      ? html(
          "div",
          { class: "aside" },
          button(shown.isOn ? "Lay out" : "Show JSON", () => (shown.isOn = !shown.isOn)),
        )
      : null,
  ];
}

export const traceback = (text, open) => text && folded("Traceback", code(text), open);
