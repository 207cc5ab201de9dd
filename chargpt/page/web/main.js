// Puts the page together, and keeps it up to date while a run is live.

import { html, refill } from "./dom.js";
import { heading, results, settings } from "./overview.js";
import { Playground } from "./playground.js";
import { probes } from "./probes.js";
import { Timeline } from "./timeline.js";

/** @import { PageData } from "./contract.js" */

/** @type {(id: string) => string} */
const embedded = (id) => document.getElementById(id)?.textContent ?? "";

/** @type {PageData} */
let shown = JSON.parse(embedded("data"));
const header = html("header");
const outcome = html("div");
const play = html("div");
const findings = html("div");
const choices = html("div");
const timeline = new Timeline();

/** @param {PageData} data */
function show(data) {
  const moreRuns = data.runs.length !== shown.runs.length;
  shown = data;
  document.title = data.live ? `${Math.floor(100 * data.live.share)}% ${data.title}` : data.title;
  refill(header, ...heading(data));
  refill(outcome, ...results(data));
  timeline.element.hidden = timeline.gaugesElement.hidden = !data.runs.length;
  timeline.update(data);
  // What a reader may have opened or chosen is left alone while the run goes on.
  if (data.runs.length && (!data.live || moreRuns || !choices.firstChild))
    refill(choices, settings(data.runs));
  if (!data.live) refill(findings, probes(data.runs));
  if (data.model) refill(play, new Playground(data.model, embedded("worker")).element);
}

function follow() {
  const events = new EventSource("events");
  events.onmessage = ({ data }) => {
    show(JSON.parse(data));
    if (!shown.live) events.close();
  };
  events.onerror = () => {
    events.close(); // the port may go to another run
    show({ ...shown, live: null, status: "unfinished" });
  };
}

const story = [outcome, timeline.element];
const body = shown.shared ? [play, ...story] : [...story, play];
document.querySelector("main")?.append(header, ...body, findings, timeline.gaugesElement, choices);
show(shown);
if (shown.live) follow();
