// Requests and event streams. EventSource cannot send a token, so streams are read with fetch.

const RETRY_AFTER = 1000;

export class Refused extends Error {
  constructor({ type, message, status }) {
    super(status === 502 ? `${type}: ${message}` : message);
    this.status = status;
  }
}

// A template tag that escapes each value as one segment of the path.
export const path = (fixed, ...values) =>
  String.raw({ raw: fixed }, ...values.map(encodeURIComponent));

async function request(url, { body, signal, after } = {}) {
  const headers = { authorization: `Bearer ${sessionStorage.token ?? ""}` };
  if (after) headers["last-event-id"] = after;
  const sent = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(url, { headers, signal, ...sent });
  if (response.ok) return response;
  const { error } = await response.json();
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  throw new Refused(error);
}

export const get = async (url, signal) => (await request(url, { signal })).json();

export const post = async (url, body = {}) => (await request(url, { body })).json();

const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

function report(error) {
  const text = error instanceof Refused ? error.message : "The gateway is unreachable. Retrying…";
  document.querySelector("#trouble").textContent = error ? text : "";
}

async function* eventsOf(response) {
  let rest = "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read; !(read = await reader.read()).done;) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const [, id, name, data] = /^(?::\n)*(?:id: (\d+)\n)?event: (\w+)\ndata: (.*)$/s.exec(frame);
      yield { id, name, data: JSON.parse(data) };
    }
  }
}

// Calls `handle(name, data)` for each event until `end`, going on where it left off after a break.
export async function follow(url, signal, handle, body) {
  let after;
  while (!signal.aborted) {
    try {
      const response = await request(url, { body, signal, after });
      if (response.status === 204) return;
      if (response.headers.has("location"))
        [url, body] = [response.headers.get("location"), undefined];
      report(null);
      for await (const { id, name, data } of eventsOf(response)) {
        if (name === "error") throw new Refused(data.error);
        after = id ?? after;
        handle(name, data);
        if (name === "end") return;
      }
    } catch (error) {
      if (signal.aborted) return;
      if (body || (error instanceof Refused && error.status !== 503)) throw error;
      report(error);
    }
    if (body) throw new Error("The answer was cut short. Ask again.");
    await sleep(RETRY_AFTER);
  }
}

// Draws what `load` gives whenever that changes, so that what is being typed is left alone.
// Returns a function that looks again at once.
export function watch(signal, load, draw, every = 1500) {
  let drawn;
  async function look() {
    try {
      const found = await load();
      const text = JSON.stringify(found);
      if (signal.aborted) return;
      report(null);
      if (text !== drawn) draw(found);
      drawn = text;
    } catch (error) {
      if (!signal.aborted) report(error);
    }
  }
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      if (!document.hidden) await look();
      await sleep(Math.max(every, 5 * (performance.now() - began))); // slow lists are asked for less
    }
  })();
  return look;
}
