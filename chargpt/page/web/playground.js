// Type a prompt, and the model in the page goes on with it.

import { html, refill, section } from "./dom.js";
import { grouped, visible } from "./format.js";
import { Inspector } from "./inspector.js";
import { Passage } from "./passage.js";
import { Tokenizer } from "./tokenizer.js";

/** @import { Model } from "./contract.js" */
/** @import { Answer, Drawn, Insight, Request } from "./engine/messages.js" */

const LIST_ITEMS = 12;
const MOST_TOKENS = 20000; // in a prompt, and in what is written

/**
 * One text on show. Its first `hidden` ids come before it, and are not shown.
 * @typedef {object} Sample
 * @property {number[]} ids
 * @property {string[]} pieces
 * @property {number[]} sawFrom For each id, where the context of its prediction began.
 * @property {number} hidden
 * @property {(id: number) => string} decode
 * @property {Passage} passage
 */

export class Playground {
  /** @type {Sample[]} */
  samples = [];
  /** @type {{ sample: Sample, index: number } | null} */
  chosen = null;
  /** @type {{ ids: number[], hidden: number }} */
  beginning = { ids: [], hidden: 0 };
  writeJob = 0;
  inspectJob = 0;
  inspecting = false;

  /**
   * @param {Model} model
   * @param {string} workerSource
   */
  constructor(model, workerSource) {
    this.model = model;
    this.tokenizer = new Tokenizer(model.vocabulary);
    this.inspector = new Inspector(this.tokenizer);
    const { items } = model.vocabulary;
    const placeholder = items
      ? "How each item begins, or nothing"
      : "How the text begins, or nothing";
    this.prompt = html("textarea", {
      rows: items ? 1 : 2,
      maxlength: MOST_TOKENS,
      placeholder,
      "aria-label": "Prompt",
      spellcheck: "false",
    });
    this.temperature = html("input", {
      type: "range",
      min: 0,
      max: 2,
      step: 0.05,
      value: 0.8,
      "aria-label": "Temperature",
    });
    this.length = html("input", {
      type: "number",
      min: 1,
      max: items ? 200 : MOST_TOKENS,
      value: items ? LIST_ITEMS : 600,
      required: "",
    });
    this.write = html("button", { class: "main", disabled: "" }, "Write");
    this.stop = html("button", { type: "button", disabled: "" }, "Stop");
    this.message = html("p", { class: "note", role: "status" }, "Checking the model…");
    this.output = html("div", { id: "output", class: items ? "items" : "" });
    this.element = section(
      "playground",
      "Playground",
      `The model of ${model.name}, with ${grouped(model.parameters)} parameters, runs in this page. Nothing that you type leaves it.`,
      this.controls(),
      this.message,
      html("div", { class: "play" }, this.output, this.inspector.element),
    );

    this.worker = new Worker(
      URL.createObjectURL(new Blob([workerSource], { type: "text/javascript" })),
    );
    this.worker.onmessage = ({ data }) => this.receive(data);
    this.worker.onerror = (event) => this.refuse(event.message ?? "the browser would not start it");
    this.send({ kind: "load", model });
  }

