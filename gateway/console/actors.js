// Actors: each one's committed state and timers.

import { action } from "./actions.js";
import { address, here, within, withQuery } from "./address.js";
import { erase, get, path } from "./api.js";
import { moment, plural } from "./format.js";
import { PAGE, pagedList, paneHead, withPane } from "./list.js";
import { watched } from "./live.js";
import { card, choice, facts, loaded, note } from "./parts.js";
import { withJson } from "./values.js";

export function actors({ actors: roles }) {
  const {
    at: [role, open],
    query,
  } = here();
  if (!role) {
    if (roles.length) return location.replace(address(["actors", roles[0]]));
    return card("Actors", note("No role here has actors. Make one with Agent(name, actor=State)."));
  }
  async function load(url, signal) {
    const { actors: items, cursor } = await get(url, signal);
    return { items, cursor };
  }
  const count = watched(path`v1/actor-counts/${role}`, { every: 5000 }).data;
  const list = pagedList({
    url: withQuery(path`v1/actors/${role}`, { prefix: query.q, cursor: query.cursor, limit: PAGE }),
    load,
    search: "Start of a key",
    filters: choice("Role", roles, role, (other) => location.assign(address(["actors", other]))),
    counts: count !== undefined && note(`${plural(count, "actor")}, the longest unchanged first.`),
    describe: ({ key, size, changed }) => ({
      id: key,
      href: within(role, key),
      title: key,
      detail: `${plural(size, "byte")} · ${moment(changed)}`,
    }),
    open,
    empty: "No turn has committed yet.",
  });
  return withPane(card("Actors", list), open, (key) => actor(role, key), { back: within(role) });
}

function actor(role, key) {
  const url = path`v1/actors/${role}/${key}`;
  async function remove() {
    const { deleted } = await erase(url);
    location.assign(within(role));
    return deleted ? `${key} is deleted.` : `${key} had been deleted already.`;
  }
  const confirm = `Erase the state and timers of ${key}? This cannot be undone.`;
  return loaded(watched(url), ({ state, timers, unsent }) => [
    paneHead(
      key,
      null,
      action("Delete", url, remove, { confirm }),
      facts(
        ["Role", role],
        ["Unsent tasks", unsent || ""],
        ...Object.entries(timers).map(([name, due]) => [`Timer ${name}`, moment(due)]),
      ),
    ),
    card("State", withJson(state)),
  ]);
}
