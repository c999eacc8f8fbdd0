// Queues, dead letters and the latest tasks.

import { get, path, post, watch } from "./api.js";
import { badge, button, card, choice, figure, html, moment, note, show, table } from "./dom.js";

const SHOWN = 50;
const STATES = ["all", "queued", "delayed", "running", "done", "cancelled"];

export function tasks(root, { signal }) {
  const [queues, dead, latest] = ["queues", "dead-letters", "latest"].map((id) =>
    html("div", { id }),
  );
  let state = "all";
  const filter = choice("State", STATES, state, (chosen) => {
    state = chosen;
    refresh();
  });
  show(
    root,
    card("Queues", queues),
    card("Dead letters", dead),
    card(["Latest tasks", filter], latest),
  );

  const act = (label, url) => button(label, () => post(url).then(refresh));
  const list = (state) =>
    get(`v1/tasks?limit=${SHOWN}${state === "all" ? "" : `&state=${state}`}`, signal);
  const handler = ({ role, method }) => `${role}.${method}`;
  const fill = (element, headings, rows, none) =>
    show(element, rows.length ? table(headings, rows) : note(none));

  const queueRow = (queue) => [
    [handler(queue), queue.paused && badge("paused")],
    ...[queue.workers, queue.queued, queue.delayed, queue.running, queue.failed].map(figure),
    queue.queued ? `${figure(queue.oldest_age)} s` : "",
    queue.failed > 0 && act("Retry all", path`v1/queues/${queue.role}/${queue.method}/retry`),
  ];
  const deadRow = (task) => [
    task.id,
    handler(task),
    html("span", { class: "problem" }, task.error),
    task.attempts,
    moment(task.finished),
    act("Retry", path`v1/tasks/${task.id}/retry`),
  ];
  const taskRow = (task) => [
    task.id,
    handler(task),
    badge(task.state),
    task.member,
    task.attempts,
    moment(task.submitted),
    !task.finished && act("Cancel", path`v1/tasks/${task.id}/cancel`),
  ];

  async function load() {
    const counted = await get("v1/queues", signal);
    const anyDead = counted.some((queue) => queue.failed);
    return [counted, anyDead ? await list("failed") : [], counted.length ? await list(state) : []];
  }

  const refresh = watch(signal, load, ([counted, failed, recent]) => {
    const counts = [">Workers", ">Queued", ">Delayed", ">Running", ">Dead letters", ">Longest wait"];
    fill(
      queues,
      ["Handler", ...counts, ">"],
      counted.map(queueRow),
      "No task has been submitted. Try covey submit.",
    );
    fill(
      dead,
      ["Task", "Handler", "Last error", ">Attempts", ">Failed at", ">"],
      failed.map(deadRow),
      "There are none.",
    );
    const headings = ["Task", "Handler", "State", "Member", ">Attempts", ">Submitted", ">"];
    fill(latest, headings, recent.map(taskRow), "There are none.");
  });
}
