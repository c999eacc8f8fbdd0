// What has happened to the fleet.

import { address, here, withQuery } from "./address.js";
import { html } from "./dom.js";
import { moment } from "./format.js";
import { chips, PAGE, pagedList, paneHead, withPane } from "./list.js";
import { watched } from "./live.js";
import { badge, card, facts, link, loaded, note } from "./parts.js";
import { laidOut } from "./values.js";

// A run of events that say the same thing is shown once, as the latest of them.
export function condensed(events) {
  const runs = [];
  for (const event of events) {
    if (runs.at(-1)?.text === event.text) runs.at(-1).times++;
    else runs.push({ ...event, times: 1 });
  }
  return runs;
}

export function events() {
  const { at, query } = here();
  const { kind: kinds, q: text, cursor } = query;
  const list = pagedList({
    url: withQuery("v1/event-log", { kinds, text, cursor, limit: PAGE }),
    search: "Any text, such as an id",
    counts: chips("kind", watched("v1/event-counts").data),
    describe: ({ id, kind, text, time }) => ({
      id: String(id),
      title: text,
      state: badge(kind),
      detail: moment(time),
    }),
    open: at[0],
    empty: "Nothing has gone wrong.",
  });
  return withPane(card("Events", list), at[0], event);
}

function event(id) {
  const found = watched(withQuery("v1/event-log", { cursor: Number(id) + 1, limit: 1 }), {
    every: 60_000,
  });
  return loaded(found, ([event]) => {
    if (String(event?.id) !== id) return note("This event is no longer kept.");
    const { kind, text, time, details } = event;
    const task =
      typeof details.task === "string" && link(address(["tasks", details.task]), details.task);
    return paneHead(
      moment(time),
      badge(kind),
      null,
      html("p", {}, text),
      facts(["Task", task]),
      laidOut(details),
    );
  });
}
