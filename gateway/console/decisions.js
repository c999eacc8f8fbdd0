// Votes, round by round.

import { action } from "./actions.js";
import { here, withQuery } from "./address.js";
import { path, post } from "./api.js";
import { html } from "./dom.js";
import { figure, moment, percent, plural } from "./format.js";
import { filter, PAGE, pagedList, paneHead, withPane } from "./list.js";
import { remembered, watched } from "./live.js";
import { badge, bound, card, facts, form, loaded, note, row, table, total } from "./parts.js";
import { spent } from "./transcript.js";

export function decisions() {
  const { at, query } = here();
  const { topic, q: text, cursor } = query;
  const count = watched(withQuery("v1/decision-count", { topic }), { every: 5000 }).data;
  const list = pagedList({
    url: withQuery("v1/decisions", { topic, text, cursor, limit: PAGE }),
    search: "An id, or words",
    filters: filter(
      "topic",
      "Topic",
      watched("v1/topics", { every: 10_000 }).data?.toReversed() ?? [],
    ),
    counts: note(count === undefined ? "Counting…" : plural(count, "decision")),
    describe: ({ id, question, outcome, answer, support, time }) => ({
      id,
      title: question.text,
      state: badge(outcome),
      detail: [
        answer ? `${answer} (${percent(support)})` : "no answer",
        question.topic,
        id,
        moment(time),
      ]
        .filter(Boolean)
        .join(" · "),
    }),
    open: at[0],
    empty: "No vote has been held yet.",
  });
  const pane = (id) =>
    loaded(watched(path`v1/decisions/${id}`), (decision) => [
      verdict(decision),
      decision.rounds.map((_, index) => round(decision, index)),
      credibility(topicOf(decision)),
    ]);
  return withPane(card("Decisions", list), at[0], pane);
}

const topicOf = ({ question }) => question.topic ?? "general";

// How sure the answer's voters said they were at the end, if any of them said.
function confidenceIn({ rounds, answer }) {
  const said = Object.values(rounds.at(-1)?.ballots ?? {})
    .filter(({ choice, confidence }) => choice === answer && confidence != null)
    .map(({ confidence }) => confidence);
  const mean = said.reduce((sum, one) => sum + one, 0) / said.length;
  return said.length > 0 && total(percent(mean), "its voters' mean confidence");
}

function verdict(decision) {
  const { id, time, question, outcome, ending, answer, support, certainty, truth, unasked, usage } =
    decision;
  return paneHead(
    question.text,
    badge(outcome),
    null,
    html(
      "div",
      { class: "totals" },
      total(answer ?? "none", "answer"),
      total(percent(support), "behind it at the end"),
      total(percent(certainty), "before hearing others"),
      confidenceIn(decision),
      total(ending, "how it ended"),
      truth !== null && total(truth, "confirmed as true"),
    ),
    facts(
      ["Id", id],
      ["Topic", topicOf(decision)],
      ["Decided", moment(time)],
      ["Used", spent({ tokens: usage.input_tokens + usage.output_tokens, cost: usage.cost })],
    ),
    unasked.length > 0 &&
      note(`Not asked, since they could not have changed it: ${unasked.join(", ")}`),
    truth === null && truthForm(decision),
  );
}

function truthForm({ id, question: { options } }) {
  const draft = remembered(`truth ${id}`);
  function confirming(label, truth, type) {
    const run = async () =>
      `Confirmed: ${(await post(path`v1/decisions/${id}/confirm`, { truth })).truth}.`;
    const confirm = `Is "${truth}" the true answer? Credibility is learned from it, and that cannot be undone.`;
    return action(label, `decision ${id}`, run, { confirm, agree: "Confirm", type });
  }
  if (options)
    return row(
      "The true answer:",
      options.map((option) => confirming(option, option)),
    );
  const field = { "aria-label": "The true answer", placeholder: "The true answer", required: true };
  return form(
    { class: "row" },
    html("input", { ...field, ...bound(draft, "text") }),
    confirming("Confirm", draft.text, "submit"),
  );
}

function round({ rounds, weights, answer }, index) {
  const { ballots, missed, shares } = rounds[index];
  const bar = ([choice, share]) => [
    html("span", {}, choice),
    html(
      "div",
      {},
      html("i", { class: choice === answer && "leads", style: `width: ${percent(share)}` }),
    ),
    html("span", {}, percent(share)),
  ];
  // A voter who misses a later round still has its earlier ballot counted.
  function voterRow(voter) {
    const { choice, confidence, reason, author } = ballots[voter] ?? {};
    const before = rounds[index - 1]?.ballots[voter]?.choice ?? choice;
    const isAbsent = Object.hasOwn(missed, voter);
    return [
      voter,
      voter,
      percent(weights[voter]),
      [
        choice,
        before !== choice && badge("changed", `was ${before}`),
        isAbsent && badge("failed", choice ? "absent, vote stands" : "absent"),
      ],
      confidence != null && percent(confidence),
      isAbsent
        ? missed[voter]
        : [reason, reason && author !== voter && html("small", {}, ` (from ${author})`)],
    ];
  }
  return card(
    `Round ${index + 1}`,
    html(
      "div",
      { class: "shares" },
      Object.entries(shares)
        .sort((a, b) => b[1] - a[1])
        .map(bar),
    ),
    table(
      ["Voter", ">Weight", "Choice", ">Confidence", "Reason"],
      Object.keys({ ...ballots, ...missed }).map(voterRow),
    ),
  );
}

function credibility(topic) {
  const standing = ({ voter, weight, accuracy, evidence }) => [
    voter,
    voter,
    percent(weight),
    percent(accuracy),
    figure(evidence),
  ];
  return card(
    `Credibility on ${topic}, now`,
    loaded(watched(path`v1/topics/${topic}/credibility`, { every: 5000 }), (standings) =>
      standings.length
        ? table(["Voter", ">Weight", ">Accuracy", ">Evidence"], standings.map(standing))
        : note("Nothing has been learned yet."),
    ),
  );
}
