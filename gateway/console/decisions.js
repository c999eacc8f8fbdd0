// Votes, round by round.

import { get, path, watch } from "./api.js";
import {
  badge,
  card,
  html,
  listItem,
  moment,
  note,
  percent,
  route,
  show,
  table,
  total,
} from "./dom.js";

export function decisions(root, { signal, at: [open] }) {
  const [list, detail] = [html("div"), html("div", { class: "detail" })];
  show(root, card("Decisions", list), detail);

  async function load() {
    const latest = await get("v1/decisions?limit=50", signal);
    return [latest, open ? await get(path`v1/decisions/${open}`, signal) : latest[0]];
  }

  watch(signal, load, ([latest, shown]) => {
    const item = ({ id, question, outcome, answer, time }) =>
      listItem(
        route("decisions", id),
        id === shown.id,
        question.text,
        badge(outcome),
        `${answer ?? "no answer"} · ${moment(time)}`,
      );
    show(list, latest.length ? latest.map(item) : note("No vote has been held yet."));
    show(detail, shown && [verdict(shown), shown.rounds.map((_, index) => round(shown, index))]);
  });
}

function verdict({ question, outcome, ending, answer, support, certainty, truth, unasked }) {
  return card(
    html("span", {}, question.text, badge(outcome)),
    html(
      "div",
      { class: "totals" },
      total(answer ?? "none", "answer"),
      total(percent(support), "behind it at the end"),
      total(percent(certainty), "before hearing others"),
      total(ending, "how it ended"),
      truth !== null && total(truth, "confirmed as true"),
    ),
    unasked.length > 0 &&
      note(`Not asked, since they could not have changed it: ${unasked.join(", ")}`),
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
  const row = ({ voter, choice, reason, author }) => {
    const before = rounds[index - 1]?.ballots[voter]?.choice ?? choice;
    const source = reason && author !== voter && html("small", {}, ` (from ${author})`);
    return [
      voter,
      percent(weights[voter]),
      [choice, before !== choice && badge("changed", `was ${before}`)],
      [reason, source],
    ];
  };
  const absent = Object.entries(missed).map(([voter, why]) => [
    voter,
    percent(weights[voter]),
    badge("failed", "absent"),
    why,
  ]);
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
      ["Voter", ">Weight", "Choice", "Reason"],
      [...Object.values(ballots).map(row), ...absent],
    ),
  );
}
