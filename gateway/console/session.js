// Who is signed in, and whether the gateway can be heard.

import { abandonReads, get, Unreachable } from "./api.js";
import { html } from "./dom.js";
import { moment } from "./format.js";
import { forget, redraw, remembered, watched } from "./live.js";
import { bound, card, form, note } from "./parts.js";

const [HEARD_WITHIN, ASKED_EVERY] = [4000, 1500];
// A header can carry nothing else, and no token has anything else.
const TOKEN = /^[!-~]+$/;

// While this is set, the form is shown with it as its title.
let barred = "";

addEventListener("unauthenticated", () => {
  barred ||= sessionStorage.token ? "That token is not accepted" : "This fleet needs a token";
  delete sessionStorage.token;
  redraw();
});

const tokenIn = (text) => new URLSearchParams(text.split("#")[1]).get("token");

function signIn(token) {
  forget();
  barred = TOKEN.test(token) ? "" : "That token is not accepted";
  if (barred) delete sessionStorage.token;
  else sessionStorage.token = token;
  remembered("session").name = Math.random();
}

export function signOut({ sign_out_url: url }) {
  delete sessionStorage.token;
  delete sessionStorage.address;
  forget();
  barred = "You have signed out";
  if (url) location.assign(url);
  else history.replaceState(null, "", "#");
}

// A link's token is taken out of the address, and the user is put back where they were.
function takeToken() {
  const token = tokenIn(location.hash);
  if (token) {
    signIn(token);
    history.replaceState(null, "", sessionStorage.address || "#");
  }
  sessionStorage.address = location.hash;
}
addEventListener("hashchange", takeToken);
takeToken();

async function greet(url, signal) {
  const session = remembered("session");
  try {
    const welcome = await get(url.split("#")[0], signal, HEARD_WITHIN);
    // A role that is restarting lists no handlers, but is still the role that it was.
    for (const [name, known] of Object.entries(session.roles ?? {})) {
      if (welcome.roles[name]?.chats == null) welcome.roles[name] = { ...known, ready: 0 };
    }
    Object.assign(session, { roles: welcome.roles, heard: Date.now() / 1000 });
    return welcome;
  } catch (error) {
    if (error instanceof Unreachable && !signal.aborted) abandonReads();
    throw error;
  }
}

// Gives { form } until someone is signed in, and then { welcome, trouble }.
export function session() {
  if (barred) return { form: signInForm() };
  const { name, heard } = remembered("session");
  const { data: welcome, error } = watched(`v1/fleet#${name}`, { load: greet, every: ASKED_EVERY });
  const since = heard ? ` This is how things stood at ${moment(heard)}.` : "";
  if (error) return { welcome, trouble: `${error.message}${since} Trying again…` };
  const isCutOff = welcome?.connected === false;
  return { welcome, trouble: isCutOff && "The gateway has lost NATS, so this is out of date." };
}

function signInForm() {
  const typed = remembered("sign-in");
  function onsubmit(event) {
    event.preventDefault();
    const text = typed.text.trim();
    signIn(tokenIn(text) ?? text);
  }
  const field = {
    type: "password",
    "aria-label": "Token",
    required: true,
    ...bound(typed, "text"),
  };
  return card(
    barred,
    note("Paste the link that the gateway printed when it started, or a token."),
    form(
      { class: "row", onsubmit },
      html("input", { ...field, drawn: (input, isNew) => isNew && input.focus() }),
      html("button", { class: "primary" }, "Sign in"),
    ),
  );
}
