// A chart. It is drawn at its size on screen, so its labels are always legible. No label lies
// where a line can: all are in the margins.

import { html, refill, svg } from "./dom.js";
import { grouped, lossText, short } from "./format.js";

/** @import { Point } from "./contract.js" */
/** @import { Scale } from "./scales.js" */

/**
 * @typedef {object} Line
 * @property {Point[]} points
 * @property {string} colour
 * @property {"validation" | "rough" | "training" | "seeds" | "plain"} kind
 * @property {string} [dashes]
 * @property {boolean} [faded]
 * @property {Point[]} [joined] The points that the line goes through, if not all.
 * @property {Point} [marked]
 */

/**
 * @typedef {object} Plot
 * @property {Line[]} lines
 * @property {(room: number) => Scale} x Given the number of labels that there is room for.
 * @property {Scale} y
 * @property {string} xTitle
 * @property {string} yTitle
 * @property {number[]} [levels] Dashed lines across it.
 * @property {number} [cursor] The chosen step.
 * @property {number | null} [best] The best step.
 */

/**
 * The latest point that is not after a step.
 * @type {<T>(points: [number, T][], step: number) => [number, T] | undefined}
 */
export const pointAt = (points, step) => points.findLast(([at]) => at <= step);

/** @type {(lines: Line[]) => number[]} */
export const valuesOf = (lines) => lines.flatMap((line) => line.points.map(([, value]) => value));

export class Chart {
  /** @type {Plot | null} */
  plot = null;

  /**
   * @param {string} label
   * @param {(distance: (step: number) => number) => void} [choose] On a click, a tap or a drag.
   */
  constructor(label, choose) {
    this.image = svg("svg", { role: "img", "aria-label": label });
    this.element = html("div", { class: "chart" }, this.image);
    /** @type {(step: number) => number} */
    this.across = (step) => step;
    /** @type {(event: MouseEvent) => void} */
    const point = (event) => {
      const x = event.clientX - this.element.getBoundingClientRect().left;
      choose?.((step) => Math.abs(this.across(step) - x));
    };
    this.element.onclick = point;
    // A finger that moves is scrolling the page.
    this.element.onpointermove = (event) =>
      event.pointerType === "mouse" && event.buttons ? point(event) : undefined;
    new ResizeObserver(() => this.draw(this.plot)).observe(this.element);
  }

  /** @param {Plot | null} plot */
  draw(plot) {
    this.plot = plot;
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!plot || !width) return refill(this.image);

    const { levels = [], cursor, best } = plot;
    const em = Number.parseFloat(getComputedStyle(this.element).fontSize);
    const [left, right] = [4.6 * em, width - (levels.length ? 3 : 1.6) * em];
    const [top, bottom] = [1.4 * em, height - 3 * em];
    const xScale = plot.x(Math.max(2, (right - left) / (4 * em)));
    /** @type {(step: number) => number} */
    const x = (step) => left + xScale.at(step) * (right - left);
    /** @type {(value: number) => number} */
    const y = (value) => Math.max(-1e4, bottom - plot.y.at(value) * (bottom - top));
    /** @type {(value: number, kind: string) => SVGElement} */
    const level = (value, kind) =>
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value), class: kind });
    /** @type {(step: number, kind: string) => SVGElement} */
    const upright = (step, kind) =>
      svg("line", { x1: x(step), x2: x(step), y1: top, y2: bottom, class: kind });
    /** @type {(x: number, y: number, anchor: string, words: string, more?: object) => SVGElement} */
    const text = (x, y, anchor, words, more) =>
      svg("text", { x, y, "text-anchor": anchor, ...more }, words);
    /** @type {(title: string, scale: Scale) => string} */
    const titled = (title, scale) => (scale.logarithmic ? `${title} (logarithmic)` : title);
    this.across = x;

    let taken = 0; // a label moves down, rather than overprint the last
    const levelLabels = levels
      .toSorted((a, b) => b - a)
      .map((value) => {
        taken = Math.max(y(value) + 0.3 * em, taken + 1.1 * em);
        return text(right + 0.6 * em, taken, "start", lossText(value, 2));
      });
    const bestMark =
      typeof best === "number"
        ? [
            upright(best, "best"),
            text(
              Math.min(x(best), width - 4.5 * em),
              top - 0.5 * em,
              "middle",
              `best: step ${grouped(best)}`,
              { class: "best" },
            ),
          ]
        : null;
    const [from, tall] = [top - 0.4 * em, bottom - top + 0.8 * em];
    refill(
      this.image,
      plot.y.ticks.flatMap((value) => [
        level(value, "rule"),
        text(left - 0.6 * em, y(value) + 0.3 * em, "end", short(value)),
      ]),
      xScale.ticks.map((step) => text(x(step), bottom + 1.3 * em, "middle", short(step))),
      text((left + right) / 2, height - 0.4 * em, "middle", titled(plot.xTitle, xScale)),
      text(-(top + bottom) / 2, em, "middle", titled(plot.yTitle, plot.y), {
        transform: "rotate(-90)",
      }),
      levels.map((value) => level(value, "baseline")),
      levelLabels,
      cursor !== undefined && x(cursor) >= left ? upright(cursor, "cursor") : null,
      bestMark,
      svg(
        "svg", // which cuts off what lies beyond the scale
        { y: from, width, height: tall, viewBox: `0 ${from} ${width} ${tall}` },
        plot.lines.map((line) => drawnLine(line, ([step, value]) => [x(step), y(value)], em)),
      ),
    );
  }
}

/** @type {(line: Line, place: (point: Point) => number[], em: number) => SVGElement} */
function drawnLine({ points, joined = points, colour, kind, dashes, faded, marked }, place, em) {
  /** @type {(point: Point, r: number, role: string) => SVGElement} */
  const circle = (point, r, role) => {
    const [cx, cy] = place(point);
    return svg("circle", { cx, cy, r, class: role, "data-step": point[0] });
  };
  const radius = (points.length > 40 ? 0.16 : 0.26) * em;
  const dotted = kind === "training" || kind === "plain" ? [] : points;
  return svg(
    "g",
    { class: faded ? `${kind} faded` : kind, style: `color:${colour}` },
    svg("polyline", { points: joined.map(place).join(" "), "stroke-dasharray": dashes || "none" }),
    dotted.map((point) => circle(point, radius, kind === "rough" ? "hollow" : "dot")),
    marked && !faded ? circle(marked, 0.45 * em, "marker") : null,
  );
}
