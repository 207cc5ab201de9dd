// Drawing text from the model, with the same context as sample.py gives it.

import { KVCache } from "./gpt.js";
import { softmax } from "./vectors.js";

/** @import { Gpt } from "./gpt.js" */
/** @import { Drawn, Order } from "./messages.js" */

/** @type {(logits: Float32Array, temperature: number) => number} */
function draw(logits, temperature) {
  if (temperature < 1e-6) return logits.indexOf(logits.reduce((a, b) => Math.max(a, b)));
  const probs = softmax(logits, temperature);
  let point = Math.random();
  for (const [id, prob] of probs.entries()) {
    point -= prob;
    if (point < 0) return id;
  }
  return draw(logits, 0); // rounding left the probs a hair short of 1
}

/**
 * When the context is full, the cache is refilled from its newer half.
 * @param {Gpt} gpt
 * @param {Order} order
 * @returns {Generator<Drawn>}
 */
export function* sample(gpt, { prompt, length, temperature, stop }) {
  const blockSize = gpt.config.block_size;
  const ids = [...prompt];
  let sawFrom = Math.max(0, ids.length - blockSize);
  let cache = new KVCache();
  for (let count = 0; count < length; count++) {
    if (ids.length - sawFrom > blockSize) {
      sawFrom = ids.length - Math.max(1, Math.floor(blockSize / 2));
      cache = new KVCache();
    }
    if (!gpt.config.causal) cache = new KVCache(); // earlier positions see each new one
    const [logits] = gpt.forward(ids.slice(sawFrom + cache.ids.length), cache, { lastOnly: true });
    const id = draw(logits, temperature);
    if (id === stop) return;
    ids.push(id);
    yield { id, sawFrom };
  }
}
