// A chart of values by step. It is drawn at its size on screen, so its labels are always legible.

import { html, refill, svg } from "./dom.js";
import { lossText, short } from "./format.js";
import { evenScale, lossScale, stepScale } from "./scales.js";

/** @import { Point } from "./contract.js" */

/** @typedef {{ points: Point[], colour: string, kind: "validation" | "training" | "plain" }} Line */

/**
 * @typedef {object} Plot
 * @property {Line[]} lines
 * @property {number} lastStep
 * @property {number} chosenStep
 * @property {Record<string, number>} [baselines] Given for losses, which get scales of their own.
 */

/**
 * The latest point that is not after a step.
 * @type {<T>(points: [number, T][], step: number) => [number, T] | undefined}
 */
export const pointAt = (points, step) => points.findLast(([at]) => at <= step);

export class Chart {
  /** @type {Plot | null} */
  plot = null;

  /**
   * @param {string} label
   * @param {(distance: (step: number) => number) => void} choose Called on a click or a drag.
   */
  constructor(label, choose) {
    this.image = svg("svg", { role: "img", "aria-label": label });
    this.element = html("div", { class: "chart" }, this.image);
    /** @type {(step: number) => number} */
    this.across = (step) => step;
    /** @type {(event: PointerEvent) => void} */
    const point = (event) => {
      const x = event.clientX - this.element.getBoundingClientRect().left;
      if (event.buttons) choose((step) => Math.abs(this.across(step) - x));
    };
    this.element.onpointerdown = point;
    this.element.onpointermove = point;
    new ResizeObserver(() => this.plot && this.draw(this.plot)).observe(this.element);
  }

  /** @param {Plot} plot */
  draw(plot) {
    this.plot = plot;
    const { lines, lastStep, chosenStep } = plot;
    const { clientWidth: width, clientHeight: height } = this.element;
    const baselines = Object.entries(plot.baselines ?? {}).sort(([, a], [, b]) => b - a);
    const values = lines
      .flatMap((line) => line.points)
      .concat(baselines.map(([, y]) => [0, y]))
      .map(([, y]) => y);
    if (!width || !values.length) return refill(this.image);

    const em = Number.parseFloat(getComputedStyle(this.element).fontSize);
    const [left, right, top, bottom] = [3.6 * em, width - 1.2 * em, 0.6 * em, height - 1.8 * em];
    const columns = Math.max(2, (right - left) / (4.5 * em));
    const xScale = plot.baselines ? stepScale(lastStep, columns) : evenScale(0, lastStep, columns);
    const yScale = plot.baselines
      ? lossScale(values, 6)
      : evenScale(0, 1.05 * values.reduce((a, b) => Math.max(a, b)), 4);
    /** @type {(step: number) => number} */
    const x = (step) => left + xScale.at(step) * (right - left);
    /** @type {(value: number) => number} */
    const y = (value) => bottom - yScale.at(value) * (bottom - top);
    /** @type {(value: number, kind: string) => SVGElement} */
    const level = (value, kind) =>
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value), class: kind });
    /** @type {(x: number, y: number, anchor: string, words: string) => SVGElement} */
    const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
    this.across = x;

    let taken = Number.NEGATIVE_INFINITY; // a label moves down, rather than overprint the last
    const names = baselines.map(([name, value]) => {
      taken = Math.max(y(value) - 0.4 * em, taken + 1.1 * em, em);
      return text(right - 0.6 * em, taken, "end", `${name} ${lossText(value, 2)}`);
    });
    refill(
      this.image,
      yScale.ticks.flatMap((value) => [
        level(value, "rule"),
        text(left - 6, y(value) + 0.3 * em, "end", short(value)),
      ]),
      xScale.ticks.map((step) => text(x(step), height - 0.4 * em, "middle", short(step))),
      yScale.logarithmic ? text(left + 6, top + em, "start", "logarithmic scale") : null,
      baselines.map(([, value]) => level(value, "baseline")),
      svg("line", { x1: x(chosenStep), x2: x(chosenStep), y1: top, y2: bottom, class: "cursor" }),
      lines.map((line) => drawnLine(line, chosenStep, ([step, value]) => [x(step), y(value)], em)),
      names,
    );
  }
}

/** @type {(line: Line, chosenStep: number, place: (point: Point) => number[], em: number) => SVGElement} */
function drawnLine({ points, colour, kind }, chosenStep, place, em) {
  /** @type {(point: Point, r: number, role: string) => SVGElement} */
  const circle = (point, r, role) => {
    const [cx, cy] = place(point);
    return svg("circle", { cx, cy, r, class: role, "data-step": point[0] });
  };
  const radius = (points.length > 40 ? 0.16 : 0.26) * em;
  const chosen = kind === "training" ? undefined : pointAt(points, chosenStep);
  return svg(
    "g",
    { class: kind, style: `color:${colour}` },
    svg("polyline", { points: points.map(place).join(" ") }),
    kind === "validation" ? points.map((point) => circle(point, radius, "dot")) : null,
    chosen ? circle(chosen, 0.45 * em, "marker") : null,
  );
}
