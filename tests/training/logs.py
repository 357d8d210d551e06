"""Rows and quick trees that the training tests share."""

from xgboost import XGBClassifier

from treelr_export.training.demo import click_log


def clicks(n_rows, seed=0):
    frame = click_log(n_rows, seed).to_pandas()
    return frame.drop(columns="click"), frame["click"].to_numpy()


def few_trees():
    return XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1)
