// All that Python hands to the lab. A test checks real data against these types.

/** @import { Run } from "../contract.js" */

/**
 * @typedef {object} LabData
 * @property {string} title
 * @property {string} secret See following.js.
 * @property {string} code It changes when the three files are edited, or a preset.
 * @property {Texts} texts
 * @property {number} most_bytes Of an upload.
 * @property {CardData[]} cards The newest first.
 * @property {number} older How many more there are.
 */

/** @typedef {[source: string, label: string][]} Texts */

/**
 * @typedef {object} CardData A run or a comparison, whether or not it has begun.
 * @property {string} name Of its folder, by which the page asks for anything about it.
 * @property {Run | null} run With its newest sample only. Its `arm` says what sets it apart.
 * @property {boolean} compares
 * @property {boolean} ranked Whether its best loss can be set against another's on its text.
 * @property {string} text What it learns from, or until it begins, the flags that it was given.
 * @property {string[]} result Of a comparison: what it found, or how far it has got.
 * @property {"waiting" | "running" | "stopping" | "stopped" | "failed" | null} job
 * @property {string} error
 * @property {string} command That does the same in a terminal.
 */

/**
 * @typedef {object} FormFields
 * @property {[name: string, purpose: string][]} presets
 * @property {FieldData[]} fields
 * @property {string[]} in_sight The fields that come first.
 * @property {string[]} data The config's own.
 * @property {string} task
 */

/**
 * @typedef {object} FieldData A setting, with its value as a flag would give it.
 * @property {string} name
 * @property {string} group
 * @property {string} help
 * @property {string} value
 * @property {boolean} by_auto
 * @property {string[]} choices
 */

/**
 * @typedef {object} Check
 * @property {[field: string, message: string][]} problems The field is empty if none is to blame.
 * @property {string} reading What `chargpt data` shows.
 * @property {string} size
 * @property {string} advice
 * @property {string} command
 * @property {string[]} words
 * @property {string} name
 */

export {};
