"""Metrics of a whole test set. A class or label for which one is undefined is left out of its mean."""

import numpy as np


def mean_ratio(above: np.ndarray, below: np.ndarray) -> float:
    """The mean of `above / below`, where `below` is not 0. NaN if it is 0 everywhere."""
    defined = below != 0
    return float((above[defined] / below[defined]).mean()) if defined.any() else np.nan


def auc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The area under the ROC curve of each column of [sample, label] scores, averaged."""
    wins = []
    pairs = []
    for own, is_positive in zip(scores.T, truth.T, strict=True):
        positives = np.sort(own[is_positive])
        negatives = np.sort(own[~is_positive])
        # A tie is counted by only one of the two searches, and so as half a win.
        wins.append(sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right")) / 2)
        pairs.append(len(positives) * len(negatives))
    return mean_ratio(np.array(wins), np.array(pairs))


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """For each column, the mean precision with each positive's score as the threshold; averaged."""
    sums = []
    for own, is_positive in zip(scores.T, truth.T, strict=True):
        positives = np.sort(own[is_positive])
        right = len(positives) - positives.searchsorted(positives)
        chosen = len(own) - np.sort(own).searchsorted(positives)
        sums.append((right / chosen).sum())
    return mean_ratio(np.array(sums), truth.sum(0))
