// One run or comparison: how it stands, what it wrote, and the ways to go on from it.

import { colour, html, note, refill, sampleBox } from "../dom.js";
import { link } from "../following.js";
import { counted, duration, lossText } from "../format.js";
import { measured } from "../losses.js";
import { toneOf } from "../overview.js";
import { action, ask, copyable, offer, problemBox, setText } from "./parts.js";

/** @import { Run } from "../contract.js" */
/** @import { CardData } from "./contract.js" */

const BEFORE_A_RUN = {
  waiting: "Waiting for its turn",
  running: "Starting",
  stopping: "Stopping, and saving",
  stopped: "Stopped before it began",
  failed: "It failed",
};

/** @typedef {{ shown: boolean, standing: string, partners: Run[] }} Company How it stands among the others. */

export class Card {
  shownSample = "";
  problem = problemBox();
  error = problemBox();
  tick = html("input", { type: "checkbox" });
  title = html("span");
  about = note("");
  figures = html("p", { class: "state" });
  standing = html("span", { class: "badge" });
  bar = html("progress", { "aria-label": "Progress" });
  kind = html("strong");
  reason = html("span");
  verdict = html("p", { class: "judged" }, this.kind, " ", this.reason);
  sample = html("div", { class: "written" });
  result = html("p", { class: "result" });
  command = html("code", { class: "command" });
  partner = html("select", { "aria-label": "Compare with" });

  /**
   * @param {string} name
   * @param {{ tweak: (name: string) => unknown, show: (name: string, shown: boolean) => void }} lab
   */
  constructor(name, lab) {
    this.name = name;
    this.tick.onchange = () => lab.show(name, this.tick.checked);
    this.tick.title = "Show it on the chart";
    // One button, so that the focus stays on it as the run stops and goes on.
    this.steer = action("Stop", this.problem, () =>
      ask(this.steer.textContent === "Stop" ? "stop" : "resume", { card: name }),
    );
    this.forget = action("Dismiss", this.problem, () => ask("forget", { card: name }));
    this.tweak = action("Tweak", this.problem, () => lab.tweak(name));
    this.report = action("Report", this.problem, () => {
      const query = new URLSearchParams({ card: name, key: link.key ?? "" });
      if (link.key) window.open(`/report?${query}`, "_blank", "noopener");
    });
    this.comparing = this.comparer();
    this.writing = this.writer();
    this.sharing = this.sharer();
    this.more = html(
      "details",
      {},
      html("summary", {}, "Go on from here"),
      this.comparing,
      this.writing,
      this.sharing,
      html("h4", {}, "The same in a terminal"),
      copyable(this.command, this.problem),
    );
    this.body = html(
      "div",
      {},
      this.bar,
      this.sample,
      this.verdict,
      this.result,
      this.error,
      html("div", { class: "row" }, this.steer, this.tweak, this.report, this.forget),
      this.more,
      this.problem,
    );
    this.element = html(
      "article",
      { class: "card", "aria-label": name },
      html("h3", {}, html("label", {}, this.tick, this.title), this.standing),
      this.about,
      this.figures,
      this.body,
    );
  }

  comparer() {
    const seeds = html("input", { type: "number", min: 2, value: 3, "aria-label": "Seeds" });
    const compare = action("Compare", this.problem, () =>
      ask("compare", {
        card: this.name,
        other: this.partner.value,
        seeds: Math.floor(+seeds.value),
      }),
    );
    return html(
      "div",
      {},
      html("h4", {}, "Is the difference more than noise?"),
      note(
        "This trains both again, on this many new seeds. If their code differs, it runs the code that one of them kept, so use it only on runs that you trust.",
      ),
      html("div", { class: "row" }, this.partner, seeds, compare),
    );
  }

  writer() {
    const prompt = html("textarea", { rows: 2, "aria-label": "Prompt", placeholder: "A prompt" });
    const output = html("div", { class: "output", "aria-live": "polite" });
    const write = action("Write", this.problem, async () => {
      const { text, notices } = await ask("write", { card: this.name, prompt: prompt.value });
      refill(output, sampleBox(text), note(notices.trim()));
    });
    return html("div", {}, html("h4", {}, "Write with it"), prompt, write, output);
  }

