// The loss by step or by time, for the runs of one corpus: the whole course, and the end close up.

import { Chart, pointAt, valuesOf } from "./chart.js";
import { colour, html, note, refill } from "./dom.js";
import { grouped, lossText } from "./format.js";
import { dashesOf } from "./key.js";
import { evenScale, lossScale, stepScale } from "./scales.js";

/** @import { Line } from "./chart.js" */
/** @import { Kind, Point, Run } from "./contract.js" */

const MOST_TRAINING_CURVES = 4; // with more runs, they would hide the validation curves
/** @type {Kind[]} */
const OUT_OF_THE_RACE = ["blew up", "cheated", "untested", "learnt nothing"];

/** @typedef {{ end: number, byTime: boolean, chosenStep?: number, alone: boolean, picks: (run: Run) => boolean }} View */

/**
 * Every validation loss of a run, rough or not.
 * @type {(run: Run) => Point[]}
 */
export const measured = ({ curves }) =>
  [...curves.val_loss, ...curves.rough_val_loss].sort((a, b) => a[0] - b[0]);

export class Losses {
  meanings = html("div", { class: "meanings" });
  shownMeanings = "";

  /** @param {(distance: (step: number) => number) => void} choose */
  constructor(choose) {
    this.whole = new Chart("Loss", choose);
    this.end = new Chart("Loss at the end", choose);
    this.closeUp = html("div", {}, html("h3", {}, "The end, close up"), this.end.element);
  }

  /**
   * @param {Run[]} runs
   * @param {View} view
   */
  draw(runs, view) {
    const picked = runs.some(view.picks) ? runs.filter(view.picks) : runs;
    const sound = preferring(picked, (run) => run.verdict.kind !== "blew up");
    const baselines = commonBaselines(runs);
    const levels = Object.values(baselines);
    /** @type {(some: Run[]) => Line[]} */
    const linesOf = (some) => some.flatMap((run) => lossLines(run, view, picked.length));
    const values = [...valuesOf(linesOf(sound)), ...levels];
    this.whole.draw(
      values.length
        ? {
            lines: linesOf([...runs.filter((run) => !picked.includes(run)), ...picked]),
            x: (room) => stepScale(view.end, room),
            y: lossScale(values, 6),
            xTitle: `${axisTitle(view)} (early ones are stretched)`,
            yTitle: "loss",
            levels,
            cursor: view.chosenStep,
            best: view.alone ? earlierBest(runs[0]) : null,
          }
        : null,
    );
    this.drawEnd(runs, picked, view);

    const beyond = new Set(picked.filter((run) => !sound.includes(run)).map((run) => run.arm));
    const meanings = [
      ...Object.entries(baselines).map(([name, loss]) =>
        html(
          "p",
          { class: "level" },
          html("strong", {}, lossText(loss, 2)),
          meaning(name, loss, runs[0]),
        ),
      ),
      ...[...new Set(runs.flatMap(leftOut))].map(note),
      ...(runs.every((run) => run.fine_tuned) ? [note(FINE_TUNED)] : []),
      ...[...beyond].map((arm) => note(`${arm} blew up, and leaves the scale. Pick it to see it.`)),
    ];
    const text = meanings.map((part) => part.textContent).join();
    if (text !== this.shownMeanings) refill(this.meanings, meanings);
    this.shownMeanings = text;
  }

