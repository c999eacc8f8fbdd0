// Queues and tasks.

import { action } from "./actions.js";
import { address, here, withQuery } from "./address.js";
import { path, post } from "./api.js";
import { duration, figure, moment, plural } from "./format.js";
import { chips, filter, PAGE, pagedList, paneHead, withPane } from "./list.js";
import { watched } from "./live.js";
import { badge, card, facts, link, loaded, note, problem, table } from "./parts.js";
import { traceback, withJson } from "./values.js";

// Open tasks are listed in the order that they will be taken.
const OPEN = ["queued", "delayed", "running"];
const UNCOUNTED = Object.fromEntries(
  [...OPEN, "done", "failed", "cancelled"].map((state) => [state]),
);

const handlerOf = ({ role, method }) => `${role}.${method}`;

export function tasks({ roles }) {
  const { at, query } = here();
  const { role, state, q: prefix, cursor } = query;
  const queues = watched("v1/queues");
  const all = queues.data ?? [];
  const order = OPEN.includes(state) ? "oldest" : "changed";
  const list = pagedList({
    url: withQuery("v1/tasks", { role, state, prefix, order, cursor, limit: PAGE }),
    search: "Start of an id",
    filters: filter("role", "Role", [...new Set(all.map((queue) => queue.role))]),
    counts: chips("state", watched(withQuery("v1/task-counts", { role })).data ?? UNCOUNTED),
    describe: (task) => ({
      id: task.id,
      title: task.id,
      state: badge(task.state),
      detail: `${handlerOf(task)} · ${(task.state !== "done" && task.error) || moment(task.submitted)}`,
    }),
    open: at[0],
    empty: "No task has been submitted. Try covey submit.",
  });
  return withPane(card("Tasks", list), at[0], task, {
    otherwise: card(
      "Queues",
      loaded(queues, (found) => queueTable(found, roles)),
    ),
  });
}

function queueTable(queues, roles) {
  function retryAll({ role, method, failed }) {
    const url = path`v1/queues/${role}/${method}/retry`;
    const run = async () => `Queued ${plural((await post(url)).tasks, "task")} again.`;
    const confirm = `Run every dead letter of ${role}.${method} again? There are ${figure(failed)} now.`;
    return action("Retry all", url, run, { confirm });
  }
  const queueRow = (queue) => [
    handlerOf(queue),
    [
      handlerOf(queue),
      queue.paused && badge("paused"),
      roles[queue.role]?.asleep && badge("asleep"),
    ],
    ...[queue.workers, queue.queued, queue.delayed, queue.running].map(figure),
    queue.queued > 0 && duration(queue.oldest_age),
    queue.failed > 0 && [
      link(address(["tasks"], { role: queue.role, state: "failed" }), figure(queue.failed)),
      retryAll(queue),
    ],
  ];
  const counts = [">Workers", ">Queued", ">Delayed", ">Running", ">Longest wait", ">Dead letters"];
  return queues.length
    ? table(["Handler", ...counts], queues.map(queueRow))
    : note("There are none.");
}

function task(id) {
  const url = path`v1/tasks/${id}`;
  const change = (verb, done, otherwise) => async () => {
    if (!(await post(`${url}/${verb}`)).tasks) throw new Error(`${id} ${otherwise}`);
    return `${id} ${done}`;
  };
  const cancel = change(
    "cancel",
    "is cancelled.",
    "had already finished, so it was not cancelled.",
  );
  const retry = change("retry", "is queued again.", "is no longer a dead letter.");
  return loaded(watched(`${url}/details`), ({ status, payload, result }) => [
    paneHead(
      id,
      badge(status.state),
      [
        status.state === "failed" && action("Retry", url, retry),
        !status.finished &&
          action("Cancel task", url, cancel, {
            confirm: `Cancel the task ${id}? This cannot be undone.`,
          }),
      ],
      facts(
        ["Handler", handlerOf(status)],
        ["Member", status.member],
        ["Tenant", status.tenant],
        ["Priority", status.priority || ""],
        ["Submitted", moment(status.submitted)],
        ["Due", status.state === "delayed" && moment(status.due)],
        ["Finished", status.finished && moment(status.finished)],
        ["Attempts", status.attempts],
      ),
    ),
    status.state === "done" && card("Result", withJson(result)),
    card(
      "Payload",
      ["done", "cancelled"].includes(status.state)
        ? note(`A payload is erased once its task is ${status.state}.`)
        : withJson(payload),
    ),
    status.history.length > 0 &&
      card("Attempts, latest first", status.history.map(attempt).reverse()),
  ]);
}

function attempt({ member, started, ended, failure, crashed }, index, all) {
  return [
    note(
      `${moment(started)} on ${member}, for ${duration(ended - started)}`,
      crashed && badge("failed", "crashed"),
    ),
    failure && [
      problem(`${failure.type}: ${failure.message}`),
      traceback(failure.traceback, index === all.length - 1),
    ],
  ];
}
