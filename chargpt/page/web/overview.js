// The top of the page: what this is, how it stands, and what came of it.

import { html, labelled, note, section, table } from "./dom.js";
import { duration, grouped, lossText } from "./format.js";

/** @import { Comparison, PageData, Run, Status } from "./contract.js" */
/** @import { Child } from "./dom.js" */

/** @type {Partial<Record<Status, string>>} */
const EXPLANATIONS = {
  interrupted: "It was interrupted, and has saved. It can be resumed.",
  diverged: "Training diverged: the loss blew up instead of falling. Try a lower learning rate.",
  failed: "It stopped with an error. The terminal says why.",
  unfinished: "It has not reached its end: it was cut off, or is running elsewhere.",
};

/** @type {(data: PageData) => Child[]} */
export function heading({ title, status, live, notices }) {
  const badge =
    status && html("span", { id: "status", class: `badge ${status}`, role: "status" }, status);
  const warnings = [status && EXPLANATIONS[status], ...notices].flatMap((text) =>
    text ? [html("p", { class: "warning" }, text)] : [],
  );
  if (!live) return [html("div", { class: "title" }, html("h1", {}, title), badge), warnings];
  const left = live.seconds_left === null ? null : `about ${duration(live.seconds_left)} left`;
  const progress = [`${Math.floor(100 * live.share)}%`, left, live.run].filter(Boolean).join(" · ");
  return [
    html("div", { class: "title" }, html("h1", {}, title), badge),
    html(
      "div",
      { id: "progress" },
      html("progress", { value: live.share, "aria-label": "Progress" }),
      progress,
    ),
    warnings,
  ];
}

/** @type {(data: PageData) => Child[]} */
export function results({ runs, comparison }) {
  const differing = new Set(runs.map((run) => run.corpus)).size > 1;
  const warning =
    "These runs were scored on different corpora, splits or tokens, so their losses per token can't be compared.";
  return [
    differing ? html("p", { class: "warning" }, warning) : null,
    comparison
      ? ranking(comparison)
      : runs.length === 1
        ? figures(runs[0])
        : runs.length
          ? listing(runs)
          : null,
    runs.some((run) => run.on_subset && run.best_step !== null)
      ? note(
          "The best loss is measured on the whole validation split. To save time, the curve is measured on a fixed subset of it, so the two differ a little.",
        )
      : null,
    runs.flatMap((run) => (run.note ? [note(`${run.name}: ${run.note}`)] : [])),
  ];
}

/** @type {(run: Run) => HTMLElement} */
function figures(run) {
  const when = run.best_step === null ? "so far" : `at step ${grouped(run.best_step)}`;
  const pairs = [
    [lossText(run.best, 4), `best validation loss, ${when}`],
    [grouped(run.steps), "steps"],
    [duration(run.seconds), "of training"],
  ];
  return html(
    "div",
    { class: "figures" },
    pairs.map(([value, name]) => html("p", {}, html("strong", {}, value), name)),
  );
}

/** @type {(runs: Run[]) => HTMLElement} */
function listing(runs) {
  const rows = runs.map((run) => [
    labelled(run.name, run.colour),
    lossText(run.best, 4),
    grouped(run.steps),
    duration(run.seconds),
    run.status,
  ]);
  return table(["run", "best val loss", "steps", "time", "status"], rows);
}

/** @type {(comparison: Comparison) => HTMLElement} */
function ranking({ table: [headings, ...rows], verdicts, winner, arms = [] }) {
  const cells = rows.map(([name, ...rest]) => [
    arms.includes(name) ? labelled(name, arms.indexOf(name)) : name,
    ...rest,
  ]);
  return section(
    "comparison",
    "Best first",
    "Means and standard deviations over the seeds.",
    winner ? html("p", { class: "verdict" }, winner) : null,
    table(headings, cells),
    html(
      "ul",
      {},
      verdicts.map((text) => html("li", {}, text)),
    ),
  );
}

/** @type {(runs: Run[]) => HTMLElement} */
export function settings(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  /** @type {(run: Run, name: string) => string} */
  const value = (run, name) => `${run.settings[name] ?? ""}`;
  const differing = names.filter((name) => new Set(runs.map((run) => value(run, name))).size > 1);
  const rows = runs.map((run) => [
    labelled(run.name, run.colour),
    ...differing.map((name) => value(run, name)),
  ]);
  const common = names.filter((name) => !differing.includes(name));
  const entries = common.map((name) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value(runs[0], name))),
  );
  return section(
    "settings",
    "Settings",
    runs.length > 1
      ? "Those that differ between the runs come first."
      : "As in the run's config.toml.",
    differing.length ? table(["run", ...differing], rows) : null,
    html(
      "details",
      {},
      html("summary", {}, differing.length ? "The other settings" : "All settings"),
      html("dl", {}, entries),
    ),
  );
}
