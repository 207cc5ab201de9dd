// Runs on one chart, by step or by time. Those on another validation text get a chart of their own.

import { chooser, html, labelled, refill } from "./dom.js";
import { Key } from "./key.js";
import { Losses } from "./losses.js";

/** @import { Point, Run } from "./contract.js" */

export class Overlay {
  /** @type {Run[]} */
  runs = [];
  /** @type {Map<number, Losses>} By corpus. */
  losses = new Map();
  lastStep = 1;
  /** @type {number | undefined} */
  chosenStep = undefined;
  byTime = false;
  arrangement = ""; // the charts are replaced only if it changes, so that a reader can tap them
  charts = html("div", { id: "loss" });
  closeUps = html("div", { id: "close-up" });
  legend = html("div", { class: "legend" });

  /**
   * @param {() => void} picked When the key picks other runs.
   * @param {(distance: (step: number) => number) => void} [choose] When a step is tapped.
   */
  constructor(picked, choose) {
    this.key = new Key(picked);
    /** @type {(distance: (step: number) => number) => void} */
    this.choose = (distance) => (this.byTime ? undefined : choose?.(distance));
    this.axis = chooser("Plot the loss", ["by step", "by time"], (index) => {
      this.byTime = index === 1;
      this.draw(this.chosenStep);
    });
    this.controls = html("div", { class: "overlay-controls" }, this.key.element, this.axis);
  }

  /** @type {(runs: Run[], lastStep: number) => void} */
  update(runs, lastStep) {
    [this.runs, this.lastStep] = [runs, lastStep];
    const corpora = [...new Set(runs.map((run) => run.corpus))];
    const rough = runs.some((run) => run.curves.rough_val_loss.length);
    const marks = runs.map((run) => [run.name, run.arm, run.colour, run.corpus]);
    const arrangement = JSON.stringify([rough, marks]);
    if (arrangement === this.arrangement) return;
    this.arrangement = arrangement;
    this.losses = new Map(corpora.map((corpus) => [corpus, new Losses(this.choose)]));
    const panels = [...this.losses].map(([corpus, { whole, meanings }]) => {
      const own = runs.filter((run) => run.corpus === corpus);
      const names = own.map((run) => labelled(run.name, run.colour));
      const heading = corpora.length > 1 ? html("h3", { class: "legend" }, names) : null;
      return [heading, whole.element, meanings];
    });
    refill(this.charts, ...panels);
    refill(
      this.closeUps,
      [...this.losses.values()].map(({ closeUp }) => closeUp),
    );
    this.key.element.hidden = this.closeUps.hidden = runs.length < 2;
    this.key.offer(runs);
    const validation = runs[0]?.held_out?.seen ? "validation" : "validation: held out of training";
    refill(
      this.legend,
      runs.length === 1
        ? [labelled(validation, runs[0].colour), labelled("training", runs[0].colour + 1)]
        : html("span", {}, "With dots: validation. Thin: training. Press a name to pick it out."),
      rough ? html("span", {}, "○ a rough early look, on less data") : null,
    );
  }

  /** @param {number} [chosenStep] */
  draw(chosenStep) {
    this.chosenStep = chosenStep;
    const runs = this.byTime ? this.runs.map(inSeconds) : this.runs;
    const view = {
      end: this.byTime ? Math.max(1, ...runs.map((run) => run.steps)) : this.lastStep,
      byTime: this.byTime,
      chosenStep: this.byTime ? undefined : chosenStep,
      alone: runs.length === 1,
      picks: (/** @type {Run} */ run) => this.key.picks(run),
    };
    for (const [corpus, losses] of this.losses) {
      const own = runs.filter((run) => run.corpus === corpus);
      losses.draw(own, view);
    }
  }
}

/**
 * The same run, with its seconds of training in the place of its steps.
 * @type {(run: Run) => Run}
 */
function inSeconds(run) {
  const clock = run.curves.train_seconds;
  /** @type {(step: number) => number} */
  const secondsAt = (step) => {
    const next = clock.findIndex(([at]) => at >= step);
    if (next < 1) return clock.at(next)?.[1] ?? 0;
    const [[from, early], [to, late]] = [clock[next - 1], clock[next]];
    return early + ((late - early) * (step - from)) / (to - from);
  };
  /** @type {(points: Point[]) => Point[]} */
  const moved = (points) => points.map(([step, loss]) => [secondsAt(step), loss]);
  const curves = { ...run.curves };
  for (const name of /** @type {const} */ (["train_loss", "val_loss", "rough_val_loss"]))
    curves[name] = moved(curves[name]);
  return { ...run, curves, steps: secondsAt(run.steps), best_step: null };
}
