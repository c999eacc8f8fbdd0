// Threads: each with its graph, its state at every step, and its pauses.

import { get, path, post, watch } from "./api.js";
import {
  badge,
  button,
  card,
  choice,
  code,
  figure,
  html,
  listItem,
  moment,
  note,
  route,
  show,
} from "./dom.js";
import { graph } from "./graph.js";
import { pauseForm } from "./pauses.js";

const PAGE = 20;
const STATUSES = ["all", "running", "waiting", "paused", "failed", "done", "cancelled"];
const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);

let wanted = "all"; // it outlasts the view, which starts afresh for each thread

export function runs(root, { signal, roles, at: [open] }) {
  const [list, detail] = [html("div"), html("div", { class: "detail" })];
  const filter = choice("Status", STATUSES, wanted, (chosen) => {
    wanted = chosen;
    refresh();
  });
  show(root, card(["Threads", filter], list), detail);
  const refresh = watch(
    signal,
    () => get(`v1/threads?status=${wanted === "all" ? "" : wanted}`, signal),
    (threads) => {
      if (!open && threads.length) return location.replace(route("runs", threads[0].thread_id));
      const item = ({ thread_id: id, role, status, updated }) =>
        listItem(
          route("runs", id),
          id === open,
          id,
          badge(status),
          `${role || "a program"} · ${moment(updated)}`,
        );
      show(list, threads.length ? threads.map(item) : note("There are none."));
    },
  );
  if (open) return thread(detail, open, roles, signal);
}

async function thread(root, id, roles, signal) {
  const url = path`v1/threads/${id}`;
  const [head, asking, picture] = [html("div"), html("div"), html("div")];
  const [steps, state] = [html("div", { class: "steps" }), html("div", { class: "state" })];
  show(
    root,
    card("", head, asking, picture),
    card("State at each step", html("div", { class: "history" }, steps, state)),
  );
  let [drawing, history, chosen, asked] = [null, [], null, ""];

  const checkpointOf = (snapshot) => snapshot.config.configurable.checkpoint_id;
  const resume = (body) => post(`${url}/resume`, body).then(refresh);

  function drawSteps() {
    const at = history.find((snapshot) => checkpointOf(snapshot) === chosen) ?? history[0];
    if (!at) return show(state, note("No step has been stored yet."));
    show(
      steps,
      history.map((snapshot) => step(snapshot, snapshot === at)),
      history.at(-1).parent_config && button("Earlier steps", earlier),
    );
    show(state, code(at.values));
    if (!drawing) return;
    const ran = new Set(history.slice(history.indexOf(at)).flatMap((step) => step.metadata.nodes));
    const stateOf = (node) => (at.next.includes(node) ? "next" : ran.has(node) ? "ran" : "");
    show(
      picture,
      graph(drawing.nodes, drawing.edges, { nameOf: (node) => ENDS.get(node) ?? node, stateOf }),
      html(
        "div",
        { class: "legend" },
        badge("done", `ran by step ${at.metadata.step}`),
        at.next.length > 0 && badge("running", "next"),
      ),
    );
  }

  function step(snapshot, isOpen) {
    const { step: number, nodes, source, duration } = snapshot.metadata;
    function onclick() {
      chosen = snapshot === history[0] ? null : checkpointOf(snapshot);
      drawSteps();
    }
    const title = nodes.map((node) => ENDS.get(node) ?? node).join(", ") || source;
    const detail = `step ${number}${duration ? ` · ${figure(1000 * duration)} ms` : ""}`;
    return html(
      "button",
      { class: "item", "aria-current": isOpen, onclick },
      html("b", {}, title),
      html("small", {}, detail),
    );
  }

  async function earlier() {
    history = [
      ...history,
      ...(await get(`${url}/history?limit=${PAGE}&before=${checkpointOf(history.at(-1))}`)),
    ];
    drawSteps();
  }

  function drawHead({ role, owner, status, error, interrupts, driver }) {
    const facts = [
      role && `role ${role}`,
      owner && `owned by ${owner}`,
      driver && `driven by ${driver}`,
    ];
    const stopped = ["failed", "cancelled", "paused"].includes(status) && !interrupts.length;
    show(
      head,
      html(
        "h2",
        {},
        html("span", {}, id, badge(status)),
        role && stopped && button("Resume", () => resume({})),
        ["running", "waiting", "paused"].includes(status) &&
          button("Cancel", () => post(`${url}/cancel`).then(refresh)),
      ),
      note(facts.filter(Boolean).join(" · ")),
      error && html("p", { class: "problem" }, error),
    );
    const open = interrupts.map((pause) => pause.id).join();
    if (open !== asked)
      show(
        asking,
        interrupts.map((p) => pauseForm(p, (answer) => resume({ answer, pause: p.id }))),
      );
    asked = open;
  }

  let summary;
  async function load() {
    const latest = await get(url, signal);
    if (!drawing && roles[latest.role]?.ready && roles[latest.role].methods.graph) {
      drawing = await get(path`v1/roles/${latest.role}/graph`, signal);
    }
    if (latest.updated !== summary?.updated)
      history = await get(`${url}/history?limit=${PAGE}`, signal);
    return (summary = latest);
  }

  const refresh = watch(
    signal,
    load,
    (latest) => {
      drawHead(latest);
      drawSteps();
    },
    1000,
  );
}
