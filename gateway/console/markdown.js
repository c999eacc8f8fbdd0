// Markdown, which the gateway parses into a tree. Only the elements named here are ever made.

import { perform } from "./actions.js";
import { post, Refused, sleep } from "./api.js";
import { html } from "./dom.js";
import { kept, redraw } from "./live.js";
import { button, code, scrolling } from "./parts.js";

const [PARSE_EVERY, RETRY_AFTER] = [150, 3000];
const TAGS = new Set(
  "div p br hr em strong s code blockquote ul ol li thead tbody tr th td".split(" "),
);

// Text that is still growing is shown as it is, after what has been parsed of it.
export function markdown(key, text) {
  const state = kept(`markdown ${key}`, () => ({ parsed: "" }));
  if (state.asked !== text && !state.isBusy) ask(state, text);
  const isCurrent = state.tree && text.startsWith(state.parsed);
  const rest = isCurrent ? text.slice(state.parsed.length) : text;
  return html(
    "div",
    { class: "text" },
    isCurrent && built(state.tree),
    rest && html("span", { class: "words" }, rest),
  );
}

async function ask(state, text) {
  Object.assign(state, { asked: text, isBusy: true });
  try {
    Object.assign(state, { tree: await post("v1/markdown", { text }), parsed: text });
    redraw();
    await sleep(PARSE_EVERY);
  } catch (error) {
    if (!(error instanceof Refused)) state.asked = null;
    await sleep(RETRY_AFTER);
  }
  state.isBusy = false;
  redraw();
}

function built(node) {
  if (typeof node === "string") return node;
  const { tag, href, start, align } = node;
  const children = node.children.map(built);
  if (tag === "a")
    return html("a", { href, target: "_blank", rel: "noopener noreferrer" }, children);
  if (tag === "pre")
    return html("div", { class: "listing-of-code" }, copyButton(children[0]), code(children));
  if (tag === "table") return scrolling(html("table", {}, children));
  // A message's headings are no part of the page's outline.
  if (/^h\d$/.test(tag)) return html("p", { class: "heading" }, children);
  return html(
    TAGS.has(tag) ? tag : "span",
    { start, class: align === "right" && "number" },
    children,
  );
}

const copyButton = (text) =>
  button("Copy", () =>
    perform("copying", async () => {
      if (!navigator.clipboard)
        throw new Error("A browser lets a page copy only over HTTPS, or on localhost.");
      await navigator.clipboard.writeText(text);
      return "Copied.";
    }),
  );
