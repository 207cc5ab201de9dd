// The unedited GPT of model.py, for one text at a time, as stock.py has it in Python.
// A text is an array of vectors, one for each position.

import { hashesAt, Matches, wordHashesAt } from "./hashes.js";
import { ACTIVATIONS, addTo, dot, linear, normalised, softmax } from "./vectors.js";

/** @import { Model } from "../contract.js" */
/** @import { Head } from "./messages.js" */
/** @import { Vector } from "./vectors.js" */

/** What each layer remembers of earlier positions. */
export class KVCache {
  /** @type {number[]} */
  ids = [];
  /** @type {Map<string, Vector[]>} */
  stored = new Map();
  matches = new Matches();

  /** @type {(name: string, vectors: Vector[]) => Vector[]} */
  extend(name, vectors) {
    const all = this.stored.get(name) ?? [];
    for (const vector of vectors) all.push(vector);
    this.stored.set(name, all);
    return all;
  }
}

/** A float16 has a sign, 5 bits of exponent and 10 of fraction. @type {(bits: number) => number} */
function widened(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const size = exponent ? ((1 + fraction) * (1 << exponent)) / 2 ** 15 : fraction / 2 ** 14;
  return bits >> 15 ? -size : size;
}

/** @type {(base64: string, half: boolean) => Vector} */
function unpacked(base64, half) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  if (!half) return new Float32Array(bytes.buffer);
  return Float32Array.from(new Uint16Array(bytes.buffer), widened);
}

export class Gpt {
  /** @param {Model} model */
  constructor({ config, weights, half }) {
    this.config = config;
    /** @type {Record<string, Vector>} */
    this.weights = {};
    for (const [name, base64] of Object.entries(weights)) {
      this.weights[name] = unpacked(base64, half);
    }
    this.activation = ACTIVATIONS[config.activation];
    if (!this.activation) throw new Error(`it has no activation called ${config.activation}`);
  }

  /**
   * The logits after each id. They follow the ids that the cache has seen.
   * `heads`, if given, gets what each head of the last position attended to.
   * `lastOnly` gives the last id's alone, which spares the others the final feed-forward.
   * @type {(ids: number[], cache: KVCache, options?: { heads?: Head[], lastOnly?: boolean }) => Vector[]}
   */
  forward(ids, cache, { heads, lastOnly } = {}) {
    const start = cache.ids.length;
    cache.ids = cache.ids.concat(ids);
    const { copying, causal, attention_window: window, n_layer: blocks } = this.config;
    const hashes = ids.map((_, t) => hashesAt(cache.ids, start + t));
    const guesses = hashes.map((own, t) =>
      copying ? cache.matches.next(cache.ids, start + t, own) : [],
    );
    // With a window, the blocks can't carry anything from further back to the last position.
    const reach = lastOnly && causal && window && !start ? blocks * (window + 4) : Infinity;
    const skipped = Math.max(0, ids.length - reach);
    for (const list of [hashes, guesses]) list.splice(0, skipped);
    const xs = guesses.map((own, t) => this.embed(cache.ids, start + skipped + t, hashes[t], own));
    const firstWanted = lastOnly ? xs.length - 1 : 0;
    for (let block = 0; block < blocks; block++) {
      const attention = `blocks.${block}.attention`;
      if (`${attention}.qkv.weight` in this.weights) {
        const inputs = this.layerInputs(attention, xs, cache);
        const outputs = this.attend(block, inputs, cache, heads);
        for (const [t, x] of xs.entries()) addTo(x, outputs[t]);
      }
      const feedForward = `blocks.${block}.feed_forward`;
      const inputs = this.layerInputs(feedForward, xs, cache);
      for (let t = block === blocks - 1 ? firstWanted : 0; t < xs.length; t++)
        addTo(xs[t], this.feedForward(feedForward, inputs[t]));
    }
    return xs.slice(firstWanted).map((x, t) => this.logits(x, guesses[firstWanted + t]));
  }

  /** @type {(x: Vector, guesses: number[][]) => Vector} */
  logits(x, guesses) {
    const head = this.weights["head.weight"] ?? this.weights["embedding.tokens.weight"];
    const final = this.norm("norm", x);
    const plain = linear(final, head);
    if (!this.config.copying) return plain;
    const [boosted, trust] = [plain.slice(), linear(final, this.weights["copier.trust"])];
    for (const [k, [token]] of guesses.entries()) {
      if (token >= 0) boosted[token] += trust[k] - (trust[guesses.length + k] * plain[token]) / 4;
    }
    return boosted;
  }

  /** @type {(ids: number[], position: number, hashes: number[], guesses: number[][]) => Vector} */
  embed(ids, position, hashes, guesses) {
    const { n_embd: width, position: kind } = this.config;
    const x = this.row("embedding.tokens", ids[position], width).slice();
    if (kind === "learned") addTo(x, this.row("embedding.positions", position, width));
    if (kind === "sinusoidal") {
      for (let c = 0; c < width; c++) {
        const angle = position * 10000 ** (-(c - (c % 2)) / width);
        x[c] += c % 2 ? Math.cos(angle) : Math.sin(angle);
      }
    }
    const { ngram_rows: ngramRows, word_rows: wordRows, wide_ngrams: wide } = this.config;
    if (ngramRows) {
      addTo(x, this.lookUp("ngrams.tables", hashes.slice(1, 5), ngramRows, wide ? 2 : 4));
    }
    if (wordRows) {
      const words = wordHashesAt(ids, position, hashes, this.weights["words.starts"]);
      addTo(x, this.lookUp("words.tables", words, wordRows, 2));
    }
    for (const [k, [last, before]] of guesses.entries()) {
      for (const [kind, holds] of [
        last >= 0,
        before >= 0,
        before >= 0 && before === last,
      ].entries()) {
        const from = (kind * guesses.length + k) * width;
        if (holds) addTo(x, this.weights["copier.evidence"].subarray(from, from + width));
      }
    }
    return x;
  }

