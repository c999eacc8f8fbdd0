// The fleet drawn live. Members are SVG, over a canvas for edges and another for their traffic.

import { html, patch, svg } from "./dom.js";
import { shortName } from "./format.js";
import { rings } from "./layout.js";
import { toned } from "./parts.js";

export const CLIENT = "client";
const MOST_LABELLED = 44;
const MOST_EDGES = 400; // the busiest
const CROSSING = 1600; // milliseconds for a dot to cross an edge

export class Topology {
  #element;
  #edges;
  #traffic;
  #nodes = new Map();
  #parents = new Map();
  #picture;
  #painted = 0;
  #moved = false;

  constructor(signal) {
    const frame = (now) => {
      if (signal.aborted) return;
      if (this.#element) this.#paint(now);
      requestAnimationFrame(frame);
    };
    requestAnimationFrame(frame);
  }

  // Each member has { id, state, colour, running, slots, summary }.
  update(element, { members, hub, links, edges, isStale }) {
    this.#element = element;
    const flows = isStale ? [] : edges.filter((edge) => edge.envelopes.per_second > 0);
    flows.sort((a, b) => b.envelopes.per_second - a.envelopes.per_second);
    const outside = { id: CLIENT, state: "outside", summary: "Clients, gateways among them" };
    const entry = hub ? [[CLIENT, hub]] : [];
    this.#picture = {
      members: [outside, ...members],
      root: members.some(({ id }) => id === hub) ? hub : CLIENT,
      links: [...entry, ...links],
      // A mesh links everyone, so it is drawn by the edges that have ever been used.
      lines: hub || links.length ? [...entry, ...links] : mostUsed(edges),
      flows: flows.slice(0, MOST_EDGES),
    };
    this.#arrange();
  }

  #arrange() {
    const { members, root, links } = this.#picture;
    const { clientWidth: width, clientHeight: height } = this.#element;
    this.#moved = true;
    const spots = rings(
      root,
      members.map(({ id }) => id),
      links,
      this.#parents,
    );
    const radius = Math.max(3, Math.min(21, (0.5 * (width + height)) / members.length));
    const margin = members.length > MOST_LABELLED ? 24 : 64;
    for (const id of this.#nodes.keys()) if (!spots.has(id)) this.#nodes.delete(id);
    const group = (member) => {
      const { x, y } = spots.get(member.id);
      const goal = {
        x: width / 2 + x * (width / 2 - margin),
        y: height / 2 + y * (height / 2 - margin),
      };
      if (!this.#nodes.has(member.id)) this.#nodes.set(member.id, { ...goal });
      const node = Object.assign(this.#nodes.get(member.id), { goal });
      return marker(member, node, member.id === root ? 24 : radius);
    };
    const drawing = {
      role: "img",
      "aria-label": "The fleet's members and their traffic",
      class: members.length > MOST_LABELLED && "crowded",
    };
    patch(
      this.#element,
      html("canvas", { drawn: (canvas) => (this.#edges = canvas) }),
      html("canvas", { class: "traffic", drawn: (canvas) => (this.#traffic = canvas) }),
      svg("svg", drawing, members.map(group)),
    );
  }

  #paint(now) {
    const ease = 1 - Math.exp((this.#painted - now) / 150);
    this.#painted = now;
    for (const node of this.#nodes.values()) {
      const [right, down] = [node.goal.x - node.x, node.goal.y - node.y];
      if (Math.abs(right) + Math.abs(down) < 0.2) continue;
      this.#moved = true;
      node.x += ease * right;
      node.y += ease * down;
      node.group.setAttribute("transform", `translate(${node.x} ${node.y})`);
    }
    const colours = getComputedStyle(this.#element);
    const flows = this.#picture.flows
      .map(({ source, target, envelopes }) => ({
        from: this.#nodes.get(source),
        to: this.#nodes.get(target),
        weight: Math.log10(1 + envelopes.per_second),
      }))
      .filter(({ from, to }) => from && to);
    if (this.#moved) this.#paintEdges(flows, colours);
    this.#moved = false;
    const pen = blank(this.#traffic);
    pen.fillStyle = colours.getPropertyValue("--accent");
    for (const flow of flows) dots(pen, flow, now);
  }

  // Long lines cost far more than dots, so they are not painted in every frame.
  #paintEdges(flows, colours) {
    const pen = blank(this.#edges);
    pen.strokeStyle = colours.getPropertyValue("--edge");
    for (const [a, b] of this.#picture.lines) line(pen, this.#nodes.get(a), this.#nodes.get(b), 1);
    pen.strokeStyle = colours.getPropertyValue("--accent");
    pen.globalAlpha = 0.1;
    for (const { from, to, weight } of flows) line(pen, from, to, 1 + 2 * weight);
  }
}

function blank(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((n) =>
    Math.round(n * devicePixelRatio),
  );
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

const mostUsed = (edges) =>
  edges
    .toSorted((a, b) => b.envelopes.total - a.envelopes.total)
    .slice(0, MOST_EDGES)
    .map(({ source, target }) => [source, target]);

function marker({ id, state, colour, summary, running, slots }, node, radius) {
  const load = running ? Math.max(running / slots, 0.04) : 0;
  const count = { dead: "✕", suspect: "?" }[state] ?? (running || "");
  return svg(
    "g",
    {
      key: id,
      "data-member": id,
      ...toned(state),
      style: colour && `color: ${colour}`,
      transform: `translate(${node.x} ${node.y})`,
      drawn: (group) => (node.group = group),
    },
    svg("title", {}, summary),
    svg("circle", {
      class: "load",
      r: radius * 1.22,
      pathLength: 1,
      "stroke-dasharray": `${load} 1`,
    }),
    svg("circle", { class: "body", r: radius }),
    svg("text", { class: "count" }, radius >= 10 && count),
    svg("text", { class: "label", y: radius + 20 }, id === CLIENT ? "clients" : shortName(id, 20)),
  );
}

function line(pen, from, to, width) {
  if (!from || !to) return;
  pen.lineWidth = width;
  pen.beginPath();
  pen.moveTo(from.x, from.y);
  pen.lineTo(to.x, to.y);
  pen.stroke();
}

// Ten times the traffic adds two dots.
function dots(pen, { from, to, weight }, now) {
  const count = Math.ceil(2 * weight);
  const phase = now / CROSSING + (from.goal.x * 0.013 + to.goal.y * 0.007);
  for (let dot = 0; dot < count; dot++) {
    const along = (phase + dot / count) % 1;
    pen.beginPath();
    pen.arc(
      from.x + along * (to.x - from.x),
      from.y + along * (to.y - from.y),
      2.2,
      0,
      2 * Math.PI,
    );
    pen.fill();
  }
}
