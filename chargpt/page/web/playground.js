// Type a prompt, and the model in the page goes on with it.

import { html, note, refill, section } from "./dom.js";
import { grouped, visible } from "./format.js";
import { Inspector } from "./inspector.js";
import { Passage } from "./passage.js";
import { Tokenizer } from "./tokenizer.js";

/** @import { Model, Welcome } from "./contract.js" */
/** @import { Answer, Drawn, Insight, Request } from "./engine/messages.js" */

const LIST_ITEMS = 12;
const MOST_TOKENS = 20000; // in a prompt, and in what is written

/**
 * One text on show. Its first `hidden` ids come before it, and are not shown.
 * @typedef {object} Sample
 * @property {number[]} ids
 * @property {number[]} sawFrom For each id, where the context of its prediction began.
 * @property {number} hidden
 * @property {(id: number) => string} decode
 * @property {Passage} passage
 */

/** @type {(changes: Map<string, string>) => string} */
function inOtherWords(changes) {
  const replaced = [...changes].filter(([, read]) => read);
  const pairs = replaced.map(([typed, read]) => `“${visible(typed)}” as “${visible(read)}”`);
  return [
    replaced.length &&
      `It knows only some characters, so it reads ${pairs.slice(0, 8).join(", ")}.`,
    replaced.length < changes.size && "It knows no spaces, so they are left out.",
  ]
    .filter(Boolean)
    .join(" ");
}

/** @type {(text: string) => Promise<boolean>} */
async function toClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page in a frame, or on a site without HTTPS, has only the older way.
    const field = html("textarea", { readonly: "", style: "position:fixed;top:0;opacity:0" });
    field.value = text;
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

export class Playground {
  /** @type {Sample[]} */
  samples = [];
  /** @type {{ sample: Sample, from: number, to: number } | null} The ids of one character. */
  chosen = null;
  /** @type {{ ids: number[], hidden: number }} */
  beginning = { ids: [], hidden: 0 };
  writeJob = 0;
  inspectJob = 0;
  inspecting = false;

  /**
   * @param {Model} model
   * @param {string} workerSource
   * @param {Welcome | null} welcome
   */
  constructor(model, workerSource, welcome) {
    this.model = model;
    this.tokenizer = new Tokenizer(model.vocabulary);
    this.inspector = new Inspector(this.tokenizer);
    const { items } = model.vocabulary;
    const placeholder = items
      ? "The first letters, or nothing"
      : "A few words to begin with, or nothing";
    this.prompt = html("textarea", {
      rows: items ? 1 : 2,
      maxlength: MOST_TOKENS,
      placeholder,
      "aria-label": "Prompt",
      spellcheck: "false",
      autocorrect: "off",
      ...(items && { autocapitalize: "none", enterkeyhint: "go" }),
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
    this.copy = html("button", { type: "button", disabled: "" }, "Copy");
    this.message = html("p", { class: "note", role: "status" }, "Checking the model…");
    this.output = html("div", { id: "output", class: items ? "items" : "" });
    const task = items
      ? "Type how an item begins, and press Write: it makes up items that begin so."
      : "Type how a text begins, and press Write: it goes on from there.";
    const when = model.step === null ? "" : `, as it was at step ${grouped(model.step)}`;
    const which = `This is the model of ${model.name}${when}, with ${grouped(model.parameters)} parameters. `;
    this.element = section(
      "playground",
      welcome ? "Try it" : "Playground",
      `${welcome ? "" : which}${task} It runs in this page, and nothing that you type leaves it.`,
      this.examples(welcome?.prompts ?? []),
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

  /** @param {string[]} prompts */
  examples(prompts) {
    const buttons = prompts.map((prompt) => {
      const button = html("button", { type: "button" }, prompt);
      button.onclick = () => {
        this.prompt.value = prompt;
        this.write.click();
      };
      return button;
    });
    return prompts.length ? html("p", { class: "examples" }, "For example:", buttons) : null;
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
        html("span", { class: "actions" }, this.write, this.stop, this.copy),
        html("label", {}, "Temperature", this.temperature, degrees),
        html("label", {}, this.model.vocabulary.items ? "Items" : "Length", this.length),
      ),
      note("Temperature is how daring it is: low keeps to its safest guess, and high is wild."),
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      this.begin();
    };
    this.prompt.onkeydown = (event) => {
      const sends = this.model.vocabulary.items ? !event.shiftKey : event.ctrlKey || event.metaKey;
      if (event.key !== "Enter" || event.isComposing || !sends) return;
      event.preventDefault();
      this.write.click();
    };
    this.stop.onclick = () => this.end();
    this.copy.onclick = () => this.copyText();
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
    const warning = `This page can't run the model faithfully, so it writes nothing: ${fault}.`;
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
    this.message.textContent = inOtherWords(changes);

    const hidden = items || !ids.length ? 1 : 0;
    this.beginning = { ids: hidden ? [start, ...ids] : ids, hidden };
    this.samples = [];
    this.chosen = null;
    this.inspector.close();
    refill(this.output);
    this.output.classList.add("writing");
    this.bringIntoView(this.newSample().passage);
    this.stop.disabled = this.copy.disabled = false;
    this.copy.textContent = "Copy";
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

  /**
   * To where the writing begins, which on a phone is below the controls, or behind the keyboard.
   * @param {Passage} passage
   */
  bringIntoView(passage) {
    if (matchMedia("(pointer: coarse)").matches) this.prompt.blur();
    const { top } = (passage.characters.at(-1)?.span ?? passage.element).getBoundingClientRect();
    if (top > 0.65 * innerHeight) scrollBy(0, top - 0.5 * innerHeight);
  }

  async copyText() {
    const text = this.samples.map(({ passage }) => passage.texts.join("")).join("\n");
    this.copy.textContent = (await toClipboard(text)) ? "Copied" : "Can't copy";
  }

  end() {
    this.output.classList.remove("writing");
    this.writeJob++;
    this.stop.disabled = true;
    this.send({ kind: "stop" });
  }

  newSample() {
    const { ids, hidden } = this.beginning;
    const blockSize = this.model.config.block_size;
    const passage = new Passage("What the model wrote", ({ from, to }) => {
      if (this.chosen && this.chosen.sample !== sample) this.chosen.sample.passage.clear();
      this.chosen = { sample, from: hidden + from, to: hidden + to };
      this.inspectJob++;
      this.inspect();
    });
    /** @type {Sample} */
    const sample = {
      ids: ids.slice(0, hidden),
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
    for (const { id, sawFrom } of tokens) {
      sample.ids.push(id);
      sample.sawFrom.push(sawFrom);
    }
    sample.passage.append(pieces, kind);
  }

  inspect() {
    if (!this.chosen || this.inspecting) return;
    const { sample, from, to } = this.chosen;
    if (!from) {
      sample.passage.shade([]);
      const reason = "Nothing comes before the first character, so the model had no guess.";
      return this.inspector.open(sample.passage, note(reason));
    }
    this.inspecting = true;
    const guesses = sample.ids.slice(from, to).map((id, offset) => ({
      id,
      context: sample.ids.slice(sample.sawFrom[from + offset], from + offset),
    }));
    this.send({ kind: "inspect", job: this.inspectJob, guesses });
  }

  /** @param {Insight} insight */
  reveal(insight) {
    if (!this.chosen || this.chosen.sample.passage.chosen < 0) return;
    const { sample, from, to } = this.chosen;
    const first = sample.sawFrom[from] - sample.hidden;
    this.inspector.show(insight, sample.ids.slice(from, to), sample.passage, first);
  }
}
