// Threads: each with its pauses and waits, its failures, its graph, and its state at every step.

import { action } from "./actions.js";
import { address, here, varied, withQuery } from "./address.js";
import { erase, get, path, post } from "./api.js";
import { html } from "./dom.js";
import { anyValue } from "./fields.js";
import { duration, figure, moment, plural, randomId } from "./format.js";
import { graph } from "./graph.js";
import { chips, filter, PAGE, pagedList, paneHead, withPane } from "./list.js";
import { kept, remembered, watched } from "./live.js";
import { badge, card, facts, folded, form, link, loaded, note, problem, row } from "./parts.js";
import { pauseCard } from "./pauses.js";
import { laidOut, traceback, withJson } from "./values.js";

const STEPS = 20;
const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);
const nameOf = (node) => ENDS.get(node) ?? node;

export function runs(welcome) {
  const { at, query } = here();
  const { role, status, q: prefix, cursor } = query;
  const counts = watched(withQuery("v1/thread-counts", { role })).data;
  const served = Object.keys(welcome.roles).filter((name) => welcome.roles[name].methods.start);
  const list = pagedList({
    url: withQuery("v1/threads", { role, status, prefix, cursor, limit: PAGE }),
    search: "Start of an id",
    filters: filter("role", "Role", served),
    counts: chips("status", counts),
    tools:
      status === "failed" &&
      welcome.operates &&
      counts?.failed > 0 &&
      resumeAll(role, prefix, counts.failed),
    describe: (thread) => ({
      id: thread.thread_id,
      href: address(["runs", thread.thread_id], { ...query, step: "", before: "" }),
      title: thread.thread_id,
      state: badge(thread.status),
      detail: `${thread.role || "a program"} · ${thread.error || moment(thread.updated)}`,
    }),
    open: at[0],
    empty: "No workflow has run yet. Try covey runs start.",
  });
  const back = address(["runs"], { ...query, step: "", before: "" });
  return withPane(card("Threads", list), at[0], (id) => thread(id, welcome), { back });
}

function resumeAll(role = "", prefix = "", count) {
  async function run() {
    const { resumed, refused, reasons } = await post("v1/failed-threads/resume", { role, prefix });
    const outcome = `Resumed ${plural(resumed, "thread")}.`;
    if (refused)
      throw new Error(`${outcome} ${figure(refused)} could not be. ${Object.values(reasons)[0]}`);
    return outcome;
  }
  const which = `every failed thread${role && ` of ${role}`}${prefix && ` whose id starts with ${prefix}`}`;
  const confirm = `Resume ${which}? There are ${prefix && "up to "}${figure(count)} now.`;
  return row(action("Resume all", "failed threads", run, { confirm }));
}

// The rest is read again only when the summary says that the thread has changed.
export function watchedThread(
  id,
  loadMore,
  { isSame = (a, b) => a.updated === b.updated, key = "" } = {},
) {
  const url = path`v1/threads/${id}`;
  async function load(_, signal) {
    const summary = await get(url, signal);
    if (state.data && isSame(state.data.summary, summary)) return { ...state.data, summary };
    const [inspection, more] = await Promise.all([
      get(`${url}/inspection`, signal),
      loadMore(url, signal),
    ]);
    return { summary, inspection, more };
  }
  const state = watched(`${url}#${key}`, { load, every: 1000 });
  return state;
}

// The run's id names the failure that the user saw, so a second tab's click starts nothing more.
export async function resume({ thread_id: id, updated }) {
  await post(path`v1/threads/${id}/resume`, { run_id: `resume-${updated}` });
}

function thread(id, { roles }) {
  const state = watchedThread(id, (url, signal) => get(`${url}/history?limit=${STEPS}`, signal));
  return loaded(state, ({ summary, inspection, more: history }) => {
    const { role, owner, driver, status, error, signals, updated } = summary;
    const canDraw = roles[role]?.methods.graph;
    const drawing = canDraw && watched(path`v1/roles/${role}/graph`, { every: 30_000 }).data;
    return [
      paneHead(
        id,
        badge(status),
        actionsOn(summary),
        facts(
          ["Role", role],
          ["Owner", owner],
          ["Driver", driver],
          ["Changed", moment(updated)],
          ["Queued runs", summary.runs.length > 1 && summary.runs.length - 1],
          ["Unused signals", signals || ""],
        ),
        problem(error),
        traceback(inspection.traceback),
        questions(id, inspection.pauses),
        summary.waits.filter(({ kind }) => kind !== "pause").map((wait) => waiting(id, wait)),
      ),
      unfinishedStep(inspection),
      steps(id, history, drawing, inspection.failed),
    ];
  });
}

function actionsOn(summary) {
  const { thread_id: id, role, status, interrupts } = summary;
  const url = path`v1/threads/${id}`;
  const isStopped = ["failed", "cancelled", "paused"].includes(status) && !interrupts.length;
  const isOpen = ["running", "waiting", "paused"].includes(status);
  const cancel = async () => `${id} is ${(await post(`${url}/cancel`)).status}.`;
  async function remove() {
    await erase(url);
    location.assign(address(["runs"]));
    return `${id} is deleted.`;
  }
  return [
    role &&
      isStopped &&
      action("Resume", url, () => resume(summary).then(() => `${id} is resumed.`)),
    isOpen &&
      action("Cancel run", url, cancel, { confirm: `Stop ${id}, and withdraw its questions?` }),
    !isOpen &&
      action("Delete", url, remove, {
        confirm: `Erase ${id} and its history? This cannot be undone.`,
      }),
  ];
}

