// All that Python hands to the page. A test checks real data against these types.

/**
 * @typedef {object} PageData
 * @property {string} title
 * @property {Status | null} status Of the whole page's work; null for a set of unrelated runs.
 * @property {Progress | null} live While the work is still going on.
 * @property {Served | null} served If the page came from a run's own process.
 * @property {Welcome | null} welcome For someone who has been sent the page.
 * @property {boolean} shared Whether the page is for other people: the playground comes first, and no advice is shown.
 * @property {string[]} notices
 * @property {Run[]} runs
 * @property {Comparison | null} comparison
 * @property {Model | null} model
 */

/** @typedef {"running" | "finished" | "interrupted" | "diverged" | "failed" | "unfinished"} Status */
/** @typedef {{ share: number, seconds_left: number | null, run: string, last_step: number | null }} Progress */
/** @typedef {{ secret: string, saved: string, to_report: string, to_share: string }} Served */
/** @typedef {{ about: string, sample?: string, prompts?: string[] }} Welcome A private text has neither. */
/**
 * @typedef {"learnt" | "still improving" | "overfitted" | "untested" | "cheated" | "blew up"
 *   | "recovered" | "learnt nothing" | "no gain" | "stopped early" | "under way" | "unknown"} Kind
 */
/** @typedef {{ kind: Kind, reason: string, advice: string }} Verdict As in run/verdict.py. */
/** @typedef {[step: number, value: number]} Point */
/** @typedef {"train_loss" | "val_loss" | "rough_val_loss" | "learning_rate" | "chars_per_second" | "dead_units" | "exact_match" | "train_seconds"} Curve */

/**
 * @typedef {object} Run
 * @property {string} name
 * @property {string} arm The seeds of one arm share it, and the colour.
 * @property {number} colour
 * @property {number} corpus Runs share it if their losses can be compared.
 * @property {Status} status
 * @property {Verdict} verdict
 * @property {string} [command] That the advice speaks of, for this very run.
 * @property {string} unit What the model predicts: a character, or a token.
 * @property {boolean} fine_tuned
 * @property {number} steps
 * @property {number} seconds Elapsed: with start-up, evaluations and saves.
 * @property {number | null} best The lowest validation loss.
 * @property {number | null} best_step
 * @property {boolean} on_subset Whether the validation curve is of a part of the split.
 * @property {HeldOut | null} held_out Null if the log does not say.
 * @property {Record<Curve, Point[]>} curves
 * @property {[step: number, text: string][]} [samples]
 * @property {Record<string, number>} baselines
 * @property {Record<string, unknown>} settings
 * @property {number} [checkpoint_step] Of the weights that were looked into.
 * @property {string} [note] Why the next three are missing.
 * @property {[text: string, loss: number | null][]} [surprise]
 * @property {AttentionMap[]} [attention]
 * @property {{ share: number, rule: string, pieces: [text: string, copied: boolean][] }} [copying]
 */

/**
 * @typedef {object} HeldOut
 * @property {number} left_out Of the validation split, as copies of training text.
 * @property {number} of
 * @property {string} unit
 * @property {boolean} seen Whether the model was trained on what was scored.
 */

/**
 * @typedef {object} AttentionMap
 * @property {string} layer
 * @property {boolean} predicts Whether each query is asked for the key that follows it.
 * @property {string[]} queries
 * @property {string[]} keys
 * @property {number[][][]} heads Percents, by head, query and key.
 */

/**
 * @typedef {object} Comparison
 * @property {string[][]} table Headings, and then a row for each arm, as in `order`.
 * @property {string[]} verdicts
 * @property {string[]} [unranked] The reasons why some arms, or all, are not ranked.
 * @property {string} [winner]
 * @property {string[]} [arms] Their names, by colour.
 * @property {number[]} [order] Their colours, best first.
 * @property {string} [diff] Of the edit.
 * @property {Sweep} [sweep]
 */

/**
 * @typedef {object} Sweep
 * @property {string} measure
 * @property {string[]} names Of the settings that were varied.
 * @property {{ values: unknown[], scores: (number | null)[], ranked?: boolean }[]} arms By colour, with a score for each seed.
 */

/**
 * @typedef {object} Model
 * @property {string} name
 * @property {number} parameters
 * @property {number | null} step Of its checkpoint.
 * @property {Config} config
 * @property {Record<string, string>} weights By state-dict name: little-endian floats, in base64.
 * @property {boolean} half Whether those are float16, and not float32.
 * @property {Vocabulary} vocabulary
 * @property {{ ids: number[], logits: [position: number, id: number, logit: number][], allowance: number }} check
 */

/**
 * The fields of GPTConfig that the names of the weights don't give away.
 * @typedef {object} Config
 * @property {number} n_layer
 * @property {number} n_head
 * @property {number} n_kv_head
 * @property {number} n_embd
 * @property {number} block_size
 * @property {number} attention_window
 * @property {number} ngram_rows
 * @property {boolean} wide_ngrams
 * @property {number} word_rows
 * @property {boolean} copying
 * @property {string} activation
 * @property {"rotary" | "learned" | "sinusoidal"} position
 * @property {"rms" | "layer"} norm
 * @property {boolean} qk_norm
 * @property {boolean} causal
 * @property {number} rotary_base
 * @property {number} rms_epsilon
 */

/**
 * @typedef {object} Vocabulary
 * @property {"char" | "byte"} kind
 * @property {string[]} tokens
 * @property {boolean} items Whether the model writes the items of a list.
 * @property {number} start The id before every item, and in place of an empty prompt.
 * @property {number | null} stop The id that ends a sample.
 * @property {number} longest Every item that the model learnt has fewer tokens than this.
 * @property {number} length An item that has not ended after so many tokens is cut off.
 * @property {Record<string, [atWordStart: string, elsewhere: string]>} stand_ins For characters that the model lacks: any number that it has.
 */

export {};