  controls() {
    const degrees = html("output", {}, this.temperature.value);
    this.temperature.oninput = () => refill(degrees, this.temperature.value);
    const form = html(
      "form",
      {},
      this.prompt,
      html(
        "div",
        { class: "controls" },
        html("span", {}, this.write, this.stop),
        html("label", {}, "Temperature", this.temperature, degrees),
        html("label", {}, this.model.vocabulary.items ? "Items" : "Length", this.length),
      ),
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      this.begin();
    };
    this.prompt.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      this.write.click();
    };
    this.stop.onclick = () => this.end();
    return form;
  }

  /** @param {Request} request */
  send(request) {
    this.worker.postMessage(request);
  }

  /** @param {Answer} answer */
  receive(answer) {
    if (answer.kind === "loaded") {
      if (answer.fault) return this.refuse(answer.fault);
      this.message.textContent = "";
      this.write.disabled = false;
    } else if (answer.kind === "inspected") {
      this.inspecting = false;
      if (answer.job === this.inspectJob) this.reveal(answer.insight);
      else this.inspect(); // another character has been chosen since
    } else if (answer.job === this.writeJob) {
      if (answer.kind === "done") this.end();
      else this.extend(this.samples[answer.sample] ?? this.newSample(), answer.tokens);
    }
  }

  /** @param {string} fault */
  refuse(fault) {
    const warning = `This page can't run the model as PyTorch does: ${fault}. It will not generate; sample.py still does.`;
    this.element.replaceChildren(
      html("h2", {}, "Playground"),
      html("p", { class: "warning", role: "alert" }, warning),
    );
  }

  begin() {
    const { items, start, stop, longest, length } = this.model.vocabulary;
    const { ids, unknown, changes } = this.tokenizer.encode(
      items ? this.prompt.value.replace(/^\n+|\n+$/g, "") : this.prompt.value,
    );
    this.message.textContent = unknown.length
      ? `The model has never seen ${unknown.slice(0, 8).map(visible).join(" ")}. Leave that out.`
      : items && (ids.length >= longest || ids.includes(start))
        ? `Type the start of one item, in under ${longest} characters.`
        : "";
    this.message.className = this.message.textContent ? "warning" : "note";
    if (this.message.textContent) return;
    if (changes.size) {
      const [typed, read] = [changes.keys(), changes.values()].map((characters) =>
        [...characters].slice(0, 8).map(visible).join(" "),
      );
      this.message.textContent = `The model has never seen ${typed}, so it reads ${read}.`;
    }

    const hidden = items || !ids.length ? 1 : 0;
    this.beginning = { ids: hidden ? [start, ...ids] : ids, hidden };
    this.samples = [];
    this.chosen = null;
    this.inspector.say();
    refill(this.output);
    this.newSample();
    this.stop.disabled = false;
    const amount = this.length.valueAsNumber;
    const size = items ? { samples: amount, length } : { samples: 1, length: amount };
    const order = {
      prompt: this.beginning.ids,
      temperature: this.temperature.valueAsNumber,
      stop,
      ...size,
    };
    this.send({ kind: "write", job: ++this.writeJob, order });
  }

  end() {
    this.writeJob++;
    this.stop.disabled = true;
    this.send({ kind: "stop" });
  }

  newSample() {
    const { ids, hidden } = this.beginning;
    const blockSize = this.model.config.block_size;
    const passage = new Passage("What the model wrote", (token) => {
      if (this.chosen && this.chosen.sample !== sample) this.chosen.sample.passage.clear();
      this.chosen = { sample, index: hidden + token };
      this.inspectJob++;
      this.inspect();
    });
    /** @type {Sample} */
    const sample = {
      ids: ids.slice(0, hidden),
      pieces: hidden ? [""] : [],
      sawFrom: hidden ? [0] : [],
      hidden,
      decode: this.tokenizer.decoder(),
      passage,
    };
    const typed = ids.map((id, index) => ({ id, sawFrom: Math.max(0, index - blockSize) }));
    this.extend(sample, typed.slice(hidden), "typed");
    this.samples.push(sample);
    this.output.append(passage.element);
    return sample;
  }

  /** @type {(sample: Sample, tokens: Drawn[], kind?: string) => void} */
  extend(sample, tokens, kind) {
    const pieces = tokens.map(({ id }) => sample.decode(id));
    for (const [index, { id, sawFrom }] of tokens.entries()) {
      sample.ids.push(id);
      sample.sawFrom.push(sawFrom);
      sample.pieces.push(pieces[index]);
    }
    sample.passage.append(pieces, kind);
  }

  inspect() {
    if (!this.chosen || this.inspecting) return;
    const { sample, index } = this.chosen;
    if (!index) {
      sample.passage.shade(() => 0);
      return this.inspector.say(
        "Nothing comes before the first character, so the model had no guess.",
      );
    }
    this.inspecting = true;
    this.send({
      kind: "inspect",
      job: this.inspectJob,
      ids: sample.ids.slice(sample.sawFrom[index], index),
    });
  }

  /** @param {Insight} insight */
  reveal(insight) {
    if (!this.chosen) return;
    const { sample, index } = this.chosen;
    const from = sample.sawFrom[index];
    this.inspector.show(insight, sample.ids[index], sample.pieces.slice(from, index), (weights) =>
      sample.passage.shade((token) => weights[sample.hidden + token - from] ?? 0),
    );
  }
}
