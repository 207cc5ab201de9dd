"""How often `compare` tells two equal arms apart, for someone who adds seeds as it advises.

python -m benchmarks.error_rate
"""

import argparse

import numpy as np

from chargpt.experiments.ranking import paired_difference


def false_verdicts(trials: int, seeds: int = 3, counting_looks: bool = True) -> float:
    """Each seed's loss is drawn from one normal distribution, for both arms."""
    losses, false = np.random.default_rng(0).normal(2, 0.01, (trials, 2, 50)).tolist(), 0
    for ours, theirs in losses:
        count, look = seeds, 0
        while count:
            difference = paired_difference(ours[:count], theirs[:count], look=look)
            low, high = difference["interval"]
            false += not low <= 0 <= high
            count, look = difference["seeds_to_settle"], look + counting_looks
    return false / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200_000)
    trials = parser.parse_args().trials
    for seeds in (2, 3, 5):
        spent, unspent = (false_verdicts(trials, seeds, counting) for counting in (True, False))
        print(f"From {seeds} seeds: {spent:.2%}, and {unspent:.2%} if each look were the first")


if __name__ == "__main__":
    main()
