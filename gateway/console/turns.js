// A conversation's events, gathered into turns. Nothing here touches the page.

// One question and all that came of it. An event that is repeated replaces its earlier self.
export class Turn {
  entries = new Map();

  constructor(question) {
    this.question = question;
  }

  add(event) {
    const key = `${event.type} ${event.agent} ${event.id ?? this.entries.size}`;
    if (event.type !== "token") return void this.entries.set(key, event);
    const earlier = this.entries.get(key) ?? { text: "", letters: 0 };
    // `at` counts code points, as Python does.
    const start =
      event.at === earlier.letters ? earlier.text : [...earlier.text].slice(0, event.at).join("");
    const letters = event.at + [...event.text].length;
    this.entries.set(key, { ...event, at: 0, text: start + event.text, letters });
  }

  all(type) {
    return [...this.entries.values()].filter((entry) => entry.type === type);
  }

  get reply() {
    return this.all("reply").findLast(({ parent, reply }) => !parent && reply.status !== "paused")
      ?.reply;
  }

  // { tokens, cost }, where the cost is null if a price is unknown.
  get usage() {
    const stated = Object.values(this.reply?.usage ?? {});
    return totalOf(
      (stated.length ? stated : this.all("usage").map(({ usage }) => usage)).map((usage) => ({
        tokens: usage.input_tokens + usage.output_tokens,
        cost: usage.requests ? usage.cost : 0,
      })),
    );
  }
}

export const totalOf = (usages) => ({
  tokens: usages.reduce((sum, { tokens }) => sum + tokens, 0),
  cost: usages.some(({ cost }) => cost === null)
    ? null
    : usages.reduce((sum, { cost }) => sum + cost, 0),
});

export function turnsOf(transcript) {
  const turns = [];
  for (const entry of transcript) {
    if (entry.type === "question") turns.push(new Turn(entry));
    else (turns.at(-1) ?? (turns[0] = new Turn(null))).add(entry);
  }
  return turns;
}
