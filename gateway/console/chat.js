// A conversation with a role. Its thread is in the address, so a reload brings it back.

import { follow, get, path, post } from "./api.js";
import { block } from "./blocks.js";
import {
  badge,
  button,
  card,
  choice,
  clip,
  code,
  form,
  go,
  html,
  note,
  problem,
  route,
  show,
} from "./dom.js";
import { inWords, pauseForm } from "./pauses.js";

export async function chat(root, { signal, roles, at: [asked, known] }) {
  const able = Object.keys(roles).filter(
    (name) => roles[name].methods.ask || roles[name].methods.chat,
  );
  if (!able.length) {
    return show(
      root,
      card(
        "Chat",
        note("No role here can chat. Add a model agent, a supervisor, or an ask handler."),
      ),
    );
  }
  const role = able.includes(asked) ? asked : able[0];
  const thread = known || `chat-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  const threadUrl = path`v1/threads/${thread}`;

  const log = html("div", { class: "log", "data-hint": `Ask ${role} something.` });
  const text = html("textarea", {
    rows: 1,
    placeholder: `Message ${role}`,
    "aria-label": "Message",
  });
  const send = html("button", { class: "primary" }, "Send");
  const stop = button("Stop", () => post(`${threadUrl}/cancel`));
  const composer = form({ class: "row" }, submit, text, send, stop);
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  });
  const heading = [
    choice("Role", able, role, (other) => go("chat", other)),
    button("New chat", () => go("chat", role)),
  ];
  show(root, card(heading, log, composer));
  setBusy(false);
  text.focus();

  function setBusy(busy) {
    send.disabled = busy;
    stop.hidden = !(busy && roles[role].methods.start);
  }

  function begin(question) {
    const turn = new Turn((id, answer) =>
      hear(path`v1/chat/${role}`, begin(inWords(answer)), { thread, answers: { [id]: answer } }),
    );
    log.querySelectorAll(".pause").forEach((pause) => pause.remove());
    log.append(question && html("div", { class: "said" }, question), turn.element);
    log.scrollTop = log.scrollHeight;
    return turn;
  }

  async function hear(url, turn, body) {
    function handle(name, data) {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
      turn.apply(name, data);
      if (atEnd) log.scrollTop = log.scrollHeight;
    }
    setBusy(true);
    await follow(url, signal, handle, body).catch((error) => turn.fail(error));
    setBusy(false);
  }

  function submit() {
    const question = text.value.trim();
    if (!question || send.disabled) return;
    text.value = "";
    if (roles[role].methods.start) history.replaceState(null, "", route("chat", role, thread));
    hear(path`v1/chat/${role}`, begin(question), { text: question, thread });
  }

  if (!known) return;
  const [summary, { values }] = await Promise.all([
    get(threadUrl, signal),
    get(`${threadUrl}/state`, signal),
  ]);
  for (const { text: question, reply } of values.turns ?? []) begin(question).reply(reply);
  const pending = () => begin(values.ask?.text ?? "");
  if (summary.runs.length) await hear(threadUrl + path`/runs/${summary.runs[0]}/events`, pending());
  else if (summary.interrupts.length) pending().ask(summary.interrupts);
}

// One answer as it forms. An event that is repeated after a failover replaces its earlier self.
class Turn {
  #trace = html("div", { class: "trace" });
  #text = html("p", { class: "text" });
  #blocks = html("div");
  #ending = html("div", { class: "waiting" });
  #shown = new Map();
  #messages = new Map();
  #answer;
  element = html("div", { class: "turn" }, this.#trace, this.#text, this.#blocks, this.#ending);

  constructor(answer) {
    this.#answer = answer;
  }

  apply(name, event) {
    const { id, agent, parent } = event;
    const key = `${agent} ${id}`;
    if (name === "token") this.#write(key, event);
    else if (name === "handoff")
      this.#step(`handoff ${key}`, event, `asks ${event.to}: ${event.task}`, event.task);
    else if (name === "tool_call")
      this.#step(`call ${key}`, event, `calls ${event.name}`, event.arguments);
    else if (name === "tool_result")
      this.#step(
        `result ${key}`,
        event,
        `${event.failed ? "has an error" : "hears"} from ${event.name}`,
        event.result,
      );
    else if (name === "block") this.#block(event.block);
    else if (name === "reply" && !parent) this.reply(event.reply);
    else if (name === "end") this.#end(event.data);
  }

  reply({ text, blocks, output, status, reason }) {
    this.#text.textContent = text;
    blocks.forEach((data) => this.#block(data));
    this.#finish(
      output != null && code(output),
      status === "stopped" && note(`It stopped early: ${reason}`),
    );
  }

  ask(pauses) {
    this.#finish(
      pauses.map((pause) => pauseForm(pause, (answer) => this.#answer(pause.id, answer))),
    );
  }

  fail(error) {
    this.#finish(problem(error));
  }

  #end({ status, error, interrupts }) {
    if (error) this.fail(new Error(`${error.type}: ${error.message}`));
    else if (status === "paused") this.ask(interrupts);
    else if (status === "cancelled") this.#finish(note("Stopped."));
    this.#ending.className = "";
  }

  #finish(...shown) {
    show(this.#ending, shown).className = "";
  }

  #write(key, event) {
    const letters = this.#messages.get(key) ?? []; // `at` counts code points, as Python does
    letters.length = Math.min(letters.length, event.at);
    for (const letter of event.text) letters.push(letter);
    this.#messages.set(key, letters);
    const text = letters.join("");
    if (event.parent) this.#step(`text ${key}`, event, `says: ${text}`, text);
    else this.#text.textContent = text;
  }

  #step(key, { agent, parent, attempt }, summary, detail) {
    if (!this.#shown.has(key))
      this.#shown.set(key, this.#trace.appendChild(html("details", { class: parent && "nested" })));
    const title = [
      html("b", {}, agent),
      ` ${clip(summary, 200)}`,
      attempt > 1 && badge("suspect", `attempt ${attempt}`),
    ];
    show(
      this.#shown.get(key),
      html("summary", {}, title),
      typeof detail === "string" ? html("pre", {}, detail) : code(detail),
    );
  }

  // A block comes when it is made, and again in the reply.
  #block(data) {
    const key = JSON.stringify(data);
    if (!this.#shown.has(key)) this.#shown.set(key, this.#blocks.appendChild(block(data)));
  }
}
