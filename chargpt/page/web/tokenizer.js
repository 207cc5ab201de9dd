// Text to ids and back, as chargpt/corpus/tokenizers.py has it.

import { visible } from "./format.js";

/** @import { Vocabulary } from "./contract.js" */

const FIRST_BYTE = 4; // the byte tokenizer's special ids come before it

export class Tokenizer {
  /** @param {Vocabulary} vocabulary */
  constructor(vocabulary) {
    this.vocabulary = vocabulary;
    this.ids = new Map(vocabulary.tokens.map((token, id) => [token, id]));
  }

  /** @type {(typed: string) => { ids: number[], unknown: string[], changes: Map<string, string> }} */
  encode(typed) {
    const text = typed.replaceAll("\ufeff", "").normalize("NFC");
    const changes = new Map();
    if (this.vocabulary.kind === "byte") {
      return {
        ids: Array.from(new TextEncoder().encode(text), (byte) => FIRST_BYTE + byte),
        unknown: [],
        changes,
      };
    }
    const characters = [...text].flatMap((character, index, all) => {
      const standIns = this.vocabulary.stand_ins[character];
      if (!standIns) return character;
      changes.set(character, standIns[/[\s([{]/.test(all[index - 1] ?? " ") ? 0 : 1]);
      return [...changes.get(character)];
    });
    return {
      ids: characters.flatMap((character) => this.ids.get(character) ?? []),
      unknown: [...new Set(characters.filter((character) => !this.ids.has(character)))],
      changes,
    };
  }

  /**
   * A function that gives each id's text in turn: none while a character is incomplete.
   * @returns {(id: number) => string}
   */
  decoder() {
    if (this.vocabulary.kind === "char") return (id) => this.vocabulary.tokens[id];
    const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });
    const unknown = new TextEncoder().encode("\ufffd");
    return (id) => {
      const bytes =
        id >= FIRST_BYTE
          ? [id - FIRST_BYTE]
          : this.vocabulary.tokens[id] === "<UNK>"
            ? unknown
            : [];
      return utf8.decode(Uint8Array.from(bytes), { stream: true });
    };
  }

  /** @type {(id: number) => string} */
  name(id) {
    const { kind, tokens, stop } = this.vocabulary;
    if (id === stop) return "(end)";
    return kind === "byte" && id >= FIRST_BYTE + 128
      ? `0x${(id - FIRST_BYTE).toString(16)}`
      : visible(tokens[id]);
  }
}
