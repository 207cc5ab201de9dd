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

  /** @type {(texts: Texts, own?: string) => void} */
  list(texts, own = this.own) {
    [this.texts, this.own] = [texts, own];
    offer(this.select, [...texts, ["", own]]);
  }

  /** @param {File[]} files */
  async upload(files) {
    if (!files.length) return;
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
      this.list(texts);
      this.select.value = source;
      this.readingBox.open = true;
      this.changed();
    } catch (error) {
      setText(this.problem, messageOf(error));
    }
  }
}
