"""Is a variant better than the baseline? Paired differences, with Student's t intervals."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from common.variants import CONTROL

BASELINES = ("stock", "unet")
LOSS = "val_loss"
FEWEST_SAMPLES = 3  # with two, the interval is thirteen standard errors to each side
ROUNDING = 1e-4  # of a float32 score in percent
LEAST_KAPPA = 0.05
COSTS = ["parameters", "gmacs", "ms_per_image", "train_seconds", "run_seconds"]
NOTHING = "nothing was learned"


def baseline_of(variants: Iterable[str]) -> str:
    """The stock model if it is there, and otherwise the first."""
    return min(variants, key=lambda variant: (variant not in BASELINES, variant == CONTROL))


def beats_chance(confusion: np.ndarray) -> bool:
    """Whether predictions are right more often than if they were shuffled, which one class for all never is.

    The excess must be significant, and since a mask's pixels make any excess so, Cohen's kappa must be large enough.
    """
    total, right = int(confusion.sum()), int(confusion.trace())
    chance = float((confusion.sum(0) / total) @ (confusion.sum(1) / total)) if total else 1
    if chance >= 1 or (right / total - chance) / (1 - chance) < LEAST_KAPPA:
        return False
    return bool(stats.binom.sf(right - 1, total, chance) < 0.05)


def unlearned(results: pd.DataFrame) -> list[str]:
    """The variants that were no better than chance in at least half of their runs."""
    learned = results.reindex(columns=["learned"])["learned"].astype(float).groupby(results["variant"]).mean()
    return learned.index[learned <= 0.5].tolist()


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean, or NaN where there is too little spread to estimate it from.

    On a small test set a few seeds can all differ by the same one photo, which is chance and not certainty.
    """
    values = pd.Series(differences, dtype=float)
    if len(values) < FEWEST_SAMPLES or values.std() < ROUNDING:
        return math.nan, math.nan
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem()
    return values.mean() - half, values.mean() + half


def compare(results: pd.DataFrame, metric: str, baseline: str) -> pd.DataFrame:
    """One row for each variant, the baseline first. Higher scores are better, and a lower loss.

    Runs pair up by seed and fold. Every seed's folds score the same images, so with several seeds the folds are
    averaged first and the seeds are the samples. With one seed, its folds are.
    """
    keys = [key for key in ("seed", "fold") if key in results]
    scores = results.pivot(index=keys, columns="variant", values=metric).astype(float)
    nothing = len(unlearned(results)) == len(scores.columns)
    rows = []
    for variant in sorted(scores.columns, key=lambda variant: (variant != baseline, variant == CONTROL)):
        row = {"variant": variant, "runs": scores[variant].count(), "mean": scores[variant].mean()}
        if variant == baseline or nothing:
            row |= {"pairs": 0, "difference": math.nan, "low": math.nan, "high": math.nan}
            row["verdict"] = NOTHING if nothing else "baseline"
        else:
            paired = (scores[variant] - scores[baseline]).dropna()
            by_seed = paired.groupby("seed").mean()
            samples = by_seed if len(by_seed) > 1 else paired
            low, high = interval(samples.tolist())
            row |= {"pairs": len(samples), "difference": samples.mean(), "low": low, "high": high}
            row["verdict"] = _verdict(-samples if metric == LOSS else samples)
        rows.append(row | results[results["variant"] == variant].reindex(columns=COSTS).mean().to_dict())
    return pd.DataFrame(rows)


def _verdict(gains: pd.Series) -> str:
    low, high = interval(gains.tolist())
    if math.isnan(low) and (len(gains) < FEWEST_SAMPLES or gains.any()):
        return "too few seeds to tell"
    return "better" if low > 0 else "worse" if high < 0 else "no difference was shown"
