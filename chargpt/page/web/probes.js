// What Python found in the best checkpoint: surprise, attention and copying.

import { chooser, html, labelled, refill, sampleBox, section } from "./dom.js";
import { grouped, percent } from "./format.js";
import { Passage } from "./passage.js";
import { placeName, strongest } from "./places.js";

/** @import { AttentionMap, Run } from "./contract.js" */
/** @import { Child } from "./dom.js" */

const FULL_SURPRISE = 8; // nats

/** @type {(runs: Run[]) => Child} */
export function probes(runs) {
  return [
    oneRunAtATime(
      runs,
      "surprise",
      "Surprise",
      "Validation text. The stronger the colour, the less the model expected that character.",
      surprise,
    ),
    oneRunAtATime(
      runs,
      "attention",
      "Attention",
      "A head is one of the model's ways of looking at the text. Choose a position in the first copy. In the second, the stronger the colour, the more it looks there.",
      attention,
    ),
    oneRunAtATime(
      runs,
      "copying",
      "Copying",
      "A fresh sample, with what it shares with the training text marked.",
      copying,
    ),
  ];
}

/**
 * @template {"surprise" | "attention" | "copying"} Key
 * @param {Run[]} runs
 * @param {Key} key
 * @param {string} title
 * @param {string} explanation
 * @param {(found: NonNullable<Run[Key]>, run: Run) => Child} draw
 */
function oneRunAtATime(runs, key, title, explanation, draw) {
  const having = runs.flatMap((run) => (run[key] ? [{ run, found: run[key] }] : []));
  if (!having.length) return null;
  const body = html("div");
  const choice = chooser(
    "run",
    having.map(({ run }) => run.name),
    (index) => {
      const { run, found } = having[index];
      const source = html(
        "p",
        { class: "source" },
        runs.length > 1 ? [labelled(run.name, run.colour), ": the "] : "The ",
        `checkpoint of step ${grouped(run.checkpoint_step ?? 0)}.`,
      );
      refill(body, source, draw(found, run));
    },
  );
  return section(key, title, explanation, choice, body);
}

/** @type {(pieces: NonNullable<Run["surprise"]>) => Child} */
function surprise(pieces) {
  const reading = html("p", { class: "reading" }, "Choose a character for its loss.");
  const passage = new Passage("Validation text", ({ from }, index) => {
    const loss = losses[index];
    if (pieces[from][1] === null) return refill(reading, "That is given, not predicted.");
    const prob = ` a probability of ${percent(Math.exp(-loss))}: a loss of ${loss.toFixed(2)}.`;
    refill(reading, "The model gave ", placeName(passage.texts, index), prob);
  }).append(pieces.map(([text]) => text));
  const losses = passage.totals((token) => pieces[token][1] ?? 0);
  passage.shade(losses.map((loss) => (loss / FULL_SURPRISE) ** 2));
  return [passage.element, reading];
}

/** @typedef {AttentionMap & { percents: number[][], name: string }} HeadMap */

/** @type {(maps: AttentionMap[], run: Run) => Child} */
function attention(maps, run) {
  const heads = maps.flatMap((map) =>
    map.heads.map((percents, index) => ({
      ...map,
      percents,
      name: `${map.layer}, head ${index + 1}`,
    })),
  );
  const body = html("div");
  let [first, position] = run.verdict.kind === "cheated" ? plainestPeek(heads) : [0, Infinity];
  const choice = chooser(
    "head",
    heads.map(({ name }) => name),
    (index) => {
      const { queries, keys, percents, predicts } = heads[index];
      const reading = html("p", { class: "reading" });
      const seen = new Passage("Where it looks").append(keys);
      const looking = new Passage("Positions", ({ to }, at) => {
        position = to - 1;
        const row = percents[position];
        const whole = row.reduce((a, b) => a + b, 0) || 1; // the percents are rounded
        const shares = seen.totals((key) => row[key] / whole);
        const ahead = predicts ? shares.slice(at + 1).reduce((a, b) => a + b, 0) : 0;
        seen.shade(shares);
        refill(
          reading,
          ["At ", ...placeName(looking.texts, at), ", it looks most at "],
          strongest(shares, seen.texts),
          ".",
          ahead
            ? [
                " It is asked for what comes next, ",
                ...placeName(seen.texts, at + 1),
                html(
                  "strong",
                  {},
                  `, and gives ${percent(ahead)} to that and beyond: it reads the answer.`,
                ),
              ]
            : null,
        );
      }).append(queries);
      const at = looking.characters.findIndex(({ to }) => to > position);
      looking.select(at < 0 ? looking.characters.length - 1 : at);
      refill(body, looking.element, seen.element, reading);
    },
    first,
  );
  return [choice, body];
}

/**
 * The head and the position that look hardest at the very next token.
 * @type {(heads: HeadMap[]) => [head: number, position: number]}
 */
function plainestPeek(heads) {
  const peeks = heads.flatMap(({ percents, predicts }, head) =>
    percents.map((row, at) => ({ head, at, share: predicts ? (row[at + 1] ?? 0) : 0 })),
  );
  const { head, at } = peeks.reduce((a, b) => (b.share > a.share ? b : a));
  return [head, at];
}

/** @type {(found: NonNullable<Run["copying"]>) => Child} */
function copying({ share, rule, pieces }) {
  const finding = share ? `${percent(share)} copied` : "No copy found";
  return [
    html("p", {}, html("strong", {}, finding), `, counting ${rule}.`),
    sampleBox(
      pieces.map(([text]) => text).join(""),
      pieces.map(([text, copied]) => (copied ? html("mark", {}, text) : text)),
    ),
  ];
}
