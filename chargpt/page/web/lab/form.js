// The next run: a text, a preset or an earlier run, and the settings that are changed from it.

import { html, note, refill } from "../dom.js";
import { action, ask, copyable, messageOf, offer, problemBox, setText } from "./parts.js";
import { TextChooser } from "./texts.js";

/** @import { Check, FieldData, FormFields, LabData } from "./contract.js" */
/** @typedef {{ preset: string, card: string, text: string, changes: Record<string, string> }} Draft */

const TYPING_MILLISECONDS = 300;
const FIRST_DRAFT = { preset: "quick", card: "", text: "builtin:shakespeare", changes: {} };

class Field {
  problem = problemBox();

  /**
   * @param {FieldData} data
   * @param {() => void} changed
   */
  constructor(data, changed) {
    const { name, help, value, choices, by_auto: byAuto } = data;
    this.data = data;
    const attributes = {
      id: `setting-${name}`,
      "aria-describedby": `help-${name} problem-${name}`,
    };
    this.input = choices.length
      ? html("select", attributes)
      : html("input", { ...attributes, spellcheck: "false", placeholder: byAuto ? "auto" : value });
    if (this.input instanceof HTMLSelectElement)
      offer(
        this.input,
        [...new Set([value, ...choices])].map((choice) => [choice, choice || "auto"]),
      );
    this.input.value = value;
    this.input.oninput = changed;
    this.problem.id = `problem-${name}`;
    this.element = html(
      "div",
      { class: "field" },
      html("label", { for: attributes.id }, name),
      this.input,
      html("p", { id: `help-${name}`, class: "note" }, help),
      this.problem,
    );
  }

  /** An empty field has the config's value, as its placeholder shows. */
  get isChanged() {
    return ![this.data.value, ""].includes(this.input.value.trim());
  }

  /** @param {string} problem */
  show(problem) {
    setText(this.problem, problem);
    this.input.setAttribute("aria-invalid", `${Boolean(problem)}`);
    this.element.classList.toggle("changed", this.isChanged);
  }
}

export class Form {
  /** @type {Draft} It is kept through a reload. */
  draft = JSON.parse(sessionStorage.getItem("draft") ?? "null") ?? FIRST_DRAFT;
  /** @type {Field[]} */
  fields = [];
  code = ""; // the version that the fields are of
  asked = 0; // an answer counts only if nothing has been asked since
  timer = 0;
  loaded = Promise.resolve(); // it fails if the form could not be had
  texts = new TextChooser(() => this.changed());
  base = html("select", { id: "preset" });
  purpose = note("");
  inSight = html("div");
  others = html("div");
  more = html("details", {}, html("summary", {}, "All the other settings"), this.others);
  size = html("p", { id: "size", role: "status" });
  advice = note("");
  command = html("code", { class: "command" });
  problem = problemBox();

  /** @param {() => void} started */
  constructor(started) {
    this.base.onchange = () => {
      if (this.base.value) this.startFrom({ preset: this.base.value, card: "" });
    };
    const start = action("Start", this.problem, async () => {
      // What is on its way must come first, or the run would be of what was chosen before.
      if (!(await this.texts.arrived)) return;
      await this.loaded;
      const answer = await this.check("start");
      if (!answer.problems.length) return started();
      const blamed = this.fields.find((field) => field.problem.textContent);
      blamed?.input.focus();
    });
    start.className = "main";
    this.element = html(
      "div",
      { id: "form", role: "form", "aria-label": "The next run" },
      this.texts.element,
      html(
        "div",
        { class: "step" },
        html("h2", {}, html("label", { for: "preset" }, "Preset")),
        html("div", { class: "row" }, this.base),
        this.purpose,
        this.inSight,
        this.more,
        html(
          "details",
          {},
          html("summary", {}, "The same in a terminal"),
          copyable(this.command, this.problem),
        ),
        this.advice,
      ),
      html(
        "div",
        { class: "start" },
        this.problem,
        html("div", { class: "row" }, start, this.size),
      ),
    );
    this.element.onkeydown = ({ key, target }) => {
      if (key === "Enter" && target instanceof HTMLInputElement) start.click();
    };
  }

  /** @param {LabData} data */
  update({ texts, most_bytes: mostBytes, code, cards }) {
    this.texts.mostBytes = mostBytes;
    this.texts.list(texts);
    if (code === this.code) return;
    this.code = code;
    const gone = this.draft.card && !cards.some((card) => card.name === this.draft.card);
    this.load(gone ? FIRST_DRAFT : this.draft);
  }

