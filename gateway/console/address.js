// All that says where the user is lies in the address: #/view/part/part?name=value.

export function here() {
  const [, route, query] = /^#?\/?([^?]*)\??(.*)$/.exec(location.hash);
  const [view, ...at] = route.split("/").map(decoded);
  return { view, at, query: Object.fromEntries(new URLSearchParams(query)) };
}

// Unlike decodeURIComponent, this takes an address that was cut short in the middle of an escape.
const decoded = (part) =>
  new URLSearchParams(`part=${part.replace(/[+&]/g, encodeURIComponent)}`).get("part");

export function withQuery(url, query) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `${url}?${given}` : url;
}

export const address = (parts, query = {}) =>
  withQuery(`#/${parts.map(encodeURIComponent).join("/")}`, query);

// This address, with other values in its query.
export function varied(changes) {
  const { view, at, query } = here();
  return address([view, ...at], { ...query, ...changes });
}

// Another place in this view, with the same filters.
export const within = (...at) => address([here().view, ...at], here().query);
