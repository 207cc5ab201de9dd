// What Python found in the best checkpoint: surprise, attention and copying.

import { chooser, html, note, refill, section } from "./dom.js";
import { percent, visible } from "./format.js";
import { Passage } from "./passage.js";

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
      "Choose a position in the first text. The second shows where it looks.",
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
 * @param {(found: NonNullable<Run[Key]>) => Child} draw
 */
function oneRunAtATime(runs, key, title, explanation, draw) {
  const having = runs.flatMap(({ name, [key]: found }) => (found ? [{ name, found }] : []));
  if (!having.length) return null;
  const body = html("div");
  const choice = chooser(
    "run",
    having.map(({ name }) => name),
    (index) => refill(body, draw(having[index].found)),
  );
  return section(key, title, explanation, choice, body);
}

/** @type {(pieces: NonNullable<Run["surprise"]>) => Child} */
function surprise(pieces) {
  const reading = note("Choose a character for its loss.");
  const passage = new Passage("Validation text", (token) => {
    const loss = pieces[token][1];
    reading.textContent =
      loss === null
        ? "That is given, not predicted."
        : `It had a chance of ${percent(Math.exp(-loss))}: a loss of ${loss}.`;
  });
  passage
    .append(pieces.map(([text]) => text))
    .shade((token) => ((pieces[token][1] ?? 0) / FULL_SURPRISE) ** 2);
  return [passage.element, reading];
}

/** @type {(maps: AttentionMap[]) => Child} */
function attention(maps) {
  const heads = maps.flatMap((map) =>
    map.heads.map((percents, index) => ({
      ...map,
      percents,
      name: `${map.layer}, head ${index + 1}`,
    })),
  );
  const body = html("div");
  let chosen = Number.POSITIVE_INFINITY;
  const choice = chooser(
    "head",
    heads.map(({ name }) => name),
    (index) => {
      const { queries, keys, percents } = heads[index];
      const reading = note("");
      const seen = new Passage("Where it looks").append(keys);
      const looking = new Passage("Positions", (token) => {
        const shares = percents[token].map((value) => value / 100);
        chosen = looking.characters.findIndex(({ from }) => from === token);
        seen.shade((key) => shares[key]);
        reading.textContent = strongest(shares, keys);
      }).append(queries);
      looking.select(Math.min(chosen, looking.characters.length - 1));
      refill(body, looking.element, seen.element, reading);
    },
  );
  return [choice, body];
}

/**
 * In words, the few tokens that get the most attention.
 * @type {(shares: ArrayLike<number>, pieces: string[]) => string}
 */
export function strongest(shares, pieces) {
  const order = Array.from(shares, (_, index) => index).sort((a, b) => shares[b] - shares[a]);
  const few = order.slice(0, 3).filter((index) => shares[index] >= 0.005);
  return few
    .map((index) => `${pieces[index] ? visible(pieces[index]) : "…"} ${percent(shares[index])}`)
    .join("   ");
}

/** @type {(found: NonNullable<Run["copying"]>) => Child} */
function copying({ share, rule, pieces }) {
  return [
    html("p", {}, html("strong", {}, `${(100 * share).toFixed(1)}% copied`), `, counting ${rule}.`),
    html(
      "pre",
      {},
      pieces.map(([text, copied]) => (copied ? html("mark", {}, text) : text)),
    ),
  ];
}
