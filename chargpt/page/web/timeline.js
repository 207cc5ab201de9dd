// The story of training: the curves and the samples, all showing the one step that is chosen.

import { Chart, pointAt } from "./chart.js";
import { colour, html, labelled, note, refill, section } from "./dom.js";
import { grouped, lossText, short } from "./format.js";

/** @import { Line } from "./chart.js" */
/** @import { Curve, PageData, Run } from "./contract.js" */

const MOST_TRAINING_CURVES = 4; // with more runs, they would hide the validation curves

/** @type {[Curve, string][]} */
const GAUGES = [
  ["learning_rate", "Learning rate"],
  ["chars_per_second", "Characters per second"],
  ["dead_units", "Dead units, %"],
];

export class Timeline {
  /** @type {Run[]} */
  runs = [];
  /** @type {number[]} The steps that have an evaluation. */
  steps = [];
  /** @type {Map<number, Chart>} One for each corpus. */
  lossCharts = new Map();
  lastStep = 1;
  // What is on show. It is replaced only if it changes, so that a reader can select and tap.
  shownCharts = "";
  shownSamples = "";

  constructor() {
    this.slider = html("input", { type: "range", min: 0, max: 0, "aria-label": "Step" });
    this.slider.oninput = () => this.draw();
    this.stepLabel = html("output");
    this.charts = html("div", { id: "loss" });
    this.legend = html("div", { class: "legend" });
    this.samples = html("div", { class: "samples" });
    const scrubber = html("label", { class: "scrubber" }, this.stepLabel, this.slider);
    this.element = section(
      "samples",
      "The loss falls, and noise turns into words",
      "The loss is how surprised the model is by the next character. The dashed lines are what " +
        "guessing evenly, or counting single characters or pairs, would score. Early steps are stretched.",
      html(
        "div",
        { class: "story" },
        html("div", {}, this.legend, this.charts, scrubber),
        this.samples,
      ),
    );

    this.gauges = GAUGES.map(([curve, title]) => ({
      curve,
      chart: this.newChart(title),
      title,
      reading: html("div", { class: "note" }),
    }));
    const panels = this.gauges.map(({ title, chart, reading }) =>
      html("div", {}, html("h3", {}, title), chart.element, reading),
    );
    this.gaugesElement = section(
      "training",
      "Training",
      "A feed-forward unit is dead if it never fires on the validation text.",
      html("div", { class: "grid" }, panels),
    );
  }

  /** @param {PageData} data */
  update({ runs, live }) {
    const following = this.slider.value === this.slider.max;
    const evaluated = runs.flatMap((run) => run.curves.val_loss.map(([step]) => step));
    const chosen = this.steps[this.slider.valueAsNumber];
    this.runs = runs;
    this.steps = [...new Set(evaluated)].sort((a, b) => a - b);
    this.lastStep = Math.max(1, ...runs.map((run) => run.steps));
    if (live?.share && runs.length === 1 && !live.run) this.lastStep /= live.share; // room for what is to come
    this.slider.max = `${Math.max(0, this.steps.length - 1)}`;
    this.slider.value = following ? this.slider.max : `${this.steps.indexOf(chosen)}`;
    this.element.classList.toggle("single", runs.length === 1);
    this.arrangeCharts();
    this.draw();
  }

  /** @type {(label: string) => Chart} */
  newChart(label) {
    return new Chart(label, (distance) => {
      const distances = this.steps.map(distance);
      this.slider.value = `${distances.indexOf(Math.min(...distances))}`;
      this.draw();
    });
  }

  arrangeCharts() {
    const corpora = [...new Set(this.runs.map((run) => run.corpus))];
    const arrangement = JSON.stringify(this.runs.map((run) => [run.name, run.corpus]));
    if (arrangement === this.shownCharts) return;
    this.shownCharts = arrangement;
    const panels = corpora.map((corpus) => {
      const chart = this.lossCharts.get(corpus) ?? this.newChart("Loss by step");
      this.lossCharts.set(corpus, chart);
      const names = this.runs
        .filter((run) => run.corpus === corpus)
        .map((run) => labelled(run.name, run.colour));
      return [corpora.length > 1 ? html("h3", { class: "legend" }, names) : null, chart.element];
    });
    refill(this.charts, ...panels);
    const single = [labelled("validation: text that it has not seen", 0), labelled("training", 1)];
    const several = `With dots: validation.${this.runs.length > MOST_TRAINING_CURVES ? "" : " Thin: training."}`;
    refill(this.legend, this.runs.length === 1 ? single : several);
  }

  draw() {
    const { runs, lastStep } = this;
    const chosenStep = this.steps[this.slider.valueAsNumber] ?? 0;
    this.stepLabel.textContent = `step ${grouped(chosenStep)}`;
    this.slider.setAttribute("aria-valuetext", this.stepLabel.textContent);
    for (const [corpus, chart] of this.lossCharts) {
      const own = runs.filter((run) => run.corpus === corpus);
      const baselines = Object.assign({}, ...own.map((run) => run.baselines));
      chart.draw({ lines: lossLines(own, runs.length), lastStep, chosenStep, baselines });
    }
    const samples = runs.map((run) => sampleAt(run, chosenStep, runs.length > 1));
    const text = samples.map((sample) => sample.textContent).join();
    if (text !== this.shownSamples) refill(this.samples, samples);
    this.shownSamples = text;
    for (const { curve, chart, reading } of this.gauges) {
      /** @type {Line[]} */
      const lines = runs.map((run) => ({
        points: run.curves[curve],
        colour: colour(run.colour),
        kind: "plain",
      }));
      chart.draw({ lines, lastStep, chosenStep });
      const values = runs.map((run) => {
        const point = pointAt(run.curves[curve], chosenStep);
        return labelled(point ? `${short(point[1])} ` : "– ", run.colour);
      });
      refill(reading, `At step ${grouped(chosenStep)}: `, values);
    }
  }
}

/** @type {(runs: Run[], onPage: number) => Line[]} */
function lossLines(runs, onPage) {
  /** @type {Line[]} */
  const training = runs.map((run) => ({
    points: run.curves.train_loss,
    colour: colour(onPage === 1 ? 1 : run.colour),
    kind: "training",
  }));
  /** @type {Line[]} */
  const validation = runs.map((run) => ({
    points: run.curves.val_loss,
    colour: colour(run.colour),
    kind: "validation",
  }));
  return onPage > MOST_TRAINING_CURVES ? validation : [...training, ...validation];
}

/** @type {(run: Run, chosenStep: number, named: boolean) => HTMLElement} */
function sampleAt(run, chosenStep, named) {
  const [step, loss] = pointAt(run.curves.val_loss, chosenStep) ?? [0, null];
  const training = pointAt(run.curves.train_loss, step);
  const sample = pointAt(run.samples, step);
  return html(
    "div",
    { class: "sample" },
    named ? html("h3", {}, labelled(run.name, run.colour)) : null,
    html(
      "p",
      {},
      `At step ${grouped(step)}, the loss is `,
      html("strong", {}, lossText(loss)),
      training ? ` (${lossText(training[1])} in training)` : null,
    ),
    sample ? html("pre", {}, sample[1]) : null,
    sample && sample[0] !== step ? note(`This sample is from step ${grouped(sample[0])}.`) : null,
  );
}