// A question that has been settled stays where it was, and the next comes below it.
function questions(id, open) {
  const seen = kept(`questions ${id}`, () => new Map());
  for (const pause of open) seen.set(pause.id, pause);
  return [...seen.values()].map((pause) => pauseCard(id, pause, open.includes(pause)));
}

function waiting(id, { kind, node, name, until }) {
  const what = {
    sleep: "sleeps",
    retry: "waits to try again",
    signal: ["waits for the signal ", html("b", {}, name)],
  };
  const said = html(
    "p",
    {},
    html("b", {}, node),
    " ",
    what[kind],
    until && `, until ${moment(until)}`,
    ".",
  );
  return html(
    "div",
    { class: "pause", key: `${node} ${kind} ${name}` },
    said,
    kind === "signal" && signalForm(id, name),
  );
}

function signalForm(id, name) {
  const draft = remembered(`signal ${id} ${name}`);
  const { field, read } = anyValue("Value", draft);
  async function run() {
    // The key outlasts a request whose fate is unknown, so sending again cannot signal twice.
    const value = draft.text ? read() : null;
    draft.key ??= randomId();
    const key = `${draft.key}-${draft.edits ?? 0}`;
    const { sent } = await post(path`v1/threads/${id}/signal`, {
      name,
      value,
      idempotency_key: key,
    });
    Object.assign(draft, { key: null, text: "" });
    return sent ? `The signal ${name} is sent.` : `The signal ${name} had been sent already.`;
  }
  const oninput = () => (draft.edits = (draft.edits ?? 0) + 1);
  return form(
    { class: "row", oninput },
    field,
    action("Send signal", `signal ${id} ${name}`, run, { type: "submit", style: "primary" }),
  );
}

const placeOf = ({ path, node, send, step }) =>
  `${[...path, node].join(" › ")}${send ? `, Send ${send}` : ""}, step ${step}`;

function unfinishedStep({ failed, finished, finished_count: count }) {
  const sent = (task) => task.send && facts(["Sent", laidOut(task.argument)]);
  const isInnermost = ({ path, node }) => !failed.some((other) => other.path[path.length] === node);
  const failure = (task) =>
    html(
      "div",
      { class: "failure" },
      html("h3", {}, placeOf(task)),
      problem(task.error),
      sent(task),
      traceback(task.traceback, isInnermost(task)),
    );
  const success = (task) =>
    folded(placeOf(task), [sent(task), facts(["Wrote", laidOut(task.result)])]);
  return [
    failed.length > 0 && card("Where it failed", failed.map(failure)),
    count > 0 &&
      card(
        "Finished in this step",
        note("These will not run again."),
        finished.map(success),
        count > finished.length && note(`and ${figure(count - finished.length)} more`),
      ),
  ];
}

const checkpointOf = (snapshot) => snapshot.config.configurable.checkpoint_id;

function steps(id, latest, drawing, failed) {
  const { step: chosen, before } = here().query;
  const earlier =
    before &&
    watched(withQuery(path`v1/threads/${id}/history`, { before, limit: STEPS }), { every: 60_000 });
  const history = before ? (earlier.data ?? []) : latest;
  const pinned =
    chosen &&
    watched(withQuery(path`v1/threads/${id}/state`, { checkpoint: chosen }), { every: 60_000 });
  const at =
    pinned?.data ?? history.find((snapshot) => checkpointOf(snapshot) === chosen) ?? history[0];
  if (!at)
    return card(
      "State",
      earlier ? loaded(earlier, () => null) : note("No step has been stored yet."),
    );

  const isNow = checkpointOf(at) === checkpointOf(latest[0] ?? at);
  const broken = new Set(isNow ? failed.map(({ path, node }) => path[0] ?? node) : []);
  const ran = new Set(
    [at, ...history]
      .filter(({ metadata }) => metadata.step <= at.metadata.step)
      .flatMap(({ metadata }) => metadata.nodes),
  );
  const stateOf = (node) =>
    broken.has(node) ? "failed" : at.next.includes(node) ? "next" : ran.has(node) ? "ran" : "";

  function step(snapshot) {
    const [checkpoint, { step, nodes, source, duration: took }] = [
      checkpointOf(snapshot),
      snapshot.metadata,
    ];
    const href = varied({ step: snapshot === latest[0] ? "" : checkpoint });
    return html(
      "a",
      { key: checkpoint, class: "item", href, "aria-current": checkpoint === checkpointOf(at) },
      html("b", {}, nodes.map(nameOf).join(", ") || source),
      html("small", {}, `step ${step}${took ? ` · ${duration(took)}` : ""}`),
    );
  }
  const pager = html(
    "div",
    { class: "pager" },
    before && link(varied({ before: "", step: "" }), "Latest steps"),
    history.at(-1)?.parent_config &&
      link(varied({ before: checkpointOf(history.at(-1)), step: "" }), "Earlier steps"),
  );
  return card(
    "State at each step",
    drawing && [
      graph(drawing.nodes, drawing.edges, { nameOf, stateOf }),
      html(
        "div",
        { class: "legend" },
        badge("ran"),
        badge("next"),
        broken.size > 0 && badge("failed"),
      ),
    ],
    html(
      "div",
      { class: "history" },
      html("div", { class: "steps" }, history.map(step), pager),
      html("div", { class: "state" }, withJson(at.values)),
    ),
  );
}
