// Puts the page together, and keeps it up to date while a run is live.

import { armsInOrder, ranking } from "./comparison.js";
import { html, refill, warning } from "./dom.js";
import { follow } from "./following.js";
import { heading, results, settings, staleness } from "./overview.js";
import { Playground } from "./playground.js";
import { probes } from "./probes.js";
import { Timeline } from "./timeline.js";

/** @import { Kind, PageData, Run } from "./contract.js" */

/** @type {Partial<Record<Kind, string>>} What a friend should know first, by the run's verdict. */
const APOLOGIES = {
  cheated: "It was allowed to read the answers as it learnt, so it writes only noise.",
  "blew up": "Its training went wrong, so it writes little but noise.",
  "learnt nothing": "Its training taught it nothing, so it writes only noise.",
};

/** @type {(id: string) => string} */
const embedded = (id) => document.getElementById(id)?.textContent ?? "";

/** @type {PageData} */
let shown = JSON.parse(embedded("data"));
/** @type {Playground | null} */
let playground = null;
const header = html("header");
const silence = html("p", { id: "silence", role: "alert" });
const outcome = html("div");
const play = html("div");
const findings = html("div");
const choices = html("div");
const timeline = new Timeline();
let shownSettings = "";

/** @type {(data: PageData) => Run[]} */
function bestFirst({ runs, comparison }) {
  const order = comparison ? armsInOrder(comparison) : [];
  return runs.toSorted((a, b) => order.indexOf(a.colour) - order.indexOf(b.colour));
}

/** @param {PageData} data */
function show(data) {
  const runs = bestFirst(data);
  shown = data;
  document.title = data.live ? `${Math.floor(100 * data.live.share)}% ${data.title}` : data.title;
  const apology = APOLOGIES[runs[0]?.verdict.kind];
  refill(
    header,
    ...heading(data),
    data.welcome && html("p", { id: "about" }, data.welcome.about),
    data.welcome && apology ? warning(apology) : null,
  );
  refill(outcome, data.comparison && ranking(data.comparison, runs), ...results(data));
  timeline.element.hidden = timeline.gaugesElement.hidden = !runs.length;
  timeline.update(runs, data.live);
  showSettings(runs);
  refill(findings, probes(runs));
  playground?.worker.terminate();
  playground = data.model && new Playground(data.model, embedded("worker"), data.welcome);
  refill(play, playground?.element ?? null);
}

/**
 * They are replaced only if they change, so that a reader can select them.
 * @param {Run[]} runs
 */
function showSettings(runs) {
  const text = JSON.stringify(runs.map((run) => [run.name, run.settings]));
  if (text === shownSettings) return;
  shownSettings = text;
  refill(choices, settings(runs, choices.querySelector("details")?.open ?? false));
}

/** @param {Date | null} since */
function sayIfSilent(since) {
  if (silence.hidden === !since) return;
  silence.hidden = !since;
  const unknown = { ...shown, live: null, status: /** @type {const} */ ("unfinished") };
  refill(header, ...heading(since && shown.live ? unknown : shown));
  silence.className = shown.status === "finished" ? "note" : "warning";
  if (since) refill(silence, staleness(shown, since));
}

const story = [outcome, timeline.element];
const details = [findings, timeline.gaugesElement, choices];
const apart = html("details", { id: "story" }, html("summary", {}, "How it was trained"));
apart.hidden = !shown.runs.length;
const folded = shown.shared && (shown.model || shown.welcome);
if (folded) apart.append(...story, ...details);
const body = folded ? [play, apart] : [...story, play, ...details];
silence.hidden = true;
document.querySelector("main")?.replaceChildren(header, silence, ...body);
show(shown);
if (shown.served) follow(shown.served.secret, show, sayIfSilent);
