// Graph memory: ask it a question, or start from an entity, and see the paths that answer.

import { address, here, varied } from "./address.js";
import { path, post } from "./api.js";
import { html } from "./dom.js";
import { figure, moment, percent, plural } from "./format.js";
import { graph } from "./graph.js";
import { remembered, watched } from "./live.js";
import { bound, card, choice, folded, form, link, loaded, note, row, table } from "./parts.js";

const PRUNED = { relation: "relation type", hops: "hops", threshold: "score", layer: "layer" };
const DEFAULTS = { by: "question", q: "", hops: "3", layer: "knowledge" };
const SELDOM = 600_000; // A search is costly, so it is not repeated while it is read.

export const memoryRoles = ({ roles }) =>
  Object.keys(roles).filter((name) => roles[name].methods.recall && roles[name].methods.search);

function called(role, method, body = null) {
  const load = () => post(path`v1/call/${role}/${method}?timeout=20`, body);
  return watched(JSON.stringify([role, method, body]), { load, every: SELDOM });
}

const searching = (changes) => varied({ start: "", offset: "", ...changes });

export function memory(welcome) {
  const able = memoryRoles(welcome);
  const [role = able[0]] = here().at;
  if (!role)
    return card(
      "Memory",
      note('No role here is a graph memory. Add one with run = "covey.agents.memory:role".'),
    );
  const asked = { ...DEFAULTS, ...here().query };
  const stats = called(role, "stats").data;
  const draft = remembered(`memory ${asked.q}`, { text: asked.q });
  function search(changes) {
    location.assign(searching({ q: draft.text.trim(), ...changes }));
    draft.text = asked.q;
    found?.look();
  }
  const pick = (label, name, options) =>
    html(
      "label",
      {},
      label,
      choice(label, options, asked[name], (value) => search({ [name]: value })),
    );
  const onsubmit = (event) => {
    event.preventDefault();
    search();
  };
  const placeholder =
    asked.by === "entity" ? "A name or an alias" : "A question that names a person or thing";
  const found = asked.q ? called(role, "search", queryOf(asked)) : null;
  return [
    card(
      [
        "Memory",
        able.length > 1 &&
          choice("Role", able, role, (other) => location.assign(address(["memory", other]))),
      ],
      note(
        stats
          ? `${figure(stats.entities)} ${stats.entities === 1 ? "entity" : "entities"} and ${plural(stats.facts, "fact")}. Relations: ${stats.relations.slice(0, 30).join(", ") || "none"}.`
          : "…",
      ),
      form(
        { class: "row", onsubmit },
        pick("By", "by", ["question", "entity"]),
        html("input", { "aria-label": "Search", placeholder, ...bound(draft, "text") }),
        pick("Hops", "hops", ["1", "2", "3", "4", "5"]),
        pick("Layer", "layer", [...new Set(["knowledge", ...(stats?.layers ?? [])]), "*"]),
        html("button", { class: "primary" }, "Search"),
      ),
    ),
    found &&
      (found.data
        ? results(role, found.data, welcome)
        : card("", loaded(found), suggestions(found.error, asked))),
  ];
}

const queryOf = ({ by, q, start, hops, layer, offset }) => ({
  start,
  [by === "entity" ? "start" : "question"]: q,
  hops: Number(hops),
  layers: [layer],
  offset: Number(offset ?? 0),
  explain: true,
});

function suggestions(error, { by }) {
  const names = error?.suggestions ?? [];
  return (
    names.length > 0 &&
    row(
      "Start from:",
      names.map((name) => link(searching({ [by === "entity" ? "q" : "start"]: name }), name)),
    )
  );
}

const entityAddress = (entity) => searching({ by: "entity", q: entity });

function results(role, answer, { roles }) {
  const { start, paths, pruned, reading, confidence, others, next_offset: next } = answer;
  const versions = roles[role]?.methods.history && called(role, "history", { subject: start }).data;
  const left = Object.entries(pruned)
    .filter(([, { count }]) => count)
    .map(([rule, { count }]) => `${figure(count)} by ${PRUNED[rule]}`);
  const sure = (confidence) => confidence !== null && ` (${percent(confidence)} likely)`;
  return [
    card(
      `From ${start}`,
      reading &&
        html("p", { class: "reading" }, "Read as: ", html("b", {}, reading), sure(confidence)),
      paths.length
        ? [drawing(start, paths), pathTable(paths)]
        : note(answer.note || "No path was found."),
      !answer.complete && note("The search reached its work limit, so there may be more."),
      left.length > 0 && note(`Steps pruned: ${left.join(", ")}.`),
      html(
        "div",
        { class: "pager" },
        here().query.offset && link(varied({ offset: "" }), "First"),
        next && link(varied({ offset: next }), "Next"),
      ),
    ),
    others.length > 0 &&
      card(
        "Other ways to read the question",
        others.map((other) =>
          folded([other.reading, sure(other.confidence)], pathTable(other.paths)),
        ),
      ),
    versions?.length > 0 && past(start, versions),
  ];
}

const stated = ({ subject, relation, object }) => [
  subject,
  html("small", {}, ` ${relation} `),
  object,
];

function drawing(start, paths) {
  const steps = new Map();
  for (const { edges } of paths) {
    let source = start;
    for (const { subject, relation, object } of edges) {
      const target = subject === source ? object : subject;
      const key = JSON.stringify([subject, relation, object]);
      if (!steps.has(key))
        steps.set(key, { source, target, label: relation, reversed: subject !== source });
      source = target;
    }
  }
  const nodes = [...new Set([start, ...[...steps.values()].map(({ target }) => target)])];
  const stateOf = (node) =>
    node === start ? "next" : paths.some(({ entity }) => entity === node) ? "ran" : "";
  return graph(nodes, [...steps.values()], { stateOf, linkOf: entityAddress });
}

function pathTable(paths) {
  function because(edge) {
    const passage = edge.passages.findLast(({ text }) => text);
    return html("div", {}, stated(edge), passage && html("q", {}, passage.text));
  }
  return table(
    ["Answer", ">Score", "Because"],
    paths.map(({ entity, score, edges }, at) => [
      at,
      html("b", {}, entity),
      score.toFixed(2),
      edges.map(because),
    ]),
  );
}

function past(entity, versions) {
  const when = (date) => (date ? moment(Date.parse(date) / 1000) : "now");
  const rows = versions
    .slice(-100)
    .reverse()
    .map((edge, at) => [
      at,
      html(edge.until ? "s" : "span", {}, stated(edge)),
      when(edge.since),
      when(edge.until),
    ]);
  return card(`What has been known of ${entity}`, table(["Fact", ">From", ">Until"], rows));
}
