// What a comparison found: the winner, the table, the loss against what was varied, and the edit.

import { Chart, valuesOf } from "./chart.js";
import { colour, html, labelled, note, section, table, warning } from "./dom.js";
import { lossText } from "./format.js";
import { listing } from "./overview.js";
import { lossScale, settingScale } from "./scales.js";

/** @import { Line } from "./chart.js" */
/** @import { Comparison, Point, Run, Sweep } from "./contract.js" */
/** @import { Child } from "./dom.js" */

/** @type {(comparison: Comparison, arm: number) => boolean} */
const isRanked = ({ sweep }, arm) => sweep?.arms[arm]?.ranked !== false;

/**
 * Their colours: the best first, and those that are not ranked last.
 * @type {(comparison: Comparison) => number[]}
 */
export function armsInOrder(comparison) {
  const { order = [] } = comparison;
  return order.toSorted((a, b) => +isRanked(comparison, b) - +isRanked(comparison, a));
}

/** @type {(comparison: Comparison, runs: Run[]) => HTMLElement} */
export function ranking(comparison, runs) {
  const { verdicts, winner, order = [], unranked = [], sweep, diff } = comparison;
  const [headings, ...rows] = comparison.table;
  const cells = armsInOrder(comparison).map((arm) => {
    const [name, ...rest] = rows[order.indexOf(arm)];
    return [labelled(name, arm), ...rest.map((cell) => cell.replace("± ", "±\u00a0"))];
  });
  return section(
    "comparison",
    order.filter((arm) => isRanked(comparison, arm)).length > 1 ? "Best first" : "The arms",
    "Means ± standard deviations over the seeds.",
    winner ? html("p", { class: "verdict" }, winner) : null,
    unranked.map((reason) => warning(reason)),
    table(headings, order.length ? cells : rows),
    html(
      "ul",
      {},
      verdicts.map((text) => html("li", {}, text)),
    ),
    sweep?.names.length === 1 ? lossAgainstValue(sweep) : null,
    sweep?.names.length === 2 ? lossGrid(sweep) : null,
    diff ? shownDiff(diff) : null,
    html("details", {}, html("summary", {}, "Each run"), listing(runs)),
  );
}

/**
 * An arm that diverged on any seed has none.
 * @type {(scores: (number | null)[]) => number | null}
 */
function meanScore(scores) {
  if (scores.includes(null)) return null;
  return scores.map(Number).reduce((a, b) => a + b) / scores.length;
}

/** @type {(arm: Sweep["arms"][number]) => number | null} */
const rankedMean = ({ scores, ranked = true }) => (ranked ? meanScore(scores) : null);

/** @type {(sweep: Sweep) => Child} */
function lossAgainstValue({ measure, names: [name], arms }) {
  if (!arms.every(({ values }) => typeof values[0] === "number")) return null;
  const values = arms.map((arm) => Number(arm.values[0]));
  /** @type {(value: number, score: number | null) => Point[]} */
  const point = (value, score) => (score === null ? [] : [[value, score]]);
  const means = arms.flatMap((arm, at) => point(values[at], rankedMean(arm)));
  /** @type {Line[]} */
  const seeds = arms.map(({ scores, ranked = true }, at) => ({
    kind: "seeds",
    colour: colour(at),
    points: ranked ? scores.flatMap((score) => point(values[at], score)) : [],
    joined: [],
  }));
  if (!valuesOf(seeds).length) return null;
  const chart = new Chart(`Loss by ${name}`);
  chart.draw({
    lines: [
      { kind: "plain", colour: "var(--faint)", points: means.sort(([a], [b]) => a - b) },
      ...seeds,
    ],
    x: (room) => settingScale(values, room),
    y: lossScale(valuesOf(seeds), 6),
    xTitle: name,
    yTitle: measure,
  });
  const lost = values.filter((_, at) => meanScore(arms[at].scores) === null);
  const caption = "A dot is a seed, and the line joins the means.";
  return html(
    "div",
    { id: "sweep" },
    html("h3", {}, `The loss against ${name}`),
    chart.element,
    note(lost.length ? `${caption} It diverged at ${lost.join(" and ")}.` : caption),
  );
}

/** @type {(sweep: Sweep) => Child} */
function lossGrid({ measure, names, arms }) {
  const [down, across] = [0, 1].map((at) => [...new Set(arms.map((arm) => `${arm.values[at]}`))]);
  const ordered = arms.flatMap((arm) => rankedMean(arm) ?? []).sort((a, b) => a - b);
  if (!ordered.length) return null;
  /** @type {(row: string, column: string) => HTMLElement} */
  const cell = (row, column) => {
    const arm = arms.find(({ values }) => `${values[0]}` === row && `${values[1]}` === column);
    const mean = arm ? rankedMean(arm) : null;
    if (mean === null) return html("td", {}, arm?.ranked === false ? "not ranked" : "diverged");
    const shade = Math.round(70 * (1 - ordered.indexOf(mean) / ordered.length) ** 2);
    return html("td", { style: `--shade:${shade}%` }, lossText(mean, 4));
  };
  /** @type {(text: string) => HTMLElement} */
  const head = (text) => html("th", {}, text);
  return html(
    "div",
    { id: "sweep", class: "cells" },
    html("h3", {}, `The mean ${measure}: the stronger the colour, the lower`),
    html(
      "table",
      {},
      html("tr", {}, head(""), html("th", { colspan: across.length }, names[1])),
      html("tr", {}, head(names[0]), across.map(head)),
      down.map((row) =>
        html(
          "tr",
          {},
          head(row),
          across.map((column) => cell(row, column)),
        ),
      ),
    ),
  );
}

/** @type {(diff: string) => HTMLElement} */
function shownDiff(diff) {
  const lines = diff.split("\n").map((line) => {
    const header = /^(---|\+\+\+|@@) /.test(line);
    const tag = header ? "span" : line[0] === "+" ? "ins" : line[0] === "-" ? "del" : "span";
    return html(tag, header ? { class: "note" } : {}, `${line}\n`);
  });
  return html("div", { id: "diff" }, html("h3", {}, "The edit"), html("pre", {}, lines));
}
