// Schedules. A fleet file has few, so they are searched and paged here.

import { action } from "./actions.js";
import { address, here } from "./address.js";
import { get, path, post } from "./api.js";
import { figure, zonedMoment } from "./format.js";
import { chips, PAGE, pagedList, paneHead, withPane } from "./list.js";
import { watched } from "./live.js";
import { badge, card, facts, link, loaded, problem } from "./parts.js";

const STATES = ["active", "paused", "failed"];
const stateOf = ({ paused, error }) => (paused ? "paused" : error ? "failed" : "active");

export function schedules() {
  const { at, query } = here();
  const { q = "", state, cursor = 0 } = query;
  const all = watched("v1/schedules");
  async function load(_, signal) {
    const fits = (one) => one.name.includes(q) && [undefined, stateOf(one)].includes(state);
    const [found, end] = [(await get("v1/schedules", signal)).filter(fits), Number(cursor) + PAGE];
    return { items: found.slice(end - PAGE, end), cursor: found.length > end && String(end) };
  }
  const count = (name) => [name, all.data?.filter((one) => stateOf(one) === name).length];
  const list = pagedList({
    url: `v1/schedules#${JSON.stringify(query)}`,
    load,
    search: "Part of a name",
    counts: chips("state", Object.fromEntries(STATES.map(count))),
    describe: (one) => ({
      id: one.name,
      title: one.name,
      state: badge(stateOf(one)),
      detail: `${one.call} · ${one.when}`,
    }),
    open: at[0],
    empty: "There are none. Add one to the fleet file, under [schedules].",
  });
  const pane = (name) =>
    loaded(all, (data) => {
      const found = data.find((one) => one.name === name);
      return found ? schedule(found) : problem(`There is no schedule ${name}.`);
    });
  return withPane(card("Schedules", list), at[0], pane);
}

function schedule(status) {
  const { name, paused, next, last, last_task: task } = status;
  const url = path`v1/schedules/${name}`;
  const change = (verb, done) => () => post(`${url}/${verb}`).then(() => `${name} is ${done}.`);
  const trigger = async () => `Submitted the task ${(await post(`${url}/trigger`)).id}.`;
  return paneHead(
    name,
    badge(stateOf(status)),
    [
      paused
        ? action("Resume", url, change("resume", "resumed"))
        : action("Pause", url, change("pause", "paused")),
      action("Run now", url, trigger, {
        confirm: `Run ${name} now, besides its ticks? It calls ${status.call}.`,
      }),
    ],
    problem(status.error),
    facts(
      ["Calls", status.call],
      ["When", status.when],
      ["Key", status.key],
      ["Next tick", next && zonedMoment(next)],
      ["Last tick", last && zonedMoment(last)],
      ["Last task", task && link(address(["tasks", task]), task)],
      ["Started", figure(status.started)],
      ["Skipped", `${figure(status.skipped)} (overlap: ${status.overlap})`],
      ["Missed", `${figure(status.missed)} (catch up: ${status.catch_up})`],
    ),
  );
}
