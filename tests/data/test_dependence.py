import warnings

import numpy as np
import pandas as pd
import pytest

from cnf.config.loading import load_config
from cnf.data.dependence import dependent_columns
from cnf.errors import InputError, Notice
from cnf.tasks.dataset import load_dataset

RNG = np.random.default_rng(0)
A, B, NOISE = RNG.normal(size=(3, 500))
FRACTIONS = RNG.dirichlet([2, 3, 4], 500)
TABLES = {
    "a sum": np.column_stack([A, B, A + 2 * B]),
    "fractions": FRACTIONS,
    "percentages": 100 * FRACTIONS,
    "another unit": np.column_stack([20 + 5 * A, B, 68 + 9 * A]),
    "amounts": np.column_stack([np.exp(A), 10 * np.exp(B), np.exp(A) + 10 * np.exp(B)]),
}


def complaints(path, **keys):
    """Return the error or the notices that loading a table gives."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", Notice)
        try:
            load_dataset(load_config({"data": {"path": path, **keys}}).data, {}, 0)
        except InputError as error:
            return str(error)
    return " ".join(str(note.message) for note in notes)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("written", ["%.17g", "%.6f", "%.4f", "%.2f", "%.6g", "%.3e", "float32"])
def test_a_dependent_column_is_named_at_the_precision_of_its_file(tmp_path, name, written):
    source = frame = pd.DataFrame(TABLES[name], columns=list("abc"))
    if written == "float32":
        source = frame.astype(np.float32)
    else:
        frame.to_csv(source := tmp_path / "table.csv", index=False, float_format=written)
    assert "column 'c' is" in (said := complaints(source))
    assert ("combination of 'a' " if name == "another unit" else "of 'a', 'b' ") in said.replace(
        ", to the", " to the"
    )


@pytest.mark.parametrize(("noise", "decimals"), [(1e-2, 4), (1e-4, 6), (1e-7, 12), (1, 0)])
def test_a_close_relation_that_the_digits_resolve_has_a_density(noise, decimals):
    points = np.column_stack([A, B, A + 2 * B + noise * NOISE]).round(decimals)
    assert not list(dependent_columns(points))


def test_each_dependent_column_is_found_with_those_that_determine_it():
    points = np.column_stack([A, 3 * A, B, np.ones(500), NOISE, B - NOISE]).round(5)
    assert [found[:2] for found in dependent_columns(points)] == [(1, [0]), (5, [2, 4])]


def test_a_column_that_its_context_determines_is_named():
    frame = pd.DataFrame({"a": A, "b": B, "c": A + 2 * B}).round(6)
    assert "'c' is dependent" in complaints(frame, context="a")
    frame = frame.assign(site=np.where(A > 0, "north", "south"), c=np.where(A > 0, 1.25, 7.5))
    assert "combination of 'site'" in complaints(frame, context="site")


@pytest.mark.parametrize("error", [0.1, 1, 9999])
def test_a_mistyped_value_hides_no_dependence(error):
    frame = pd.DataFrame({"a": A, "b": B, "c": A + 2 * B}).round(6)
    frame.loc[3, "c"] += error
    assert "linear combination of 'a', 'b'" in complaints(frame)


def test_the_rounding_of_a_context_counts_too():
    frame = pd.DataFrame({"a": A, "b": B, "c": 100 * A}).round(3)
    assert "'c' is dependent" in complaints(frame, context="a")


WEIGHT, HEIGHT = 70 * np.exp(0.2 * A), 1.7 * np.exp(0.1 * B)
PRODUCTS = {
    "a product": np.column_stack([np.exp(A), np.exp(B), np.exp(A + B)]),
    "a ratio": np.column_stack([WEIGHT, HEIGHT, WEIGHT / HEIGHT**2]),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("decimals", [3, 6, 15])
@pytest.mark.parametrize("context", [[], ["a"]])
def test_a_product_or_a_ratio_is_named(name, decimals, context):
    frame = pd.DataFrame(PRODUCTS[name], columns=list("abc")).round(decimals)
    frame.loc[3, "c"] *= 1.5
    said = complaints(frame, context=context)
    assert "'c' is dependent" in said
    assert "product or ratio of powers of 'a', 'b'" in said


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_noise_that_the_digits_resolve_has_a_density(name):
    frame = pd.DataFrame(PRODUCTS[name], columns=list("abc"))
    assert "dependent" not in complaints(frame.assign(c=frame.c * (1 + 1e-3 * NOISE)).round(6))
