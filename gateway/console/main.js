// Signs in, and shows the view that the address names.

import { get } from "./api.js";
import { chat } from "./chat.js";
import { decisions } from "./decisions.js";
import { card, form, html, note, problem, route, show } from "./dom.js";
import { fleet } from "./fleet.js";
import { memory } from "./memory.js";
import { runs } from "./runs.js";
import { tasks } from "./tasks.js";

// A view takes the element to fill, and { signal, roles, at }: `at` is the rest of the address.
const VIEWS = { fleet, tasks, runs, decisions, chat, memory };
const FOR_EVERYONE = { chat, runs };

const main = document.querySelector("main");
let leaving = new AbortController();

function leave() {
  leaving.abort();
  leaving = new AbortController();
  document.querySelector("#trouble").textContent = "";
  return leaving.signal;
}

async function open() {
  const signal = leave();
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.token = token;
    history.replaceState(null, "", location.pathname);
  }
  try {
    const welcome = await get("v1/fleet", signal);
    const views = welcome.scopes.includes("operate") ? VIEWS : FOR_EVERYONE;
    const [asked, ...at] = location.hash.slice(2).split("/").map(decodeURIComponent);
    const name = Object.hasOwn(views, asked) ? asked : Object.keys(views)[0];
    const link = (view) => html("a", { href: route(view), "aria-current": view === name }, view);
    show(document.querySelector("nav"), Object.keys(views).map(link));
    show(document.querySelector("#fleet-name"), welcome.fleet);
    document.title = `${welcome.fleet} · covey`;
    main.className = name;
    await views[name](main, { signal, roles: welcome.roles, at });
  } catch (error) {
    if (!signal.aborted) show(main, card("This cannot be shown", problem(error)));
  }
}

function askForToken() {
  leave();
  const token = html("input", {
    type: "password",
    "aria-label": "Token",
    required: true,
    autofocus: true,
  });
  function signIn() {
    sessionStorage.token = token.value.trim();
    open();
  }
  const advice = "Open the link that the gateway printed when it started, or paste a token here.";
  main.className = "sign-in";
  show(
    main,
    card(
      sessionStorage.token ? "That token is not accepted" : "This fleet needs a token",
      note(advice),
      form({ class: "row" }, signIn, token, html("button", { class: "primary" }, "Sign in")),
    ),
  );
}

// A browser gives a site six connections, so a hidden tab lets go of the fleet's streams.
document.addEventListener("visibilitychange", () => {
  if (main.className === "fleet") (document.hidden ? leave : open)();
});
addEventListener("unauthenticated", askForToken);
addEventListener("hashchange", open);
open();
