// What the page and its worker say to each other. `job` tells a late answer from a wanted one.

/** @import { Model } from "../contract.js" */

/**
 * @typedef {object} Order
 * @property {number[]} prompt
 * @property {number} samples
 * @property {number} length
 * @property {number} temperature
 * @property {number | null} stop
 */

/** @typedef {{ id: number, sawFrom: number }} Drawn `sawFrom` is where its context began. */
/** @typedef {{ name: string, weights: Float32Array }} Head */
/** @typedef {{ context: number[], id: number }} Guess One token of a character, and what came before. */
/** @typedef {{ probs: Float32Array, heads: Head[], whole: number }} Insight At a character's first token; `whole` is the probability of them all. */

/**
 * @typedef {{ kind: "load", model: Model }
 *   | { kind: "write", job: number, order: Order }
 *   | { kind: "stop" }
 *   | { kind: "inspect", job: number, guesses: Guess[] }} Request
 */

/**
 * @typedef {{ kind: "loaded", fault: string | null }
 *   | { kind: "drawn", job: number, sample: number, tokens: Drawn[] }
 *   | { kind: "done", job: number }
 *   | { kind: "inspected", job: number, insight: Insight }} Answer
 */

export {};