  /**
   * Each table's vector goes into one of the width's `parts`, in turn.
   * @type {(name: string, hashes: number[], rows: number, parts: number) => Vector}
   */
  lookUp(name, hashes, rows, parts) {
    const size = Math.ceil(this.config.n_embd / parts);
    const joined = new Float32Array(parts * size);
    for (const [table, hash] of hashes.entries()) {
      const from = (table % parts) * size;
      addTo(joined.subarray(from, from + size), this.row(name, table * rows + (hash % rows), size));
    }
    return joined;
  }

  /**
   * The norm and the token shift that come before a layer.
   * @type {(name: string, xs: Vector[], cache: KVCache) => Vector[]}
   */
  layerInputs(name, xs, cache) {
    const inputs = xs.map((x) => this.norm(`${name}_norm`, x));
    const shares = this.weights[`${name}.shift.weight`];
    if (!shares) return inputs;
    const history = cache.extend(`${name}.shift`, inputs);
    const width = this.config.n_embd;
    const taps = shares.length / width;
    return inputs.map((_, t) => {
      const mixed = new Float32Array(width);
      for (let tap = 0; tap < taps; tap++) {
        const earlier = history[history.length - inputs.length + t - (taps - 1 - tap)];
        for (let c = 0; earlier && c < width; c++) mixed[c] += shares[tap * width + c] * earlier[c];
      }
      return mixed;
    });
  }

  /** @type {(block: number, xs: Vector[], cache: KVCache, heads?: Head[]) => Vector[]} */
  attend(block, xs, cache, heads) {
    const { n_embd: width, n_head: headCount, causal, attention_window: window } = this.config;
    const name = `blocks.${block}.attention`;
    const start = cache.ids.length - xs.length;
    const size = width / headCount;
    const group = headCount / (this.config.n_kv_head || headCount); // heads that share their keys
    // Each holds a position's query, key and value, one after another.
    const projected = xs.map((x, t) => this.project(name, x, start + t));
    const all = cache.extend(name, projected);
    return projected.map((own, t) => {
      const mixed = new Float32Array(width);
      const end = causal ? all.length - xs.length + t + 1 : all.length; // the mask
      const first = causal && window ? Math.max(0, end - window) : 0;
      for (let from = 0; from < width; from += size) {
        const key = width + Math.floor(from / size / group) * size;
        const toValue = key + width / group - from;
        const scores = new Float32Array(end - first);
        for (let s = 0; s < scores.length; s++)
          scores[s] = dot(own, from, all[first + s], key, size);
        const weights = softmax(scores, Math.sqrt(size));
        for (let s = 0; s < weights.length; s++) {
          const other = all[first + s];
          const weight = weights[s];
          for (let c = from; c < from + size; c++) mixed[c] += weight * other[toValue + c];
        }
        if (heads && t === xs.length - 1) {
          const overAll = new Float32Array(cache.ids.length);
          overAll.set(weights, overAll.length - weights.length);
          heads.push({ name: `Block ${block + 1}, head ${from / size + 1}`, weights: overAll });
        }
      }
      return this.layer(`${name}.out`, mixed);
    });
  }

  /** @type {(name: string, x: Vector, position: number) => Vector} */
  project(name, x, position) {
    const { n_embd: width, n_head: headCount, qk_norm: withNorm } = this.config;
    const size = width / headCount;
    const qkv = this.layer(`${name}.qkv`, x);
    for (let from = 0; from < (width + qkv.length) / 2; from += size) {
      const head = qkv.subarray(from, from + size);
      if (withNorm) head.set(normalised(head, "rms", this.config.rms_epsilon));
      if (this.config.position === "rotary") applyRotary(head, position, this.config.rotary_base);
    }
    return qkv;
  }

  /** @type {(name: string, x: Vector) => Vector} */
  feedForward(name, x) {
    const hidden = this.layer(`${name}.up`, x).map(this.activation);
    if (`${name}.gated.weight` in this.weights) {
      const gated = this.layer(`${name}.gated`, x);
      for (let i = 0; i < hidden.length; i++) hidden[i] *= gated[i];
    }
    return this.layer(`${name}.out`, hidden);
  }

  /** @type {(name: string, x: Vector) => Vector} */
  layer(name, x) {
    return linear(x, this.weights[`${name}.weight`], this.weights[`${name}.bias`]);
  }

  /** @type {(name: string, x: Vector) => Vector} */
  norm(name, x) {
    return normalised(
      x,
      this.config.norm,
      this.config.norm === "layer" ? 1e-5 : this.config.rms_epsilon,
      this.weights[`${name}.weight`],
      this.weights[`${name}.bias`],
    );
  }

  /** @type {(table: string, index: number, width: number) => Vector} */
  row(table, index, width) {
    return this.weights[`${table}.weight`].subarray(index * width, (index + 1) * width);
  }
}

/** @type {(head: Vector, position: number, base: number) => void} */
function applyRotary(head, position, base) {
  const half = head.length / 2;
  for (let i = 0; i < half; i++) {
    const angle = position * base ** (-i / half);
    const [cos, sin, a, b] = [Math.cos(angle), Math.sin(angle), head[i], head[i + half]];
    head[i] = a * cos - b * sin;
    head[i + half] = b * cos + a * sin;
  }
}