  sharer() {
    const isPublic = html("input", { type: "checkbox" });
    const download = action("Download the page", this.problem, async () => {
      const { page } = await ask("export", { card: this.name, public: isPublic.checked });
      const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
      html("a", { href, download: "model.html" }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    });
    return html(
      "div",
      {},
      html("h4", {}, "Send it to a friend"),
      note(
        "The page holds the model, which is first tested for reciting your text. Other prompts may still bring out names, facts or short phrases.",
      ),
      html("label", { class: "row" }, isPublic, "Anyone may read the text, so skip the test"),
      download,
    );
  }

  /** @type {(data: CardData, company: Company) => void} */
  update(data, { shown, standing, partners }) {
    const { run, job, compares, result } = data;
    const busy = job === "waiting" || job === "running" || job === "stopping";
    const ended = job === "failed" || job === "stopped";
    const training = run?.status === "running";
    this.element.style.setProperty("--own", run && shown ? colour(run.colour) : "var(--rule)");
    this.tick.checked = shown;
    this.tick.hidden = !run;
    this.body.hidden = !shown && !job && !training && !compares;
    setText(this.title, run?.arm ?? (compares ? "Is it more than noise?" : data.name));
    const about = [run || compares ? data.name : "", data.text];
    setText(this.about, about.filter(Boolean).join(" · "));
    setText(this.figures, stateOf(data));
    setText(this.standing, standing);

    this.bar.hidden = !training && job !== "running";
    if (training) this.bar.value = shareOf(run);
    else this.bar.removeAttribute("value");
    this.verdict.hidden = !run || busy || training;
    this.verdict.className = `judged ${run ? toneOf(run.verdict) : ""}`;
    setText(this.kind, run ? `${run.verdict.kind}.` : "");
    const advice = run?.verdict.kind === "stopped early" ? "" : run?.verdict.advice;
    setText(this.reason, run ? `${run.verdict.reason} ${advice}` : "");
    this.showSample(run);
    setText(this.result, result.join("\n"));
    setText(this.error, data.error);
    setText(this.command, data.command);

    const cutShort = run ? isCutShort(run) : ended;
    this.steer.hidden = !busy && !cutShort;
    setText(this.steer, busy ? "Stop" : run || compares ? "Resume" : "Start again");
    this.forget.hidden = !ended;
    this.tweak.hidden = !run;
    this.writing.hidden = !run || run.settings.task === "points";
    this.sharing.hidden = this.writing.hidden || run?.settings.task === "pairs";
    this.report.hidden = !run && (job !== null || !result.length);
    this.more.hidden = !data.command;
    this.comparing.hidden = !partners.length;
    offer(
      this.partner,
      partners.map(({ name, arm }) => [name, arm]),
    );
  }

  /** @param {Run | null} run */
  showSample(run) {
    const [, text] = run?.samples?.at(-1) ?? [];
    if (text === this.shownSample) return;
    this.shownSample = text ?? "";
    refill(this.sample, text === undefined ? null : sampleBox(text));
  }
}

/** @type {(run: Run | null) => boolean} */
const isCutShort = (run) => run?.status === "interrupted" || run?.status === "unfinished";

/** @type {(run: Run) => number} */
function shareOf({ settings, steps, seconds }) {
  const budget = 60 * Number(settings.max_minutes);
  return Math.min(1, budget ? seconds / budget : steps / Number(settings.max_iters)) || 0;
}

/** @type {(data: CardData) => string} */
function stateOf({ run, job, compares, result }) {
  if (compares && (job === "running" || job === "stopped" || !job))
    return job === "running" ? "Training both" : result.length && !job ? "" : "Unfinished";
  const training = run?.status === "running";
  const starting = job === "running" && isCutShort(run);
  if (!run || job === "waiting" || job === "stopping" || starting)
    return job ? BEFORE_A_RUN[job] : "It has logged nothing";
  const spent = `${counted(run.steps, "step")}, ${duration(run.seconds)}`;
  if (!training) return `Best loss ${lossText(run.best)} in ${spent}`;
  const loss = lossText(measured(run).at(-1)?.[1]);
  return `Training${job ? "" : " in a terminal"}: loss ${loss} after ${spent}`;
}
