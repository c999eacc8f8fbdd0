// Views describe the page, and `patch` changes only what differs from the last description. So
// focus, selections, scroll positions and half-typed text outlast an update.
//
// A string always becomes a text node. Nothing is ever markup.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = ["value", "checked"];

// Two attributes are special. An element with a `key` is never reused for another key, and
// `drawn(element, isNew)` is called after each patch, and may fill an element that has no children.
export const html = (tag, attributes = {}, ...children) => ({ tag, attributes, children });

export const svg = (...parts) => ({ ...html(...parts), namespace: SVG });

const patched = new WeakMap(); // For each parent, its children's nodes and attributes by name.

// An absent child keeps its place, so that its siblings keep their names when it appears.
function* named(children, place = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* named(child, `${place}${index}.`);
    else if (child?.tag) {
      const { key } = child.attributes;
      yield [`${place}${key === undefined ? index : `=${key}`} ${child.tag}`, child];
    } else if (child || child === 0) yield [`${place}${index}`, String(child)];
  }
}

export function patch(parent, ...children) {
  const [before, after] = [patched.get(parent) ?? new Map(), new Map()];
  const wanted = new Map(named(children));
  for (const [name, { node }] of before) if (!wanted.has(name)) node.remove();
  let next = parent.firstChild;
  for (const [name, child] of wanted) {
    const { node, attributes } = before.get(name) ?? { node: create(child) };
    if (node === next) next = next.nextSibling;
    else if (node.isConnected && parent.moveBefore) parent.moveBefore(node, next);
    else parent.insertBefore(node, next);
    if (child.tag) update(node, child, attributes);
    else if (node.data !== child) rewrite(node, child);
    after.set(name, { node, attributes: child.attributes });
  }
  patched.set(parent, after);
}

function create({ tag, namespace }) {
  if (!tag) return document.createTextNode("");
  return namespace ? document.createElementNS(namespace, tag) : document.createElement(tag);
}

// Appending keeps a selection in text that is still being streamed.
function rewrite(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function update(element, { attributes, children }, before) {
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (value === before?.[name] || ["key", "drawn", ...PROPERTIES].includes(name)) continue;
    if (name.startsWith("on")) element[name] = value || null;
    else if (value === false || value == null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  if (children.length || !attributes.drawn) patch(element, ...children);
  for (const name of PROPERTIES) {
    if (name in attributes && element[name] !== attributes[name]) element[name] = attributes[name];
  }
  attributes.drawn?.(element, !before);
}
