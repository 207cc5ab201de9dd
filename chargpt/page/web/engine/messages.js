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
/** @typedef {{ chances: Float32Array, heads: Head[] }} Insight */

/**
 * @typedef {{ kind: "load", model: Model }
 *   | { kind: "write", job: number, order: Order }
 *   | { kind: "stop" }
 *   | { kind: "inspect", job: number, ids: number[] }} Request
 */

/**
 * @typedef {{ kind: "loaded", fault: string | null }
 *   | { kind: "drawn", job: number, sample: number, tokens: Drawn[] }
 *   | { kind: "done", job: number }
 *   | { kind: "inspected", job: number, insight: Insight }} Answer
 */

export {};
