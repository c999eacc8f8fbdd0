// Numbers, times and names as text.

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

// Names that are alike differ at their ends, where a replica's number is.
export function shortName(name, most) {
  const kept = Math.floor(most / 3);
  return name.length > most ? `${name.slice(0, most - kept - 1)}…${name.slice(-kept)}` : name;
}

const figures = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
export const figure = (number) => figures.format(number < 10 ? number : Math.round(number));

export const plural = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(100 * share)}%`;

export const dollars = (cost) => `$${cost.toFixed(cost && cost < 0.1 ? 4 : 2)}`;

function timesIn(timeStyle) {
  const style = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle, hourCycle: "h23" });
  return (time) => style.format(1000 * time);
}
export const moment = timesIn("medium");
// For a time that is shown beside one in another zone.
export const zonedMoment = timesIn("long");

export function duration(seconds) {
  if (seconds < 1) return `${figure(1000 * seconds)} ms`;
  if (seconds < 120) return `${figure(seconds)} s`;
  return seconds < 7200 ? `${figure(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}

export const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
