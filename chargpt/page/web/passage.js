// A text whose characters can be shaded, and chosen by pointer or by arrow keys.

import { html } from "./dom.js";

export class Passage {
  /** @type {{ span: HTMLElement, from: number, to: number }[]} The tokens of each character. */
  characters = [];
  tokens = 0;
  chosen = -1;

  /**
   * @param {string} label
   * @param {((token: number) => void)} [choose] Gets the first token of the chosen character.
   */
  constructor(label, choose) {
    this.choose = choose;
    this.element = html("pre", { class: "passage", role: "group", "aria-label": label });
    if (!choose) return;
    this.element.tabIndex = 0;
    this.element.onclick = ({ target }) =>
      this.select(this.characters.findIndex(({ span }) => span === target));
    this.element.onkeydown = (event) => {
      const last = this.characters.length - 1;
      const next = {
        ArrowLeft: this.chosen < 0 ? last : this.chosen - 1,
        ArrowRight: this.chosen + 1,
        Home: 0,
        End: last,
      }[event.key];
      if (next === undefined || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.select(next);
    };
  }

  /**
   * A token with no text is a part of the next character, as the first bytes of one are.
   * @type {(pieces: string[], kind?: string) => this}
   */
  append(pieces, kind = "") {
    const box = this.element;
    const following = box.scrollTop + box.clientHeight > box.scrollHeight - 8;
    for (const piece of pieces) {
      this.tokens++;
      if (!piece) continue;
      const span = html("span", { class: piece.includes("\n") ? `${kind} break` : kind }, piece);
      this.characters.push({ span, from: this.characters.at(-1)?.to ?? 0, to: this.tokens });
      this.element.append(span);
    }
    if (following && this.choose) box.scrollTop = box.scrollHeight;
    return this;
  }

  /** @param {number} index */
  select(index) {
    if (!this.characters[index]) return;
    this.choose?.(this.characters[index].from);
    this.mark(index);
    this.characters[index].span.scrollIntoView({ block: "nearest" });
  }

  clear() {
    this.mark(-1);
    this.shade(() => 0);
  }

  /** @param {number} index */
  mark(index) {
    this.characters[this.chosen]?.span.classList.remove("chosen");
    this.characters[index]?.span.classList.add("chosen");
    this.chosen = index;
  }

  /**
   * `strength` gives each token's, from 0 to 1.
   * @param {(token: number) => number} strength
   */
  shade(strength) {
    for (const { span, from, to } of this.characters) {
      let sum = 0;
      for (let token = from; token < to; token++) sum += strength(token);
      if (sum > 0.002)
        span.style.setProperty("--shade", `${Math.round(100 * Math.sqrt(Math.min(1, sum)))}%`);
      else span.style.removeProperty("--shade");
    }
  }
}
