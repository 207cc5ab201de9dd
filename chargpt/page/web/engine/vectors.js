// The arithmetic of one position.

/** @typedef {Float32Array} Vector */

/** @type {(a: Vector, aFrom: number, b: Vector, bFrom: number, length: number) => number} */
export function dot(a, aFrom, b, bFrom, length) {
  let even = 0; // two sums, so that one addition need not wait for the other
  let odd = 0;
  let i = 0;
  for (; i + 1 < length; i += 2) {
    even += a[aFrom + i] * b[bFrom + i];
    odd += a[aFrom + i + 1] * b[bFrom + i + 1];
  }
  return even + odd + (i < length ? a[aFrom + i] * b[bFrom + i] : 0);
}

/**
 * Most of the model's time is spent here. Four rows at a time share each read of `x`.
 * @type {(x: Vector, weight: Vector, bias?: Vector) => Vector}
 */
export function linear(x, weight, bias) {
  const width = x.length;
  const y = new Float32Array(weight.length / width);
  let row = 0;
  for (; row + 3 < y.length; row += 4) {
    let first = 0;
    let second = 0;
    let third = 0;
    let fourth = 0;
    for (let i = 0, at = row * width; i < width; i++, at++) {
      const value = x[i];
      first += value * weight[at];
      second += value * weight[at + width];
      third += value * weight[at + 2 * width];
      fourth += value * weight[at + 3 * width];
    }
    y[row] = first;
    y[row + 1] = second;
    y[row + 2] = third;
    y[row + 3] = fourth;
  }
  for (; row < y.length; row++) y[row] = dot(x, 0, weight, row * width, width);
  return bias ? addTo(y, bias) : y;
}

/** @type {(sum: Vector, x: Vector) => Vector} */
export function addTo(sum, x) {
  for (let i = 0; i < sum.length; i++) sum[i] += x[i];
  return sum;
}

/** @type {(x: Vector, kind: "rms" | "layer", epsilon: number, gain?: Vector, bias?: Vector) => Vector} */
export function normalised(x, kind, epsilon, gain, bias) {
  const mean = kind === "layer" ? x.reduce((sum, value) => sum + value, 0) / x.length : 0;
  const y = x.map((value) => value - mean);
  const size = Math.sqrt(dot(y, 0, y, 0, y.length) / y.length + epsilon);
  for (let i = 0; i < y.length; i++) {
    y[i] = (y[i] / size) * (gain ? gain[i] : 1) + (bias ? bias[i] : 0);
  }
  return y;
}

/** @type {(scores: Vector, temperature?: number) => Vector} */
export function softmax(scores, temperature = 1) {
  const probs = new Float32Array(scores.length);
  let largest = -Infinity;
  let total = 0;
  for (let i = 0; i < scores.length; i++) if (scores[i] > largest) largest = scores[i];
  for (let i = 0; i < scores.length; i++) {
    probs[i] = Math.exp((scores[i] - largest) / temperature);
    total += probs[i];
  }
  for (let i = 0; i < probs.length; i++) probs[i] /= total;
  return probs;
}

/**
 * Formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7.
 * @type {(x: number) => number}
 */
function erf(x) {
  const t = 1 / (1 + 0.3275911 * Math.abs(x));
  const series =
    0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  return Math.sign(x) * (1 - t * series * Math.exp(-x * x));
}

/** @type {Record<string, (x: number) => number>} */
export const ACTIVATIONS = {
  relu: (x) => Math.max(0, x),
  gelu: (x) => (x * (1 + erf(x / Math.SQRT2))) / 2,
  gelu_tanh: (x) => (x * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)))) / 2,
  relu2: (x) => Math.max(0, x) ** 2,
  swiglu: (x) => x / (1 + Math.exp(-x)),
};
