// Requests and event streams. EventSource cannot send a token, so streams are read with fetch.
// Every URL is relative, so that a proxy may serve the console under any path.

import { parse } from "./json.js";

const [READ_WITHIN, ACT_WITHIN, RETRY_AFTER] = [30_000, 300_000, 1000];

export class Refused extends Error {
  constructor({ type, message, status, suggestions }) {
    super(status === 502 ? `${type}: ${message}` : message);
    Object.assign(this, { type, status, suggestions });
  }
}

export class Unreachable extends Error {
  message = "The gateway did not answer.";
}

// A template tag that escapes each value as one segment of the path.
export const path = (fixed, ...values) =>
  String.raw({ raw: fixed }, ...values.map(encodeURIComponent));

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

let reading = new AbortController();

// Reads that hang would use up the six connections that a browser gives a site.
export function abandonReads() {
  reading.abort();
  reading = new AbortController();
}

const unreachable = () => Promise.reject(new Unreachable());

export async function request(
  url,
  { body, method = body === undefined ? "GET" : "POST", ...more },
) {
  // With no token the header is left alone, since a proxy or a cookie may sign the user in.
  const { token } = sessionStorage;
  const headers = { ...more.headers, ...(token && { authorization: `Bearer ${token}` }) };
  const options = { ...more, method, headers, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(url, options).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401 && token === sessionStorage.token) {
    dispatchEvent(new Event("unauthenticated"));
  }
  // A proxy's own error page is not JSON.
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) throw new Refused(error);
  if (response.status >= 500) throw new Unreachable();
  const { status } = response;
  throw new Refused({ status, message: `A proxy refused the request, with status ${status}.` });
}

const contentOf = async (response) => parse(await response.text().catch(unreachable));

const limited = (within, ...signals) =>
  AbortSignal.any([AbortSignal.timeout(within), ...signals.filter(Boolean)]);

export const get = async (url, signal, within = READ_WITHIN) =>
  contentOf(await request(url, { signal: limited(within, signal, reading.signal) }));

export async function getPage(url, signal) {
  const response = await request(url, { signal: limited(READ_WITHIN, signal, reading.signal) });
  return { items: await contentOf(response), cursor: response.headers.get("next-cursor") };
}

export const post = async (url, body = {}) =>
  contentOf(await request(url, { body, signal: limited(ACT_WITHIN) }));

export const erase = async (url) =>
  contentOf(await request(url, { method: "DELETE", signal: limited(ACT_WITHIN) }));

// Yields a stream's events. One that is silent for `patience` seconds is taken to be cut.
export async function* events(url, { signal, patience, ...options }) {
  const cut = new AbortController();
  let [rest, timer] = [""];
  function heard() {
    clearTimeout(timer);
    timer = setTimeout(() => cut.abort(), 1000 * patience);
  }
  try {
    heard();
    const response = await request(url, {
      ...options,
      signal: AbortSignal.any([cut.signal, signal]),
    });
    if (response.status === 204) return;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let read; !(read = await reader.read().catch(unreachable)).done; heard()) {
      const frames = (rest + read.value).split("\n\n");
      rest = frames.pop();
      for (const frame of frames) {
        const [, id, name, text] = /^(?::\n)*(?:id: (\d+)\n)?event: (\w+)\ndata: (.*)$/s.exec(
          frame,
        );
        if (name === "error") throw new Refused(parse(text).error);
        yield { id, name, data: parse(text) };
        if (name === "end") return;
      }
    }
    throw new Unreachable();
  } finally {
    clearTimeout(timer);
    cut.abort();
  }
}

// Calls `handle(name, data)` for each event until `end`, going on where it left off after a break.
export async function follow(url, { signal, patience }, handle) {
  const headers = {};
  while (!signal.aborted) {
    try {
      const options = { signal: AbortSignal.any([signal, reading.signal]), patience, headers };
      for await (const { id, name, data } of events(url, options)) {
        if (id) headers["last-event-id"] = id;
        handle(name, data);
      }
      return;
    } catch (error) {
      if (!(error instanceof Unreachable || error instanceof Refused)) throw error;
      await sleep(RETRY_AFTER);
    }
  }
}
