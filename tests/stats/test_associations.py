import numpy as np
import pandas as pd
import pytest
import scipy.stats

from torchfos.stats.associations import compute_associations


def test_confounded_columns_keep_their_error_rate():
    rng = np.random.default_rng(0)
    site, age = rng.random(120) < 0.3, rng.uniform(20, 80, 120)
    covariates = pd.DataFrame({"site": site.astype(str), "age": age})
    effect = 2 * site + np.square(age - 40) / 500
    columns = covariates.assign(
        diagnosis=(rng.random(120) < 0.15 + 0.7 * site).astype(str),
        memory=effect + rng.normal(size=120),
        scanner=np.where(site, "a", "b"),
    )
    scores = pd.DataFrame(effect[:, None] + rng.normal(size=(120, 400)))
    table = compute_associations(scores, columns, None, covariates)
    rates = (table.p_value < 0.05).groupby(table.column).mean()
    assert rates[["diagnosis", "memory"]].between(0.02, 0.09).all()
    assert rates["site"] > 0.9
    assert "scanner" not in rates
    assert compute_associations(scores[[0]], columns[["diagnosis"]]).p_value[0] < 0.01


def test_constant_covariate_gives_unadjusted_measures():
    rng = np.random.default_rng(1)
    scores = pd.DataFrame(rng.normal(size=(30, 2)))
    columns = pd.DataFrame({"x": rng.normal(size=30) - scores[0], "y": list("abc") * 10})
    table = compute_associations(scores, columns, None, pd.DataFrame({"site": ["a"] * 30}))
    assert table.value.tolist() == pytest.approx(
        compute_associations(scores, columns).value.tolist()
    )
    assert table.p_value[0] == pytest.approx(scipy.stats.spearmanr(scores[0], columns.x).pvalue)
