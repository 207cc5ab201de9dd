// The key of a chart of several runs, which also picks some of them out.

import { chooser, colour, html, refill, svg } from "./dom.js";

/** @import { Run } from "./contract.js" */

// So that a line does not hide another that takes the same course.
const DASHES = ["", "9 5", "3 5", "14 5 3 5"];

/** @type {(run: Run) => string} */
export const dashesOf = (run) => DASHES[run.colour % DASHES.length];

export class Key {
  element = html("div", { class: "key" });
  /** @type {Set<number>} The colours that are picked. With none, all are. */
  arms = new Set();
  /** @type {string | null} */
  seed = null;

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = changed;
  }

  /** @param {Run} run */
  picks(run) {
    const seed = this.seed === null || this.seed === `${run.settings.seed}`;
    return seed && (!this.arms.size || this.arms.has(run.colour));
  }

  /** @param {Run[]} runs */
  offer(runs) {
    const arms = runs.filter((run, at) => runs.findIndex((r) => r.colour === run.colour) === at);
    for (const picked of this.arms)
      if (!runs.some((run) => run.colour === picked)) this.arms.delete(picked);
    const seeds = [...new Set(runs.map((run) => `${run.settings.seed}`))];
    const options = arms.length < runs.length ? [null, ...seeds] : [null];
    refill(
      this.element,
      arms.map((run) => this.button(run)),
      chooser(
        "seed",
        options.map((seed) => (seed === null ? "every seed" : `seed ${seed}`)),
        (index) => {
          if (this.seed === options[index]) return;
          this.seed = options[index];
          this.changed();
        },
        Math.max(0, options.indexOf(this.seed)),
      ),
    );
  }

  /** @param {Run} run */
  button(run) {
    const stroke = { stroke: colour(run.colour), "stroke-dasharray": dashesOf(run) || "none" };
    const button = html(
      "button",
      { type: "button", "aria-pressed": `${this.arms.has(run.colour)}` },
      svg("svg", { width: 28, height: 4 }, svg("line", { x2: 28, y1: 2, y2: 2, ...stroke })),
      run.arm,
    );
    button.onclick = () => {
      if (!this.arms.delete(run.colour)) this.arms.add(run.colour);
      button.setAttribute("aria-pressed", `${this.arms.has(run.colour)}`);
      this.changed();
    };
    return button;
  }
}
