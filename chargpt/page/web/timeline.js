// The story of training: the curves and the samples, all showing the one step that is chosen.

import { Chart, pointAt, valuesOf } from "./chart.js";
import { colour, html, labelled, note, refill, sampleBox, section } from "./dom.js";
import { grouped, lossText, short } from "./format.js";
import { dashesOf } from "./key.js";
import { measured } from "./losses.js";
import { Overlay } from "./overlay.js";
import { isSound } from "./overview.js";
import { evenScale } from "./scales.js";

/** @import { Line } from "./chart.js" */
/** @import { Curve, PageData, Run } from "./contract.js" */

/** @type {[curve: Curve, title: string, unit: string][]} */
const GAUGES = [
  ["exact_match", "Exact match on unseen questions", "%"],
  ["learning_rate", "Learning rate", "rate"],
  ["chars_per_second", "Speed", "per second"],
  ["dead_units", "Dead units", "%"],
];

export class Timeline {
  /** @type {Run[]} */
  runs = [];
  /** @type {number[]} The steps that have an evaluation. */
  steps = [];
  lastStep = 1;
  untouched = true;
  shownSamples = ""; // they are replaced only if they change, so that a reader can select them

  constructor() {
    this.slider = html("input", { type: "range", min: 0, max: 0, "aria-label": "Step" });
    this.slider.oninput = () => this.moved();
    this.stepLabel = html("output");
    this.overlay = new Overlay(() => this.draw(), this.choose);
    this.samples = html("div", { class: "samples" });
    const scrubber = html("label", { class: "scrubber" }, this.stepLabel, this.slider);
    this.element = section(
      "samples",
      "",
      "The loss is how surprised the model is by what comes next. Lower is better.",
      this.overlay.controls,
      html(
        "div",
        { class: "story" },
        html("div", {}, this.overlay.legend, this.overlay.charts, scrubber),
        this.overlay.closeUps,
        this.samples,
      ),
    );

    this.gauges = GAUGES.map(([curve, title, unit]) => {
      const [chart, reading] = [new Chart(title, this.choose), html("div", { class: "note" })];
      const panel = html("div", {}, html("h3", {}, title), chart.element, reading);
      return { curve, unit, chart, reading, panel };
    });
    const panels = this.gauges.map(({ panel }) => panel);
    this.gaugesElement = section(
      "training",
      "Training",
      "Speed is in characters. A feed-forward unit is dead if it never fires on the validation text.",
      html("div", { class: "grid" }, panels),
    );
  }

  /** @type {(distance: (step: number) => number) => void} */
  choose = (distance) => {
    const distances = this.steps.map(distance);
    this.slider.value = `${distances.indexOf(Math.min(...distances))}`;
    this.moved();
  };

  moved() {
    this.untouched = false;
    this.draw();
  }

  /**
   * @param {Run[]} runs
   * @param {PageData["live"]} live
   */
  update(runs, live) {
    const following = this.untouched || this.slider.value === this.slider.max;
    const alone = runs.length === 1;
    const evaluated = runs.flatMap((run) => measured(run).map(([step]) => step));
    const chosen = this.steps[this.slider.valueAsNumber];
    this.runs = runs;
    this.steps = [...new Set(evaluated)].sort((a, b) => a - b);
    this.lastStep = Math.max(1, live?.last_step ?? 0, ...runs.map((run) => run.steps));
    this.slider.max = `${Math.max(0, this.steps.length - 1)}`;
    this.slider.value = following ? this.slider.max : `${this.steps.indexOf(chosen)}`;
    if (this.untouched && alone && !live && runs[0].verdict.kind === "overfitted")
      this.slider.value = `${this.steps.indexOf(runs[0].best_step ?? 0)}`;

    const learning = alone && isSound(runs[0].verdict) && !runs[0].fine_tuned;
    const wordy = learning && runs[0].samples?.length;
    this.element.children[0].textContent = wordy
      ? "The loss falls, and noise turns into words"
      : "The loss, step by step";
    this.element.classList.toggle("single", alone);
    this.element.classList.toggle("wordless", alone && !runs[0].samples?.length);
    this.overlay.update(runs, this.lastStep);
    this.draw();
  }

  draw() {
    const { runs } = this;
    const chosenStep = this.steps[this.slider.valueAsNumber] ?? 0;
    const alone = runs.length === 1;
    this.stepLabel.textContent = `step ${grouped(chosenStep)}`;
    this.slider.setAttribute("aria-valuetext", this.stepLabel.textContent);
    this.overlay.draw(chosenStep);

    const picked = runs.filter((run) => this.overlay.key.picks(run));
    const oneEach = picked.filter((run) => picked.find((r) => r.colour === run.colour) === run);
    const samples = oneEach.map((run) => sampleAt(run, chosenStep, !alone));
    const text = samples.map((sample) => sample.textContent).join();
    if (text !== this.shownSamples) refill(this.samples, samples);
    this.shownSamples = text;
    this.drawGauges(oneEach, chosenStep);
  }

  /** @type {(runs: Run[], chosenStep: number) => void} */
  drawGauges(runs, chosenStep) {
    for (const { curve, unit, chart, reading, panel } of this.gauges) {
      panel.hidden = curve === "exact_match" && runs.every((run) => run.curves[curve].length < 2);
      if (panel.hidden) continue;
      /** @type {Line[]} */
      const lines = runs.map((run) => ({
        points: run.curves[curve],
        colour: colour(run.colour),
        dashes: dashesOf(run),
        kind: "plain",
        marked: chosenStep > run.steps ? undefined : pointAt(run.curves[curve], chosenStep),
      }));
      const highest = valuesOf(lines).reduce((a, b) => Math.max(a, b), 0);
      chart.draw({
        lines,
        x: (room) => evenScale(0, this.lastStep, Math.min(room, this.lastStep)),
        y: evenScale(0, 1.05 * highest, 4),
        xTitle: "step",
        yTitle: unit,
        cursor: chosenStep,
      });
      const values = lines.map(({ marked }, index) =>
        labelled(marked ? `${short(marked[1])} ` : "– ", runs[index].colour),
      );
      refill(reading, `At step ${grouped(chosenStep)}: `, values);
    }
  }
}

/** @type {(run: Run, chosenStep: number, named: boolean) => HTMLElement} */
function sampleAt(run, chosenStep, named) {
  const [step, loss] = pointAt(measured(run), chosenStep) ?? [0, null];
  const rough = run.curves.rough_val_loss.some(([at]) => at === step);
  const training = pointAt(run.curves.train_loss, step);
  const sample = pointAt(run.samples ?? [], step);
  return html(
    "div",
    { class: "sample" },
    named ? html("h3", {}, labelled(run.name, run.colour)) : null,
    html(
      "p",
      {},
      `At step ${grouped(step)}, the loss is ${rough ? "roughly " : ""}`,
      html("strong", {}, lossText(loss)),
      training ? ` (${lossText(training[1])} in training)` : null,
    ),
    sample ? sampleBox(sample[1]) : null,
    sample && sample[0] !== step ? note(`This sample is from step ${grouped(sample[0])}.`) : null,
  );
}
