// The page's frame, around the view that the address names.

import { confirmation, outcomes } from "./actions.js";
import { actors } from "./actors.js";
import { address, here } from "./address.js";
import { chat, chatRoles } from "./chat.js";
import { decisions } from "./decisions.js";
import { html } from "./dom.js";
import { events } from "./events.js";
import { fleet } from "./fleet.js";
import { start } from "./live.js";
import { memory, memoryRoles } from "./memory.js";
import { button, card, note } from "./parts.js";
import { runs } from "./runs.js";
import { schedules } from "./schedules.js";
import { session, signOut } from "./session.js";
import { tasks } from "./tasks.js";

// A view describes its part of the page, given what GET /v1/fleet said.
const VIEWS = { fleet, tasks, runs, actors, schedules, decisions, chat, memory, events };

function viewsFor(welcome) {
  if (welcome.operates) return Object.keys(VIEWS);
  const mayUse = {
    chat: chatRoles(welcome).length,
    runs: Object.values(welcome.roles).some(({ methods }) => methods.start),
    actors: welcome.actors.length,
    memory: memoryRoles(welcome).length,
  };
  return Object.keys(mayUse).filter((name) => mayUse[name]);
}

function nothingToUse({ principal, roles }) {
  const handlers = Object.entries(roles).flatMap(([role, { methods }]) =>
    Object.keys(methods).map((method) => `${role}.${method}`),
  );
  return card(
    `The console has nothing for ${principal} at present`,
    note(
      handlers.length
        ? `Over HTTP you may call ${handlers.join(", ")}.`
        : "Ask an operator for a role.",
    ),
  );
}

function account(welcome) {
  const canSignOut = sessionStorage.token || welcome.sign_out_url;
  return html(
    "div",
    { class: "account" },
    html("span", { title: "Signed in" }, welcome.principal),
    canSignOut && button("Sign out", () => signOut(welcome)),
  );
}

function page() {
  const { form, welcome: said, trouble } = session();
  const welcome = said && { ...said, operates: said.scopes.includes("operate") };
  const names = welcome ? viewsFor(welcome) : [];
  const name = names.includes(here().view) ? here().view : names[0];
  if (name && name !== here().view) history.replaceState(null, "", address([name]));
  const title = [name, welcome?.fleet, "covey"].filter(Boolean).join(" · ");
  if (document.title !== title) document.title = title;
  const tab = (view) =>
    html("a", { href: address([view]), "aria-current": view === name && "page" }, view);
  return [
    html(
      "header",
      {},
      html("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }),
      html("h1", {}, "covey ", html("small", {}, welcome?.fleet)),
      html("nav", {}, names.map(tab)),
      welcome && account(welcome),
      html("div", { id: "trouble", role: "alert" }, trouble),
    ),
    html(
      "main",
      { key: name, class: `${form ? "sign-in" : (name ?? "")}${trouble ? " stale" : ""}` },
      form ?? (name ? VIEWS[name]({ ...welcome, trouble }) : welcome && nothingToUse(welcome)),
    ),
    outcomes(),
    confirmation(),
  ];
}

start(page);
