// Conversations with a role. The role and the thread are in the address, so neither ever changes
// unasked, and a reload brings them back.

import { action, perform } from "./actions.js";
import { address, here, within, withQuery } from "./address.js";
import { passingConversation, storedConversation } from "./conversation.js";
import { html } from "./dom.js";
import { duration, moment, randomId } from "./format.js";
import { chips, PAGE, pagedList, withPane } from "./list.js";
import { kept, remembered, watched } from "./live.js";
import { badge, bound, button, card, choice, form, loaded, note, problem, row } from "./parts.js";
import { spent, turnOf } from "./transcript.js";
import { totalOf } from "./turns.js";

const MOST_ATTACHED = 10 * 2 ** 20; // bytes
const SLOW_AFTER = 3; // seconds

export const chatRoles = ({ roles }) => Object.keys(roles).filter((name) => roles[name].chats);

export function chat(welcome) {
  const [role, open] = here().at;
  const able = chatRoles(welcome);
  if (!role) {
    if (!able.length)
      return card(
        "Chat",
        note("No role here can chat. Add a model agent, a supervisor, or an ask handler."),
      );
    return loaded(watched("v1/supervisors"), (supervisors) => {
      location.replace(
        address(["chat", supervisors.find((name) => able.includes(name)) ?? able[0]]),
      );
    });
  }
  const known = welcome.roles[role];
  const heading = [
    choice("Role", able, role, (other) => location.assign(address(["chat", other]))),
    html(
      "a",
      { href: within(role, `chat-${kept(`next chat after ${open}`, randomId)}`) },
      "New chat",
    ),
  ];
  const list = card(
    heading,
    known?.keeps_threads ? conversations(role, open) : note(`${role} keeps no conversations.`),
  );
  const thread = open || `chat-${kept(`new chat ${role}`, randomId)}`;
  const pane = () => conversation(role, thread, welcome);
  return withPane(list, open, pane, {
    otherwise: !open && pane(),
    back: within(role),
    key: thread,
  });
}

function conversations(role, open) {
  const { status, q: prefix, cursor } = here().query;
  return pagedList({
    url: withQuery("v1/conversations", { role, status, prefix, cursor, limit: PAGE }),
    every: 4000,
    search: "Start of an id",
    counts: chips("status", watched(withQuery("v1/thread-counts", { role }), { every: 4000 }).data),
    describe: ({ thread_id: id, title, status, updated }) => ({
      id,
      href: within(role, id),
      title: title || id,
      state: status !== "done" && badge(status),
      detail: `${moment(updated)} · ${id}`,
    }),
    open,
    empty: "There are no conversations yet.",
  });
}

function conversation(role, thread, { roles, keep_alive: keepAlive }) {
  const known = roles[role];
  const source = known?.keeps_threads === false ? passingConversation : storedConversation;
  const talk = source(role, thread, 2 * keepAlive + 1);
  const { turns, open, retry } = talk;
  const ending = [
    talk.isBusy && progress(talk.live, role, known?.ready),
    retry && row(action("Retry", thread, retry)),
  ];
  const drawn = turns.map((turn, at) =>
    turnOf(turn, `${thread} ${at}`, { thread, ...(at === turns.length - 1 && { open, ending }) }),
  );
  const inAll = turns.length > 1 && spent(totalOf(turns.map(({ usage }) => usage)));

  // The log follows its end, unless the user has scrolled away from there.
  const scroll = kept(`scroll ${thread}`, () => ({ isAtEnd: true, top: 0 }));
  function followEnd(log) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    scroll.isAtEnd = isAtEnd || (scroll.isAtEnd && log.scrollTop >= scroll.top);
    if (scroll.isAtEnd) log.scrollTop = log.scrollHeight;
    scroll.top = log.scrollTop;
  }
  return html(
    "section",
    { class: "card talk" },
    html(
      "div",
      { class: "log", role: "log", "aria-label": "Conversation", tabindex: 0, drawn: followEnd },
      drawn,
      !turns.length && (talk.isBusy ? ending : note(`Ask ${role} something.`)),
    ),
    problem(talk.error?.status && talk.error.message),
    known?.asleep
      ? note(`${role} is asleep. A question wakes it.`)
      : !known?.ready && !talk.isBusy && problem(`${role} has no replica that is ready.`),
    composer(role, thread, talk, () => (scroll.isAtEnd = true)),
    html("small", { class: "cost" }, inAll && `In all: ${inAll}`),
  );
}

// What the answer is waiting for, and for how long.
function progress(live, role, isReady) {
  const { type, model, reason, seconds, fallback } = live?.latest ?? {};
  const quiet = live ? (Date.now() - live.heard) / 1000 : 0;
  const reasons = {
    wait: () =>
      `Waiting for the rate limit of ${model}${seconds ? `, about ${duration(seconds)}` : ""}.`,
    retry: () =>
      `${model} failed: ${reason} ${fallback ? `Asking ${fallback}.` : `Trying again in ${duration(seconds)}.`}`,
    tool_call: () => `Waiting for ${live.latest.name}.`,
    handoff: () => `Waiting for ${live.latest.to}.`,
  };
  const what = isReady ? (reasons[type]?.() ?? "Working…") : `Waiting for a replica of ${role}.`;
  const silence = quiet > SLOW_AFTER && ` Nothing has come for ${duration(Math.floor(quiet))}.`;
  return html("p", { class: "note waiting" }, what, html("span", { "aria-hidden": true }, silence));
}

function composer(role, thread, talk, onSend) {
  const draft = remembered(`draft ${role} ${here().at[1] ?? ""}`, { files: [] });
  function onsubmit(event) {
    event.preventDefault();
    const text = draft.text?.trim();
    if (!text || talk.isBusy) return;
    talk.ask({ text, attachments: draft.files });
    Object.assign(draft, { text: "", files: [] });
    if (!here().at[1]) location.replace(within(role, thread));
    onSend();
  }
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  const attach = ({ target }) =>
    perform("attaching", async () => {
      const files = [...target.files];
      target.value = "";
      const size =
        files.reduce((sum, file) => sum + file.size, 0) +
        draft.files.reduce((sum, { data }) => sum + 0.75 * data.length, 0);
      if (size > MOST_ATTACHED)
        throw new Error("A question takes 10 MiB of attachments. Choose smaller files.");
      draft.files = [...draft.files, ...(await Promise.all(files.map(attachmentOf)))];
    });
  const detach = (file) =>
    button(
      `Remove ${file.name}`,
      () => (draft.files = draft.files.filter((other) => other !== file)),
    );
  const field = {
    rows: 1,
    placeholder: `Message ${role}`,
    "aria-label": "Message",
    onkeydown,
    ...bound(draft, "text"),
  };
  return form(
    { onsubmit },
    draft.files.length > 0 && row(draft.files.map(detach)),
    row(
      html("textarea", {
        ...field,
        drawn: (element, isNew) => isNew && element.focus({ preventScroll: true }),
      }),
      html(
        "label",
        { class: "upload" },
        "Attach",
        html("input", { type: "file", multiple: true, onchange: attach }),
      ),
      talk.stop && action("Stop", thread, talk.stop),
      html("button", { class: "primary", disabled: talk.isBusy }, "Send"),
    ),
  );
}

const attachmentOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () =>
      resolve({ name: file.name, data: reader.result.split("base64,")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
