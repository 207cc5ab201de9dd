// Runs the model off the main thread.

import { Gpt, KVCache } from "./gpt.js";
import { sample } from "./sampling.js";
import { softmax } from "./vectors.js";

/** @import { Model } from "../contract.js" */
/** @import { Answer, Drawn, Guess, Head, Insight, Order, Request } from "./messages.js" */

const MILLISECONDS_BETWEEN_ANSWERS = 50;

/** @type {Gpt} */
let gpt;
let wantedJob = -1;

/** @type {(message: Answer) => void} */
const answer = (message) => postMessage(message);

/**
 * What is wrong, if this code does not give the logits that PyTorch gave.
 * @type {(model: Model) => string | null}
 */
function load(model) {
  try {
    gpt = new Gpt(model);
    const logits = gpt.forward(model.check.ids, new KVCache());
    const expected = model.check.logits;
    const distance = Math.max(
      ...expected.map(([at, id, logit]) => Math.abs(logits[at][id] - logit)),
    );
    if (distance <= model.check.allowance) return null;
    return `its logits differ from PyTorch's by up to ${distance.toPrecision(2)}`;
  } catch (error) {
    return error instanceof Error ? error.message : `${error}`;
  }
}

/** Lets waiting messages in. A timer would be slowed down in a background tab. */
function breathe() {
  const channel = new MessageChannel();
  channel.port2.postMessage(null);
  return new Promise((resolve) => {
    channel.port1.onmessage = resolve;
  });
}

/** @type {(job: number, order: Order) => Promise<void>} */
async function write(job, order) {
  wantedJob = job;
  for (let index = 0; index < order.samples; index++) {
    /** @type {Drawn[]} */
    const tokens = [];
    let answered = performance.now();
    const flush = async () => {
      answer({ kind: "drawn", job, sample: index, tokens: tokens.splice(0) });
      await breathe();
      answered = performance.now();
    };
    for (const token of sample(gpt, order)) {
      tokens.push(token);
      if (performance.now() - answered > MILLISECONDS_BETWEEN_ANSWERS) await flush();
      if (wantedJob !== job) return;
    }
    await flush();
  }
  answer({ kind: "done", job });
}

/** @type {(guesses: Guess[]) => Insight} */
function inspect(guesses) {
  const views = guesses.map(({ context, id }) => {
    /** @type {Head[]} */
    const heads = [];
    const [logits] = gpt.forward(context, new KVCache(), { heads, lastOnly: true });
    const probs = softmax(logits);
    return { probs, heads, whole: probs[id] };
  });
  return { ...views[0], whole: views.reduce((product, { whole }) => product * whole, 1) };
}

addEventListener("message", (/** @type {MessageEvent<Request>} */ { data: request }) => {
  if (request.kind === "load") answer({ kind: "loaded", fault: load(request.model) });
  else if (request.kind === "write") write(request.job, request.order);
  else if (request.kind === "stop") wantedJob = -1;
  else answer({ kind: "inspected", job: request.job, insight: inspect(request.guesses) });
});
