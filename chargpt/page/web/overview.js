// The top of the page: what this is, how it stands, and what came of it.

import { html, labelled, note, section, table, warning } from "./dom.js";
import { duration, grouped, lossText } from "./format.js";

/** @import { Kind, PageData, Progress, Run, Served, Status, Verdict } from "./contract.js" */
/** @import { Child } from "./dom.js" */

/** @type {Kind[]} */
const GOOD = ["learnt", "still improving"];
/** @type {Kind[]} */
const UNDECIDED = ["recovered", "stopped early", "under way", "unknown"];

/** @type {Partial<Record<Status, string>>} */
const EXPLANATIONS = {
  failed: "It stopped with an error. The terminal says why.",
  unfinished: "It has not reached its end: it was cut off, or is running elsewhere.",
};

const APART =
  "These runs were scored on different validation texts or tokens, so each kind has a table and a chart of its own.";

/** @type {(verdict: Verdict) => boolean} */
export const isSound = ({ kind }) => [...GOOD, ...UNDECIDED].includes(kind);

/** @type {(verdict: Verdict) => string} */
export const toneOf = ({ kind }) =>
  GOOD.includes(kind) ? "good" : [...UNDECIDED, "untested"].includes(kind) ? "undecided" : "bad";

/** @type {(data: PageData) => Child[]} */
export function heading({ title, status, live, served, notices, shared }) {
  const explanation = status && !shared && EXPLANATIONS[status];
  const badge =
    status && html("span", { id: "status", class: `badge ${status}`, role: "status" }, status);
  return [
    html("div", { class: "title" }, html("h1", {}, title), badge),
    live && progress(live),
    [explanation, ...notices].flatMap((text) => (text ? [warning(text)] : [])),
    served && !live ? whereItIs(served) : null,
  ];
}

/** @type {(live: Progress) => HTMLElement} */
function progress({ share, seconds_left: seconds, run }) {
  const left = seconds === null || seconds < 1 ? null : `about ${duration(seconds)} left`;
  const parts =
    share < 1 ? [`${Math.floor(100 * share)}%`, left, run] : ["The steps are done", run];
  return html(
    "div",
    { id: "progress" },
    html("progress", { ...(share < 1 && { value: share }), "aria-label": "Progress" }),
    parts.filter(Boolean).join(" · "),
  );
}

/** @type {(served: Served) => HTMLElement} */
function whereItIs({ saved, to_report, to_share }) {
  return html(
    "p",
    { id: "saved", class: "note" },
    saved ? "The page is saved as " : "To save the page: ",
    html("code", {}, saved || to_report),
    to_share ? ["\nFor one that you can send to a friend: ", html("code", {}, to_share)] : null,
  );
}

/**
 * For a tab that has lost its process. It can't see a run that goes on without one.
 * @type {(data: PageData, since: Date) => Child}
 */
export function staleness({ served }, since) {
  const time = since.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  return [
    `This tab is no longer live: it shows how things stood on ${time}. `,
    ...withFlags("If training has gone on without --watch, it is out of date. "),
    "For a current page: ",
    html("code", {}, served?.to_report ?? ""),
  ];
}

/** @type {(text: string) => (Node | string)[]} */
const withFlags = (text) =>
  text
    .split(/(--[a-z-]+|`[^`]+`)/)
    .map((part, at) => (at % 2 ? html("code", { class: "flag" }, part.replaceAll("`", "")) : part));

/** @type {(run: Run) => Child} */
const nextStep = ({ verdict, command }) =>
  verdict.advice
    ? [
        html("p", {}, "Next: ", withFlags(verdict.advice)),
        command ? html("p", {}, html("code", { class: "command" }, command)) : null,
      ]
    : null;

/** @type {(run: Run, shared: boolean) => HTMLElement} */
function verdictBox(run, shared) {
  const { kind, reason } = run.verdict;
  return html(
    "div",
    { id: "verdict", class: toneOf(run.verdict) },
    html("strong", {}, kind),
    html("p", {}, reason),
    shared ? null : nextStep(run),
  );
}

/** @type {(data: PageData) => Child[]} */
export function results({ runs, live, comparison, shared }) {
  const [first] = runs;
  const alone = runs.length === 1;
  return [
    alone && first.verdict.kind !== "under way" ? verdictBox(first, shared) : null,
    alone && first.verdict.kind === "cheated" && first.attention
      ? html("p", {}, html("a", { href: "#attention" }, "See it read the answer, under Attention."))
      : null,
    comparison || !runs.length ? null : alone ? figures(first, live !== null) : listing(runs),
    runs.some((run) => run.on_subset)
      ? note(
          "The best loss is measured on the whole validation split. To save time, the curve is measured on a fixed subset of it, so the two differ a little.",
        )
      : null,
    [...new Set(runs.map((run) => run.note))].flatMap((text) => {
      const names = runs.filter((run) => run.note === text).map((run) => run.name);
      return text && !shared ? [note(alone ? text : `${names.join("; ")}: ${text}`)] : [];
    }),
  ];
}

/**
 * While a run is live, its latest loss is the news, even a rough one.
 * @type {(run: Run, live: boolean) => HTMLElement}
 */
function figures(run, live) {
  const [evaluation, early] = [run.curves.val_loss.at(-1), run.curves.rough_val_loss.at(-1)];
  const rough = early && evaluation && early[0] > evaluation[0];
  const latest = rough ? early : evaluation;
  const loss =
    (live || rough) && latest
      ? [
          lossText(latest[1], rough ? 2 : 4),
          `validation loss${rough ? ", roughly," : ""} at step ${grouped(latest[0])}`,
        ]
      : [lossText(run.best, 4), `best validation loss, at step ${grouped(run.best_step ?? 0)}`];
  const pairs = [
    loss,
    [grouped(run.steps), run.steps === 1 ? "step" : "steps"],
    [duration(run.seconds), "elapsed"],
  ];
  return html(
    "div",
    { class: "figures" },
    pairs.map(([value, name]) => html("p", {}, html("strong", {}, value), name)),
  );
}

/**
 * Only losses that can be compared share a table.
 * @type {(runs: Run[]) => HTMLElement}
 */
export function listing(runs) {
  const corpora = [...new Set(runs.map((run) => run.corpus))];
  const headings = ["run", "best val loss", "steps", "elapsed", "status", "verdict"];
  /** @type {(run: Run) => Child[]} */
  const row = (run) => [
    labelled(run.name, run.colour),
    lossText(run.best, 4),
    grouped(run.steps),
    duration(run.seconds),
    run.status,
    html("span", { title: run.verdict.reason }, run.verdict.kind),
  ];
  const troubled = runs.filter((run) => run.command || !isSound(run.verdict));
  return html(
    "div",
    { class: "listing" },
    corpora.length > 1 ? note(APART) : null,
    corpora.map((corpus) => table(headings, runs.filter((run) => run.corpus === corpus).map(row))),
    troubled.map((run) =>
      html("div", { class: "note" }, `${run.name}: ${run.verdict.reason}`, nextStep(run)),
    ),
  );
}

/** @type {(runs: Run[], open: boolean) => HTMLElement | null} */
export function settings(runs, open) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  if (!names.length) return null;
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
      : "What it was trained with.",
    differing.length ? table(["run", ...differing], rows) : null,
    html(
      "details",
      open ? { open: "" } : {},
      html("summary", {}, differing.length ? "The other settings" : "All settings"),
      html("dl", {}, entries),
    ),
  );
}
