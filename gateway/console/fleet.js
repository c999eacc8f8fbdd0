// The fleet: its topology, its members, and what has happened to them.

import { address, withQuery } from "./address.js";
import { html } from "./dom.js";
import { condensed } from "./events.js";
import { figure, moment, plural } from "./format.js";
import { kept, streamed, watched } from "./live.js";
import {
  badge,
  card,
  COLOURS,
  link,
  loaded,
  note,
  scrolling,
  table,
  toned,
  total,
} from "./parts.js";
import { Topology } from "./topology.js";

// Seconds that a suspicion or a death stays drawn. A launcher may replace the dead much sooner.
const LINGER = 3;
// A picture comes each second, so after this many the last one says nothing about the present.
const STALE_AFTER = 4;
const MEMBER_EVENTS = "suspect,dead,stopped,unfit,rejoined,recovered,reassigned,reconnected,scaled";

export function fleet({ keep_alive: keepAlive, trouble, roles: known }) {
  const live = kept("fleet", (signal) => ({ topology: new Topology(signal), verdicts: new Map() }));
  const news = watched(withQuery("v1/event-log", { kinds: MEMBER_EVENTS, limit: 50 }));
  streamed("v1/pictures", STALE_AFTER, (_, picture) => {
    // What happened before the page began to watch, or while it was away, is not drawn as news.
    if (!live.picture || age(live.heard) > STALE_AFTER) live.since = picture.snapshot.time - LINGER;
    Object.assign(live, { picture, heard: performance.now() });
  });
  streamed("v1/events", 2 * keepAlive + 1, (_, event) => noteVerdict(live.verdicts, event));
  if (!live.picture) return card("Fleet", note("Loading…"));

  const { snapshot, links } = live.picture;
  const isStale = trouble || !snapshot.connected || age(live.heard) > STALE_AFTER;
  const roles = [...new Set(snapshot.members.map(({ role }) => role))];
  const colourOf = (role) => COLOURS[roles.indexOf(role) % COLOURS.length];
  const members = snapshot.members.map((member) => {
    if (isStale)
      return {
        id: member.id,
        state: "unknown",
        colour: "var(--edge)",
        summary: `${member.id} cannot be heard`,
      };
    const verdict = live.verdicts.get(member.id);
    const recent = verdict?.time > live.since && age(verdict.heard) < LINGER ? verdict.kind : "";
    return described(member, recent, colourOf(member.role));
  });
  const sleepers = Object.keys(known)
    .filter((role) => known[role].asleep && !roles.includes(role))
    .map((id) => ({
      id,
      state: isStale ? "unknown" : "asleep",
      colour: "var(--edge)",
      summary: `${id} has no replica until work comes for it`,
    }));
  const drawn = (element) =>
    live.topology.update(element, {
      members,
      hub: snapshot.hub,
      links,
      edges: snapshot.edges,
      isStale,
    });
  return [
    card(
      "",
      html(
        "div",
        { class: "totals" },
        isStale ? total("No news", `since ${moment(snapshot.time)}`) : totalsOf(snapshot, members),
      ),
      html("div", { class: "topology", drawn }),
      html(
        "div",
        { class: "legend" },
        roles.map((role) => html("span", {}, dot(colourOf(role)), role)),
        html(
          "small",
          {},
          "Numbers are running work, rings are slots in use, and dots are traffic.",
        ),
      ),
    ),
    card(
      "Members",
      members.length + sleepers.length
        ? html("div", { class: "roster" }, rosterOf([...members, ...sleepers]))
        : note("No agent has joined yet."),
    ),
    card(
      ["What happened to members", link(address(["events"]), "All events")],
      loaded(news, newsOf),
    ),
  ];
}

const age = (heard) => (performance.now() - heard) / 1000;

// A stream that opens again repeats events, and a slow watcher may suspect one who has just died.
function noteVerdict(verdicts, { id, kind, time, details: { member } }) {
  const last = verdicts.get(member);
  const isMoot = kind === "suspect" && last?.kind === "dead" && time - last.time < LINGER;
  if (["suspect", "dead"].includes(kind) && !isMoot && id > (last?.id ?? 0))
    verdicts.set(member, { id, kind, time, heard: performance.now() });
}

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
  ];
}

function rosterOf(members) {
  const troubled = (member) => Number(!["ready", "asleep"].includes(member.state));
  const rows = members
    .toSorted((a, b) => troubled(b) - troubled(a))
    .map(({ id, summary, colour, state, running, handled }) => [
      id,
      html("span", { title: summary }, dot(colour), id),
      badge(state),
      running,
      handled !== undefined && figure(handled),
    ]);
  return table(["Member", "State", ">Running", ">Per second"], rows);
}

function newsOf(events) {
  const item = ({ id, kind, time, text, times }) =>
    html(
      "li",
      { key: id, ...toned(kind) },
      html("time", {}, moment(time)),
      text,
      times > 1 && ` (${times} times)`,
    );
  return events.length
    ? scrolling(html("ol", { class: "news" }, condensed(events).map(item)))
    : note("Nothing has gone wrong.");
}
