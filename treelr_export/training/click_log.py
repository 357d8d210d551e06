"""A seeded synthetic log of ad impressions, with what makes real ones hard: rare clicks, skewed IDs and gaps."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from treelr_export.model.arrays import Floats, Ints

_DEVICES = np.array(["phone", "desktop", "tablet", "tv"])


def click_log(n_rows: int, seed: int = 0) -> pa.Table:
    """Clicks follow from interactions of the numbers, which suit trees, and from IDs, which suit a linear head."""
    rng = np.random.default_rng(seed)

    def draw(n_labels: int, spread: float) -> tuple[Ints, Floats]:
        popularity = 1 / np.arange(5, n_labels + 5) ** 0.8
        drawn = rng.choice(n_labels, n_rows, p=popularity / popularity.sum())
        return drawn, rng.normal(0, spread, n_labels)[drawn]

    (ad, by_ad), (site, by_site), (city, by_city) = draw(600, 0.6), draw(400, 0.5), draw(200, 0.3)
    device = rng.choice(len(_DEVICES), n_rows, p=[0.6, 0.27, 0.1, 0.03])
    hour, position = rng.integers(24, size=n_rows), rng.integers(1, 7, size=n_rows)
    price, user_ctr = rng.lognormal(3, 0.9, n_rows).round(2), rng.beta(2, 25, n_rows).round(4)
    times_seen, new_user = rng.poisson(2, n_rows), rng.random(n_rows) < 0.15
    margin = -2.6 + by_ad + by_site + by_city - 0.45 * np.log(position) - 0.12 * times_seen
    margin += np.where(new_user, 0.2, 9 * (user_ctr - 0.07))
    margin += 1.3 * ((hour >= 18) == (device == 0)) - 1.1 * ((price > 25) == (position > 2))
    return pa.table(
        {
            "hour": hour,
            "position": position,
            "price": price,
            "user_ctr": pa.array(user_ctr, mask=new_user),
            "times_seen": times_seen,
            "device": _DEVICES[device],
            "ad": np.char.add("ad", ad.astype(str)),
            "site": np.char.add("site", site.astype(str)),
            "city": np.char.add("city", city.astype(str)),
            "click": (rng.random(n_rows) < expit(margin)).astype(np.int64),
        }
    )
