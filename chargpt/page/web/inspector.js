// Beside the playground's text, or over a phone's lower half: what the model thought at a character.

import { html, note, refill } from "./dom.js";
import { percent } from "./format.js";
import { placeName, strongest } from "./places.js";

/** @import { Insight } from "./engine/messages.js" */
/** @import { Passage } from "./passage.js" */
/** @import { Tokenizer } from "./tokenizer.js" */

const SHOWN_PROBS = 7;

export class Inspector {
  element = html("aside", { id: "inspector" });
  head = 0;

  /** @param {Tokenizer} tokenizer */
  constructor(tokenizer) {
    this.tokenizer = tokenizer;
    this.close();
  }

  close() {
    this.element.className = "";
    refill(
      this.element,
      note(
        "Tap or click any character of the text, to see what else the model might have written there, and where it looked.",
      ),
    );
  }

  /** @type {(passage: Passage, ...content: (HTMLElement | null)[]) => void} */
  open(passage, ...content) {
    const button = html("button", { type: "button", class: "close" }, "Close");
    button.onclick = () => {
      passage.clear();
      this.close();
    };
    this.element.className = "open";
    refill(this.element, button, content);
    passage.characters[passage.chosen]?.span.scrollIntoView({ block: "nearest" });
  }

  /**
   * @param {Insight} insight
   * @param {number[]} ids Of the passage's chosen character.
   * @param {Passage} passage
   * @param {number} first The passage's token at which the model's view began.
   */
  show({ probs, whole, heads }, ids, passage, first) {
    const { texts } = passage;
    const shares = heads.map(({ weights }) =>
      passage.totals((token) => weights[token - first] ?? 0),
    );
    const buttons = heads.map(({ name }, index) => {
      const button = html(
        "button",
        { type: "button", class: "head" },
        html("span", { class: "note" }, name),
        html("span", {}, strongest(shares[index], texts)),
      );
      button.onclick = () => pick(index);
      return button;
    });
    /** @param {number} index */
    const pick = (index) => {
      this.head = index;
      for (const [other, button] of buttons.entries())
        button.setAttribute("aria-pressed", `${other === index}`);
      passage.shade(shares[index]);
    };
    pick(this.head);
    const named = placeName(texts, passage.chosen);
    const inBytes = `This model writes that character as ${ids.length} bytes. These were its probabilities for the first.`;
    this.open(
      passage,
      html("h3", {}, "It gave ", named, ` a probability of ${percent(whole)}`),
      ids.length > 1 ? note(inBytes) : null,
      this.bars(probs, ids[0]),
      html("h3", {}, "Where it looked, as it guessed"),
      note(
        "A head is one of the model's ways of looking back. Choose one: the stronger the colour in the text, the more it looked there.",
      ),
      html("div", { class: "heads" }, buttons),
    );
  }

  /** @type {(probs: Float32Array, chosenId: number) => HTMLElement} */
  bars(probs, chosenId) {
    const likeliest = [...probs.keys()].sort((a, b) => probs[b] - probs[a]).slice(0, SHOWN_PROBS);
    const rows = [...new Set([...likeliest, chosenId])].map((id) =>
      html(
        "li",
        { class: id === chosenId ? "taken" : "" },
        html("code", {}, this.tokenizer.name(id)),
        html("span", { class: "bar" }, html("span", { style: `width:${100 * probs[id]}%` })),
        html("span", {}, percent(probs[id])),
      ),
    );
    return html("ol", { class: "probs" }, rows);
  }
}
