// Choosing a text: a built-in one, or files that are dropped in, or words that are pasted.

import { html } from "../dom.js";
import { grouped } from "../format.js";
import { action, ask, messageOf, offer, problemBox, setText } from "./parts.js";

/** @import { Texts } from "./contract.js" */

export class TextChooser {
  /** @type {Texts} */
  texts = [];
  own = "The preset's own";
  mostBytes = 0;
  arrived = Promise.resolve(true); // whether an upload that is under way comes through
  select = html("select", { id: "text" });
  problem = problemBox();
  reading = html("pre", { id: "reading", tabindex: 0, "aria-label": "What was read" });
  readingBox = html("details", {}, html("summary", {}, "What is read"), this.reading);

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = this.select.onchange = changed;
    const picker = html("input", { type: "file", multiple: "", hidden: "" });
    picker.onchange = () => {
      this.upload([...(picker.files ?? [])]);
      picker.value = "";
    };
    const pasted = html("textarea", { rows: 5, "aria-label": "Your text" });
    const use = action("Use this text", this.problem, async () => {
      const words = pasted.value.match(/[\p{L}\p{N}]+/gu)?.slice(0, 4) ?? ["pasted"];
      await this.upload([new File([pasted.value], `${words.join("-").slice(0, 40)}.txt`)]);
    });
    this.element = html(
      "div",
      { class: "step" },
      html("h2", {}, html("label", { for: "text" }, "Text")),
      html(
        "div",
        { class: "row" },
        this.select,
        action("Add files", this.problem, () => picker.click()),
      ),
      picker,
      html(
        "details",
        {},
        html("summary", {}, "Paste a text, or drop files on the page"),
        pasted,
        use,
      ),
      this.readingBox,
      this.problem,
    );
    document.ondragover = (event) =>
      event.dataTransfer?.types.includes("Files") ? event.preventDefault() : undefined;
    document.ondrop = (event) => {
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      const folders = [...event.dataTransfer.items].some((i) => i.webkitGetAsEntry()?.isDirectory);
      if (folders) setText(this.problem, "Drop in the files, and not the folder that holds them.");
      else this.upload([...event.dataTransfer.files]);
    };
  }

  /**
   * A text that is gone stays chosen, and is refused: no other may take its place unseen.
   * @type {(texts: Texts, chosen?: string, own?: string) => void}
   */
  list(texts, chosen = this.select.value, own = this.own) {
    [this.texts, this.own] = [texts, own];
    /** @type {Texts} */
    const options = [...texts, ["", own]];
    if (!options.some(([source]) => source === chosen)) options.push([chosen, "(deleted)"]);
    offer(this.select, options);
    this.select.value = chosen;
  }

  /** @param {File[]} files */
  async upload(files) {
    if (!files.length) return;
    this.select.setAttribute("aria-busy", "true");
    this.arrived = this.send(files);
    await this.arrived;
    this.arrived = Promise.resolve(true);
    this.select.removeAttribute("aria-busy");
  }

  /** @type {(files: File[]) => Promise<boolean>} */
  async send(files) {
    setText(this.problem, "");
    const bytes = files.reduce((sum, file) => sum + file.size, 0);
    const body = new FormData();
    for (const file of files) body.append("file", file);
    try {
      if (bytes > this.mostBytes)
        throw new Error(
          `That is ${grouped(bytes)} bytes, and the limit is ${grouped(this.mostBytes)}. For more, pass the files to train.py as --data.`,
        );
      const { source, texts } = await ask("text", body);
      this.list(texts, source);
      this.readingBox.open = true;
      this.changed();
      return true;
    } catch (error) {
      setText(this.problem, messageOf(error));
      return false;
    }
  }
}
