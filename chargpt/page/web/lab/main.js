// The lab: the form for the next run, beside the chart and the cards of those so far.

import { html, note, warning } from "../dom.js";
import { follow } from "../following.js";
import { counted } from "../format.js";
import { Overlay } from "../overlay.js";
import { Card } from "./card.js";
import { Form } from "./form.js";
import { setText } from "./parts.js";

/** @import { CardData, LabData } from "./contract.js" */

const MOST_AT_FIRST = 8; // runs on the chart: there are so many colours

/** @type {LabData} */
let board = JSON.parse(document.getElementById("data")?.textContent ?? "");
/** @type {Map<string, Card>} */
const cards = new Map();
/** @type {Map<string, boolean>} The runs that were put on the chart by hand, or taken off. */
const ticked = new Map();
/** @type {Overlay} */
const overlay = new Overlay(() => overlay.draw());
const deck = html("div", { id: "cards" });
const older = note("");
const empty = note(
  "Press Start, and watch the loss fall. Then change a setting, and start again to see both.",
);
const plots = html(
  "div",
  {},
  overlay.controls,
  html(
    "div",
    { class: "story" },
    html("div", {}, overlay.charts, overlay.legend),
    overlay.closeUps,
  ),
);
const runsPanel = html(
  "div",
  { id: "results" },
  html("h2", {}, "Runs"),
  note("The loss is how surprised the model is by text that it has not seen. Lower is better."),
  empty,
  plots,
  deck,
  older,
);
const form = new Form(() => {
  if (runsPanel.offsetTop > form.element.offsetTop + 100) runsPanel.scrollIntoView(); // on a phone
});
const silence = warning(
  "The lab is not answering, so this may be out of date. A run that was training goes on. If the lab was closed, start it again: this tab will find it.",
);

const forCards = {
  tweak: (/** @type {string} */ name) => form.tweak(name),
  show: (/** @type {string} */ name, /** @type {boolean} */ shown) => {
    ticked.set(name, shown);
    showRuns();
  },
};

/**
 * Only losses on one validation text are ranked.
 * @type {(card: CardData, corpus: number | undefined) => string}
 */
function standingOf({ run, ranked }, corpus) {
  if (run && run.corpus !== corpus) return "not ranked: other validation text";
  const rivals = board.cards.filter((card) => card.ranked && card.run?.corpus === corpus);
  const lowest = Math.min(...rivals.map((card) => card.run?.best ?? Infinity));
  return ranked && rivals.length > 1 && run?.best === lowest ? "lowest loss" : "";
}

function showRuns() {
  const runs = board.cards.flatMap((card) => card.run ?? []);
  const corpus = runs[0]?.corpus;
  const usual = runs.filter((run) => run.corpus === corpus).slice(0, MOST_AT_FIRST);
  const shown = runs.filter((run) => ticked.get(run.name) ?? usual.includes(run));
  const ends = shown.map((run) =>
    run.status === "running" && !run.settings.max_minutes ? Number(run.settings.max_iters) : 0,
  );
  [plots.hidden, empty.hidden] = [!shown.length, board.cards.length > 0];
  overlay.update(shown.toReversed(), Math.max(1, ...ends, ...shown.map((run) => run.steps)));
  overlay.draw();

  for (const [name, card] of cards) {
    if (board.cards.some((data) => data.name === name)) continue;
    card.element.remove();
    cards.delete(name);
  }
  for (const [at, data] of board.cards.entries()) {
    const card = cards.get(data.name) ?? new Card(data.name, forCards);
    cards.set(data.name, card);
    const { run } = data;
    card.update(data, {
      shown: run !== null && shown.includes(run),
      standing: standingOf(data, corpus),
      partners: runs.filter((other) => other !== run && other.corpus === run?.corpus),
    });
    // A card that is in its place is left there: to move it would take the focus away.
    if (deck.children[at] !== card.element) deck.insertBefore(card.element, deck.children[at]);
  }
  setText(older, board.older ? `\`chargpt runs\` lists ${counted(board.older, "older run")}.` : "");
}

/** @param {LabData} data */
function showBoard(data) {
  board = data;
  form.update(data);
  showRuns();
}

silence.hidden = true;
silence.id = "silence";
silence.role = "alert";
const main = document.querySelector("main");
main?.classList.add("lab");
main?.replaceChildren(html("h1", {}, board.title), silence, form.element, runsPanel);
follow(board.secret, showBoard, (since) => {
  if (since) form.code = ""; // the next lab may have other code
  silence.hidden = !since;
});
showBoard(board);
