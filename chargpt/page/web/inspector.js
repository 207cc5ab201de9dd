// Beside the playground's text: what the model thought where a character was chosen.

import { html, note, refill } from "./dom.js";
import { percent } from "./format.js";
import { strongest } from "./probes.js";

/** @import { Insight } from "./engine/messages.js" */
/** @import { Tokenizer } from "./tokenizer.js" */

const SHOWN_CHANCES = 7;

export class Inspector {
  element = html("aside", { id: "inspector" });
  head = 0;

  /** @param {Tokenizer} tokenizer */
  constructor(tokenizer) {
    this.tokenizer = tokenizer;
    this.say();
  }

  say(
    text = "Choose any character of the text, by a click or the arrow keys, to see what else the model thought likely there, and where it looked.",
  ) {
    refill(this.element, note(text));
  }

  /**
   * @param {Insight} insight
   * @param {number} chosenId
   * @param {string[]} context The text of each token that the model saw.
   * @param {(weights: Float32Array) => void} shade
   */
  show({ chances, heads }, chosenId, context, shade) {
    const buttons = heads.map(({ name, weights }, index) => {
      const button = html(
        "button",
        { type: "button", class: "head" },
        html("span", {}, name),
        html("code", {}, strongest(weights, context)),
      );
      button.onclick = () => pick(index);
      return button;
    });
    /** @param {number} index */
    const pick = (index) => {
      this.head = index;
      for (const [other, button] of buttons.entries()) button.ariaPressed = `${other === index}`;
      shade(heads[index].weights);
    };
    pick(this.head);
    refill(
      this.element,
      html("h3", {}, "What it thought likely here"),
      this.bars(chances, chosenId),
      html("h3", {}, "Where each head looked"),
      html("div", { class: "heads" }, buttons),
    );
  }

  /** @type {(chances: Float32Array, chosenId: number) => HTMLElement} */
  bars(chances, chosenId) {
    const likeliest = [...chances.keys()]
      .sort((a, b) => chances[b] - chances[a])
      .slice(0, SHOWN_CHANCES);
    const rows = [...new Set([...likeliest, chosenId])].map((id) =>
      html(
        "li",
        { class: id === chosenId ? "taken" : "" },
        html("code", {}, this.tokenizer.name(id)),
        html("span", { class: "bar" }, html("span", { style: `width:${100 * chances[id]}%` })),
        html("span", {}, percent(chances[id])),
      ),
    );
    return html("ol", { class: "chances" }, rows);
  }
}