  /** @type {(runs: Run[], picked: Run[], view: View) => void} */
  drawEnd(runs, picked, view) {
    const racing = preferring(picked, (run) => !OUT_OF_THE_RACE.includes(run.verdict.kind));
    /** @type {(some: Run[]) => number[]} */
    const stepsOf = (some) => some.flatMap((run) => run.curves.val_loss.map(([step]) => step));
    /** @type {(steps: number[], limit: number) => number} */
    const latest = (steps, limit) => steps.reduce((a, b) => (b <= limit ? Math.max(a, b) : a), 0);
    const last = latest(stepsOf(racing), Infinity);
    // A run that finished in fewer steps than the others has an end of its own.
    /** @type {(run: Run) => number} */
    const startOf = (run) => {
      const end = run.status === "finished" ? Math.min(run.steps, last) : last;
      return latest(stepsOf([run]), 0.7 * end) || end;
    };
    const from = Math.min(
      0.7 * last,
      ...racing.filter((run) => run.status === "finished").map(startOf),
    );
    /** @type {(run: Run) => Line} */
    const line = (run) => {
      const start = Math.max(from, startOf(run));
      const points = run.curves.val_loss.filter(([step]) => step >= start && step <= last);
      const faded = !picked.includes(run);
      return {
        points,
        colour: colour(run.colour),
        kind: "validation",
        dashes: dashesOf(run),
        faded,
      };
    };
    const values = valuesOf(racing.map(line));
    this.closeUp.hidden = runs.length < 2 || !last || values.length < 2;
    if (this.closeUp.hidden) return;
    this.end.draw({
      lines: runs.map(line),
      x: (room) => evenScale(from, last, room),
      y: lossScale(values, 6),
      xTitle: axisTitle(view),
      yTitle: "validation loss",
      cursor: (view.chosenStep ?? Infinity) <= last ? view.chosenStep : undefined,
    });
  }
}

/**
 * Runs that share a validation text may each have their own training text, and so baselines.
 * @type {(runs: Run[]) => Record<string, number>}
 */
function commonBaselines(runs) {
  const all = runs.flatMap((run) => Object.entries(run.baselines));
  return Object.fromEntries(
    all.filter(([name, loss]) => all.every(([n, l]) => n !== name || Math.abs(l - loss) < 0.005)),
  );
}

/** @type {(run: Run) => string[]} */
function leftOut({ held_out: split }) {
  if (!split?.left_out) return [];
  return [
    `The validation loss leaves out ${grouped(split.left_out)} of ${grouped(split.of)} ${split.unit}, which are copies of training text.`,
  ];
}

/** @type {(view: View) => string} */
const axisTitle = ({ byTime }) => (byTime ? "seconds of training" : "step");

/**
 * While a run trains, its latest evaluation is usually its best, which is no news.
 * @type {(run: Run) => number | null}
 */
function earlierBest({ best_step: best, curves, steps, status }) {
  const latest = status === "running" ? curves.val_loss.at(-1)?.[0] : steps;
  return best === latest ? null : best;
}

const FINE_TUNED =
  "This run began from a model that had already learnt from other text, so its loss starts below that of guessing evenly.";

/** @type {(runs: Run[], wanted: (run: Run) => boolean) => Run[]} */
const preferring = (runs, wanted) => (runs.some(wanted) ? runs.filter(wanted) : runs);

/** @type {(name: string, loss: number, run: Run) => string} */
function meaning(name, loss, { unit }) {
  const size = grouped(Math.exp(loss));
  return (
    {
      "ln(vocab)": `Untrained, it guesses evenly among ${size} ${unit}s: ln ${size} = ${lossText(loss, 2)}.`,
      unigram: `Knowing only how common each ${unit} is (unigram).`,
      bigram: `Knowing only the ${unit} before (bigram).`,
    }[name] ?? `The ${name}.`
  );
}

/**
 * One line goes through every validation loss. The early, rough ones get hollow points on it.
 * @type {(run: Run, view: View, picked: number) => Line[]}
 */
function lossLines(run, { alone, chosenStep, picks }, picked) {
  const { val_loss: evaluations, rough_val_loss: roughPoints, train_loss } = run.curves;
  const look = { colour: colour(run.colour), faded: !picks(run) };
  const chosen = pointAt(measured(run), chosenStep ?? -1);
  const rough = chosen !== undefined && roughPoints.includes(chosen);
  /** @type {Line[]} */
  const lines = [];
  if (picked <= MOST_TRAINING_CURVES && picks(run))
    lines.push({
      ...look,
      ...(alone && { colour: colour(run.colour + 1) }),
      kind: "training",
      points: train_loss,
    });
  lines.push({
    ...look,
    kind: "validation",
    dashes: dashesOf(run),
    points: evaluations,
    joined: measured(run),
    marked: rough ? undefined : chosen,
  });
  if (roughPoints.length) {
    const marked = rough ? chosen : undefined;
    lines.push({ ...look, kind: "rough", points: roughPoints, joined: [], marked });
  }
  return lines;
}