  /**
   * Another preset keeps the text, if it can learn from that. A run brings its own.
   * @param {{ preset: string, card: string }} base
   */
  async startFrom(base) {
    await this.load({ ...base, text: this.draft.text, changes: {} }, ({ data, task }) => {
      const text = this.texts.select.value;
      const listed = this.texts.texts.find(
        ([source]) => data.length === 1 && data[0].endsWith(source),
      );
      if (base.card) return listed?.[0] ?? "";
      if (task === "points" || (task === "pairs" && text.startsWith("builtin:"))) return "";
      return text || FIRST_DRAFT.text;
    });
  }

  /** @param {string} card */
  async tweak(card) {
    const checked = this.startFrom({ preset: "", card });
    // The focus moves as the fields appear: by the end of their check, the user may be typing.
    await Promise.allSettled([this.loaded]);
    this.fields.find((field) => this.inSight.contains(field.element))?.input.focus();
    await checked;
  }

  /**
   * @param {Draft} draft
   * @param {(form: FormFields) => string} [textFor]
   */
  async load(draft, textFor) {
    this.element.setAttribute("aria-busy", "true");
    try {
      this.loaded = ask("form", draft).then((/** @type {FormFields} */ form) => {
        const own = draft.card ? `That of ${draft.card}` : "The preset's own";
        const text = textFor?.(form) ?? (this.fields.length ? this.draft.text : draft.text);
        this.texts.list(this.texts.texts, text, own);
        this.draft = { ...draft, text };
        this.build(form);
      });
      await this.loaded;
      await this.check("check");
    } catch (error) {
      setText(this.problem, messageOf(error));
    }
    this.element.removeAttribute("aria-busy");
  }

  /** @param {FormFields} form */
  build({ presets, fields, in_sight: inSight }) {
    const { preset, card, changes } = this.draft;
    /** @type {[string, string][]} */
    const names = presets.map(([name]) => [name, name]);
    offer(this.base, card ? [["", `The settings of ${card}`], ...names] : names);
    this.base.value = preset;
    setText(this.purpose, presets.find(([name]) => name === preset)?.[1] ?? "");

    const focused = document.activeElement?.id;
    this.fields = fields.map((data) => new Field(data, () => this.changed()));
    for (const { data, input } of this.fields) input.value = changes[data.name] ?? data.value;
    const first = inSight.flatMap((name) => this.fields.filter(({ data }) => data.name === name));
    const rest = this.fields.filter((field) => !first.includes(field));
    const groups = [...new Set(rest.map(({ data }) => data.group))];
    refill(
      this.inSight,
      first.map((field) => field.element),
    );
    refill(
      this.others,
      ...groups.map((group) => [
        html("h3", {}, group),
        ...rest.filter(({ data }) => data.group === group).map((field) => field.element),
      ]),
    );
    if (focused) document.getElementById(focused)?.focus();
  }

  changed() {
    this.remember();
    clearTimeout(this.timer);
    this.timer = setTimeout(
      () => this.check("check").catch((error) => setText(this.problem, messageOf(error))),
      TYPING_MILLISECONDS,
    );
  }

  remember() {
    const changed = this.fields.filter((field) => field.isChanged);
    const changes = Object.fromEntries(changed.map(({ data, input }) => [data.name, input.value]));
    if (this.fields.length) this.draft = { ...this.draft, changes };
    this.draft = { ...this.draft, text: this.texts.select.value };
    sessionStorage.setItem("draft", JSON.stringify(this.draft));
  }

  /** @type {(path: "check" | "start") => Promise<Check>} */
  async check(path) {
    clearTimeout(this.timer);
    this.remember();
    const asked = ++this.asked;
    this.size.classList.add("stale");
    /** @type {Check} */
    const answer = await ask(path, this.draft).catch((error) => {
      if (asked === this.asked) setText(this.size, "");
      throw error;
    });
    if (asked === this.asked) this.show(answer);
    return answer;
  }

  /** @param {Check} answer */
  show({ problems, reading, size, advice, command }) {
    /** @type {(name: string) => string} */
    const problemsOf = (name) =>
      problems.flatMap(([field, text]) => (field === name ? [text] : [])).join("\n");
    for (const field of this.fields) field.show(problemsOf(field.data.name));
    if (this.others.querySelector("[aria-invalid=true]")) this.more.open = true;
    setText(this.problem, problemsOf(""));
    if (reading || problemsOf("")) setText(this.texts.reading, reading);
    setText(this.size, size);
    this.size.classList.remove("stale");
    setText(this.advice, advice);
    setText(this.command, command);
  }
}
