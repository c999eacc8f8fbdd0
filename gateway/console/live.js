// Keeps the page up to date. A view asks for its data each time that it is drawn, and whatever no
// view asks for any longer is stopped.

import { follow, get, sleep } from "./api.js";
import { patch } from "./dom.js";
import { watchingPointer } from "./pointer.js";

const held = new Map();
const notes = new Map();
const watchers = new Set();
let [asked, isDue, describe] = [new Set(), false, () => []];

export function start(page) {
  describe = page;
  for (const kind of ["click", "input", "change", "submit", "toggle", "hashchange"]) {
    addEventListener(kind, redraw, true);
  }
  // A browser gives a site six connections, so a hidden tab lets go of its streams.
  document.addEventListener("visibilitychange", () => {
    draw();
    if (!document.hidden) refresh();
  });
  setInterval(redraw, 1000); // Ages and the signs of a silent gateway change with time alone.
  redraw();
}

export function redraw() {
  if (!isDue) requestAnimationFrame(draw);
  isDue = true;
}

function draw() {
  [asked, isDue] = [new Set(), false];
  const page = describe();
  watchingPointer(() => patch(document.body, page));
  for (const [key, { ending }] of held) if (!asked.has(key)) held.delete(key) && ending.abort();
}

// What `make(signal)` gives, for as long as it is asked for. Then the signal aborts.
export function kept(key, make) {
  asked.add(key);
  if (!held.has(key)) {
    const ending = new AbortController();
    held.set(key, { ending, value: make(ending.signal) });
  }
  return held.get(key).value;
}

// An object that lasts until the user signs out, for such things as a half-typed answer.
export function remembered(key, initial = {}) {
  if (!notes.has(key)) notes.set(key, initial);
  return notes.get(key);
}

export const forget = () => notes.clear();

// Gives { data, error }, and loads again every so often. Data outlasts an error, unless it is gone.
export const watched = (url, { load = get, every = 1500 } = {}) =>
  kept(`watching ${url}`, (signal) => {
    let [started, shown] = [0, 0];
    const state = { look };
    async function look() {
      const number = ++started;
      const news = await load(url, signal).then(
        (data) => ({ data, error: null }),
        (error) => ({ data: error.status === 404 ? undefined : state.data, error }),
      );
      if (number < shown) return; // A later look has overtaken this one.
      shown = number;
      Object.assign(state, news);
      redraw();
    }
    watchers.add(look);
    signal.onabort = () => watchers.delete(look);
    (async () => {
      while (!signal.aborted) {
        const began = performance.now();
        if (!document.hidden || !started) await look();
        const took = performance.now() - began;
        const isPassing = state.error && (state.error.status ?? 503) === 503;
        await sleep(isPassing ? 1000 : Math.max(every, 5 * took)); // Slow lists load less often.
      }
    })();
    return state;
  });

// Loads everything on the page again now.
export const refresh = () => Promise.all([...watchers].map((look) => look()));

// Calls `handle(name, data)` for each of a stream's events, while the tab is in view.
export function streamed(url, patience, handle) {
  if (document.hidden) return;
  kept(`following ${url}`, (signal) =>
    follow(url, { signal, patience }, (name, data) => {
      handle(name, data);
      redraw();
    }),
  );
}
