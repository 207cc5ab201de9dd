// What model.py's NGrams, Words and Copier know of a position, from the ids alone.

const PRIME = 2 ** 31 - 1;
const LONGEST = 24;
const MULTIPLIERS = [850186241, 612483799, 982451653, 715225739, 533000401];
while (MULTIPLIERS.length < LONGEST) {
  MULTIPLIERS.push((MULTIPLIERS[MULTIPLIERS.length - 1] * 48271) % PRIME);
}

const COPY_LENGTHS = [1, 2, 3, 5, 8, 16];

/**
 * Of the last token, of the last two, and so on.
 * @type {(ids: number[], position: number) => number[]}
 */
export function hashesAt(ids, position) {
  let hash = 0; // a sum stays below 2 ** 53, so it is exact
  return MULTIPLIERS.map((multiplier, back) => {
    hash = (hash + ((ids[position - back] ?? -1) + 1) * multiplier) % PRIME;
    return hash;
  });
}

/**
 * Of the word so far, and of that with the word before.
 * @type {(ids: number[], position: number, hashes: number[], starts: Float32Array) => number[]}
 */
export function wordHashesAt(ids, position, hashes, starts) {
  const found = hashes.filter((_, back) => starts[(ids[position - back] ?? -1) + 1]);
  return [found[0] ?? hashes[LONGEST - 1], found[1] ?? hashes[LONGEST - 1]];
}

/** What followed each n-gram of a text the last two times, where -1 is nothing. */
export class Matches {
  /** @type {Map<number, [last: number, before: number]>[]} the places after each hash */
  places = COPY_LENGTHS.map(() => new Map());

  /**
   * To be called once for each position, in order.
   * @type {(ids: number[], position: number, hashes: number[]) => [last: number, before: number][]}
   */
  next(ids, position, hashes) {
    return COPY_LENGTHS.map((length, k) => {
      const [last, before] = this.places[k].get(hashes[length - 1]) ?? [-1, -1];
      this.places[k].set(hashes[length - 1], [position + 1, last]);
      return [ids[last] ?? -1, ids[before] ?? -1];
    });
  }
}
