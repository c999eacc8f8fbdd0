// A small directed graph, drawn left to right.

import { html, svg } from "./dom.js";
import { clip, shortName } from "./format.js";
import { columns } from "./layout.js";
import { note, scrolling, toned } from "./parts.js";

const MOST_NODES = 300;
const [HEIGHT, ROW, LETTER, MARGIN] = [32, 50, 7.2, 44];

// Edges have { source, target, label, conditional, reversed }: a reversed one points at its source.
export function graph(nodes, edges, { nameOf = (node) => node, stateOf = () => "", linkOf } = {}) {
  if (nodes.length > MOST_NODES)
    return note(`The graph has ${nodes.length} nodes, too many to draw.`);
  const laid = columns(nodes, edges);
  const textOf = (node) => shortName(nameOf(node), 26);
  const gap = Math.max(44, ...edges.map(({ label }) => 36 + 6 * clip(label ?? "", 18).length));
  const height = ROW * (Math.max(...laid.map((column) => column.length)) - 1) + HEIGHT + 2 * MARGIN;
  const boxes = new Map();
  let x = 2;
  laid.forEach((column, depth) => {
    const width = 28 + LETTER * Math.max(...column.map((node) => textOf(node).length));
    const top = (height - ROW * (column.length - 1)) / 2;
    column.forEach((node, row) => boxes.set(node, { x, y: top + ROW * row, width, depth }));
    x += width + gap;
  });

  const drawn = [...boxes].map(([node, { x, y, width }]) =>
    svg(
      linkOf ? "a" : "g",
      { key: node, class: "node", ...toned(stateOf(node)), href: linkOf?.(node) },
      svg("title", {}, nameOf(node), stateOf(node) && !linkOf && `: ${stateOf(node)}`),
      svg("rect", { x, y: y - HEIGHT / 2, width, height: HEIGHT, rx: 8 }),
      svg("text", { x: x + width / 2, y }, textOf(node)),
    ),
  );
  const arrow = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 8,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
  };
  const head = svg(
    "marker",
    { ...arrow, orient: "auto-start-reverse" },
    svg("path", { d: "M0 0 8 4 0 8z" }),
  );
  const lines = edges.map((edge) =>
    connector(edge, boxes.get(edge.source), boxes.get(edge.target)),
  );
  return html(
    "div",
    { class: "graph" },
    scrolling(svg("svg", { width: x - gap + 2, height }, head, lines, drawn)),
  );
}

// An edge that skips a column arches above it, and one that leads back dips below.
function connector({ label, conditional, reversed }, from, to) {
  let [x1, y1, x2, y2] = [from.x + from.width, from.y, to.x, to.y];
  let [bend, controls] = [0, `${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2}`];
  if (to.depth !== from.depth + 1) {
    const side = to.depth > from.depth ? -1 : 1;
    [x1, x2] = [from.x + 0.6 * from.width, to.x + 0.4 * to.width];
    [y1, y2, bend] = [y1 + (side * HEIGHT) / 2, y2 + (side * HEIGHT) / 2, side * MARGIN];
    controls = `${x1} ${y1 + bend} ${x2} ${y2 + bend}`;
  }
  const line = {
    d: `M${x1} ${y1} C${controls} ${x2} ${y2}`,
    [reversed ? "marker-start" : "marker-end"]: "url(#arrow)",
  };
  return svg(
    "g",
    { class: conditional ? "edge conditional" : "edge" },
    svg("path", line),
    label && svg("text", { x: (x1 + x2) / 2, y: (y1 + y2) / 2 + 0.75 * bend }, clip(label, 18)),
  );
}
