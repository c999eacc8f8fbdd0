// Graph memory: ask it a question, or start from an entity, and see the paths that answer.

import { path, post } from "./api.js";
import {
  card,
  choice,
  figure,
  form,
  go,
  html,
  moment,
  note,
  plural,
  problem,
  show,
  table,
} from "./dom.js";
import { graph } from "./graph.js";

const PRUNED = { relation: "relation type", hops: "hops", threshold: "score", layer: "layer" };

export async function memory(
  root,
  { roles, at: [asked, mode = "question", text = "", hops = "3", layer = "knowledge"] },
) {
  const able = Object.keys(roles).filter(
    (name) => roles[name].methods.recall && roles[name].methods.search,
  );
  if (!able.length) {
    return show(
      root,
      card(
        "Memory",
        note('No role here is a graph memory. Add one with run = "covey.agents.memory:role".'),
      ),
    );
  }
  const role = able.includes(asked) ? asked : able[0];
  const call = (method, body) => post(path`v1/call/${role}/${method}?timeout=20`, body);
  const now = { role, mode, text, hops, layer };
  const search = (changes) =>
    go("memory", ...Object.values({ ...now, text: input.value, ...changes }));
  const input = html("input", {
    value: text,
    "aria-label": "Search",
    placeholder:
      mode === "entity" ? "A name or an alias" : "A question that names a person or thing",
  });
  const stats = await call("stats", null);
  const pick = (label, field, options) =>
    html(
      "label",
      {},
      label,
      choice(label, options, now[field], (value) => search({ [field]: value })),
    );
  const results = html("div", { class: "detail" });
  show(
    root,
    card(
      ["Memory", able.length > 1 && pick("Role", "role", able)],
      note(
        `${figure(stats.entities)} ${stats.entities === 1 ? "entity" : "entities"} and ${plural(stats.facts, "fact")}. Relations: ${stats.relations.slice(0, 30).join(", ") || "none"}.`,
      ),
      form(
        { class: "row" },
        search,
        choice("Search by", ["question", "entity"], mode, (value) => search({ mode: value })),
        input,
        pick("Hops", "hops", ["1", "2", "3", "4", "5"]),
        pick("Layer", "layer", [...new Set(["knowledge", ...stats.layers]), "*"]),
        html("button", { class: "primary" }, "Search"),
      ),
    ),
    results,
  );
  if (!text) return input.focus();
  const query = {
    [mode === "entity" ? "start" : "question"]: text,
    hops: Number(hops),
    layers: [layer],
    explain: true,
  };
  try {
    const answer = await call("search", query);
    const versions = await call("history", { subject: answer.start });
    show(
      results,
      paths(answer, (entity) => search({ mode: "entity", text: entity })),
      versions.length > 0 && past(answer.start, versions),
    );
  } catch (error) {
    show(results, card("", problem(error)));
  }
}

const stated = ({ subject, relation, object }) => [
  subject,
  html("small", {}, ` ${relation} `),
  object,
];

function paths({ start, paths, pruned }, onPick) {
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
  const because = (edge) =>
    html(
      "div",
      {},
      stated(edge),
      edge.passages
        .filter(({ text }) => text)
        .slice(-1)
        .map(({ text }) => html("q", {}, text)),
    );
  const left = Object.entries(pruned)
    .filter(([, { count }]) => count)
    .map(([rule, { count }]) => `${figure(count)} by ${PRUNED[rule]}`);
  return card(
    `From ${start}`,
    paths.length
      ? graph(nodes, [...steps.values()], { stateOf, onPick })
      : note("No path was found."),
    paths.length > 0 &&
      table(
        ["Answer", ">Score", "Because"],
        paths.map((p) => [html("b", {}, p.entity), p.score.toFixed(2), p.edges.map(because)]),
      ),
    left.length > 0 && note(`Steps pruned: ${left.join(", ")}.`),
  );
}

function past(entity, versions) {
  const when = (date) => (date ? moment(Date.parse(date) / 1000) : "now");
  const rows = versions
    .slice(-100)
    .reverse()
    .map((edge) => [
      html(edge.until ? "s" : "span", {}, stated(edge)),
      when(edge.since),
      when(edge.until),
    ]);
  return card(`What has been known of ${entity}`, table(["Fact", ">From", ">Until"], rows));
}
