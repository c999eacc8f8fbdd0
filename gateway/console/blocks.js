// Tables and charts from a model. The gateway has checked their shape; their text stays text.

import { html, patch } from "./dom.js";
import { clip, plural } from "./format.js";
import { asText, isNumber } from "./json.js";
import { COLOURS, note, problem, table } from "./parts.js";

const MOST_ROWS = 1000;
let plotly;

export function block(data) {
  const drawn = (element, isNew) => isNew && plot(element, data);
  const body =
    data.type === "table"
      ? tabulated(data)
      : html("div", { class: "chart", "data-kind": data.kind, drawn });
  return html("figure", {}, data.title && html("figcaption", {}, data.title), body);
}

function tabulated({ columns, rows }) {
  const numeric = (at) => rows.every((row) => row[at] === null || isNumber(row[at]));
  const cells = rows
    .slice(0, MOST_ROWS)
    .map((row, at) => [at, ...row.map((cell) => asText(cell ?? ""))]);
  return [
    table(
      columns.map((name, at) => (numeric(at) ? ">" : " ") + name),
      cells,
    ),
    rows.length > MOST_ROWS &&
      note(`These are the first ${MOST_ROWS} of ${plural(rows.length, "row")}.`),
  ];
}

// Plotly reads a few tags, links among them, in any text that it is given.
const literal = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// A long label would squeeze the chart. Plotly merges equal ones, so repeats get unseen spaces.
function shortened(labels, most) {
  const seen = new Map();
  return labels.map((whole) => {
    const label = clip(whole, most);
    seen.set(label, (seen.get(label) ?? -1) + 1);
    return literal(label) + "\u200b".repeat(seen.get(label));
  });
}

function plot(element, { kind, labels, series }) {
  const numbers = (values) => JSON.parse(JSON.stringify(values));
  const traces = series.map(({ name, values }) => ({
    name: literal(clip(name, 40)),
    hovertext: labels.map(literal),
    ...(kind === "pie"
      ? {
          type: "pie",
          labels: shortened(labels, 40),
          values: numbers(values),
          hole: 0.5,
          sort: false,
          hoverinfo: "text+value",
        }
      : {
          type: kind === "line" ? "scatter" : "bar",
          x: shortened(labels, 20),
          y: numbers(values),
          hoverinfo: "text+y+name",
        }),
  }));
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const layout = {
    colorway: COLOURS,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: colour("--text"), family: colour("font-family") },
    margin: { t: 10, r: 10, b: 10, l: 10 },
    xaxis: { type: "category", automargin: true, showgrid: false },
    yaxis: { automargin: true, gridcolor: colour("--line"), zerolinecolor: colour("--edge") },
    showlegend: true,
    legend: kind === "pie" ? {} : { orientation: "h", y: 1, yanchor: "bottom" },
  };
  // It is large, so it is fetched only for the first chart.
  plotly ??= new Promise((onload, onerror) =>
    document.head.append(
      Object.assign(document.createElement("script"), {
        src: "console/plotly.js",
        onload,
        onerror,
      }),
    ),
  );
  plotly
    .then(() =>
      window.Plotly.newPlot(element, traces, layout, { displayModeBar: false, responsive: true }),
    )
    .catch(() => {
      plotly = null;
      patch(element, problem("The chart could not be drawn. Reload the page."));
    });
}
