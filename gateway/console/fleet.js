// The fleet: its topology, its members, and what has happened to them.

import { follow } from "./api.js";
import { badge, card, clock, figure, html, note, plural, show, table, total } from "./dom.js";
import { Topology } from "./topology.js";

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
// Seconds that a suspicion or a death stays drawn. A launcher may replace the dead much sooner.
const LINGER = 3;
const MOST_NEWS = 100;

export async function fleet(root, { signal }) {
  const [totals, legend] = [html("div", { class: "totals" }), html("div", { class: "legend" })];
  const [roster, news] = [html("div", { class: "roster" }), html("ol", { class: "news" })];
  const topology = new Topology(signal);
  const verdicts = new Map();
  let picture;
  show(
    root,
    card("", totals, topology.element, legend),
    card("Members", roster),
    card("Events", news),
  );

  function draw() {
    const { snapshot, links } = picture;
    const roles = [...new Set(snapshot.members.map(({ role }) => role))];
    const colourOf = (role) => COLOURS[roles.indexOf(role) % COLOURS.length];
    const members = snapshot.members.map((member) => {
      const verdict = verdicts.get(member.id);
      const recent = verdict && snapshot.time - verdict.time < LINGER ? verdict.kind : "";
      return described(member, recent, colourOf(member.role));
    });
    topology.update({ members, hub: snapshot.hub, links, edges: snapshot.edges });
    show(totals, totalsOf(snapshot, members));
    show(
      legend,
      roles.map((role) => html("span", {}, dot(colourOf(role)), role)),
      KEY,
    );
    show(roster, members.length ? rosterOf(members) : note("No agent has joined yet."));
  }

  function onPicture(_, latest) {
    picture = latest;
    draw();
  }

  function onNews(_, { kind, time, text, details }) {
    news.prepend(
      html("li", { "data-state": kind }, html("time", {}, clock(time)), html("span", {}, text)),
    );
    news.children[MOST_NEWS]?.remove();
    if (kind !== "suspect" && kind !== "dead") return;
    verdicts.set(details.member, { kind, time });
    if (picture) draw();
  }

  await Promise.all([
    follow("v1/pictures", signal, onPicture),
    follow("v1/events", signal, onNews),
  ]);
}

const KEY = html(
  "small",
  {},
  "Numbers are running work, rings are slots in use, and dots are traffic.",
);

const dot = (colour) => html("i", { class: "dot", style: `background: ${colour}` });

function described({ id, state, activity, host, pid, cause }, verdict, colour) {
  const silent = state === "ready" && !activity;
  const shown = state === "dead" ? state : verdict || (silent ? "suspect" : state);
  return {
    id,
    colour,
    state: shown,
    running: activity?.running ?? 0,
    slots: activity?.slots ?? 1,
    handled: activity?.handled.per_second ?? 0,
    errors: activity?.errors.per_second ?? 0,
    summary: `${id} is ${shown}${cause ? `: ${cause}` : ""} (pid ${pid} on ${host})`,
  };
}

function totalsOf(snapshot, members) {
  const sum = (field) => figure(members.reduce((sum, member) => sum + member[field], 0));
  const ready = members.filter(({ state }) => state === "ready").length;
  return [
    total(snapshot.topology, "topology"),
    total(figure(ready), `of ${plural(members.length, "agent")} ready`),
    total(sum("running"), "running"),
    total(sum("handled"), "handled a second"),
    total(sum("errors"), "errors a second"),
    !snapshot.connected && badge("failed", "NATS is unreachable"),
  ];
}

function rosterOf(members) {
  const troubled = (member) => Number(member.state !== "ready");
  const rows = members
    .toSorted((a, b) => troubled(b) - troubled(a))
    .map((member) => [
      html("span", { title: member.summary }, dot(member.colour), member.id),
      badge(member.state),
      member.running,
      figure(member.handled),
    ]);
  return table(["Member", "State", ">Running", ">Per second"], rows);
}
