"""Tests the layers for tabular data against float64 NumPy and Python's calendar."""

import calendar
import datetime

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fusetape import layers, loops


@given(st.integers(0, 999), st.integers(2, 9), st.sampled_from([0.1, 1, 6]))
def test_piecewise_linear_interpolates_between_quantiles_at_any_scale(seed, bins, sigma):
    training_count = bins * 20 + 1  # so that every 20th value is a quantile
    x = np.random.default_rng(seed).lognormal(0, sigma, (training_count + 30, 1)).astype("float32")
    training_x, test_x = np.split(x, [training_count])
    y = layers.PiecewiseLinear(bins).adapt(training_x)(x).numpy()

    edges = np.sort(training_x[:, 0])[::20]
    basis = np.stack([np.interp(x[:, 0], edges[i : i + 2], [0, 0.3]) for i in range(bins)], 1)
    np.testing.assert_allclose(y[:, 1:], basis - basis[:training_count].mean(0), atol=1e-4)

    z = (test_x - training_x.mean(dtype=float)) / training_x.std(dtype=float)
    compressed = np.where(abs(z) > 3, np.sign(z) * (3 + np.log(np.maximum(abs(z) - 2, 1))), z)
    np.testing.assert_allclose(y[training_count:, :1], compressed, atol=1e-4)


def test_piecewise_linear_encodes_missing_constant_and_binary_columns():
    x = np.array([[1, 5, 0], [np.nan, 5, 1], [3, 5, 0], [2, 5, 1]], "float32")
    y = layers.PiecewiseLinear().adapt(x)(np.array([[np.nan, 5, np.nan], [2, 6, 1]], "float32"))
    np.testing.assert_allclose(y, [[0, 0, 0, 0, 0, 1], [0, 1, 1, 0.1, -0.1, 0]], atol=1e-6)


def test_piecewise_linear_without_bins_does_not_compress_outliers():
    layer = layers.PiecewiseLinear(0).adapt([[0.0], [1.0]])
    assert layer([[50.5]]).numpy().tolist() == [[100]]


def test_resolve_ties_gives_the_bins_to_the_minority_values():
    amounts = np.arange(1, 162) ** 2.0
    x = np.concatenate([np.zeros(5000), amounts])[:, None]
    assert layers.PiecewiseLinear(10).adapt(x)(x).shape[1] == 1
    y = layers.PiecewiseLinear(10).adapt(x, resolve_ties=True)(x).numpy()

    edges = [0, *amounts[::20]]
    basis = np.stack([np.interp(x[:, 0], edges[i : i + 2], [0, 0.3]) for i in range(9)], 1)
    np.testing.assert_allclose(y[:, 1:], basis - basis.mean(0), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_resolve_ties_adds_indicators_for_repeated_amounts(dtype):
    amounts = np.repeat([0, 0.1, 7.7, 3.3, np.nan], [100, 5, 9, 4, 200])
    mostly_zero = np.concatenate([amounts, np.arange(10, 20)])
    x = np.stack([np.arange(len(mostly_zero)) % 20, mostly_zero], 1)
    layer = layers.PiecewiseLinear(4).adapt(x, resolve_ties=True)
    y = layer(np.array([[1, value] for value in (7.7, 0.1, 7.71, 3.3, 0, np.nan)], dtype)).numpy()
    # The missing-value indicator, and then those of 7.7 and 0.1.
    assert y[:, -3:].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(("column_count", "indicators_per_column"), [(1, 128), (5, 51)])
def test_resolve_ties_limits_the_indicator_count(column_count, indicators_per_column):
    column = np.concatenate([np.zeros(2000), np.arange(1500) % 300 + 1])
    layer = layers.PiecewiseLinear(4).adapt(np.tile(column[:, None], column_count), resolve_ties=True)
    assert np.bincount(layer.figures["indicator_sources"]).tolist() == [indicators_per_column] * column_count


@given(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.integers(0, 4000), st.integers(0, 20))
def test_resolve_ties_keeps_the_bin_limit_and_spans_the_data(counts, extra_count, bins):
    counts[len(counts) // 2] += extra_count
    x = np.repeat(np.arange(len(counts)), counts)[:, None]
    widths = layers.PiecewiseLinear(bins).adapt(x, resolve_ties=True).figures["widths"]
    assert len(widths) <= bins
    assert widths.sum() in (0, len(counts) - 1)


def test_adapt_detects_one_missing_value_in_large_data():
    x = np.ones((2_000_000, 1), "float32")
    x[1_234_567] = np.nan
    layer = layers.PiecewiseLinear().adapt(x)
    assert layer(x[1_234_566:1_234_568]).numpy().tolist() == [[0, 0], [0, 1]]


@given(st.datetimes(datetime.datetime(1901, 1, 1), datetime.datetime(2099, 12, 31)))
def test_dates_trend_and_cycles_match_calendar(timestamp):
    hours = np.arange("2020", "2022", 7, dtype="datetime64[h]")
    layer = layers.Dates(0).adapt(layers.Dates.columns(hours))
    y = layer(layers.Dates.columns([timestamp])).numpy()[0]
    midnight = timestamp.replace(hour=0, minute=0, second=0, microsecond=0)
    phases = [
        (timestamp.timetuple().tm_yday - 1) / (365 + calendar.isleap(timestamp.year)),
        (timestamp.day - 1) / calendar.monthrange(timestamp.year, timestamp.month)[1],
        (timestamp.weekday() - calendar.THURSDAY) % 7 / 7,
        (timestamp - midnight) / datetime.timedelta(1),
    ]
    angles = 2 * np.pi * np.array(phases)
    np.testing.assert_allclose(y[5:], [*np.sin(angles), *np.cos(angles)], atol=1e-5)
    trend = (np.datetime64(timestamp) - hours[0]) / np.timedelta64(7, "h")
    assert y[0] == pytest.approx((trend - (len(hours) - 1) / 2) / np.arange(len(hours)).std(), abs=1e-4)


def test_dates_encodes_only_spanned_cycles_and_local_bins_are_zero_outside_data():
    days = layers.Dates.columns([*np.arange("2020-03-01", "2020-03-18", dtype="datetime64[D]"), "NaT"])
    layer = layers.Dates(0, local_bins=4).adapt(days)
    y = layer(layers.Dates.columns(["2020-03-07", "2020-04-01", "NaT"])).numpy()
    np.testing.assert_allclose(y[:, -5:], [[0, 0.75, 0.75, 0, 0], [0] * 5, [0] * 5], atol=1e-6)
    assert layer.cycles == (2,)
    assert y[2].tolist() == [0, 0, 1, 1] + [0] * 7


def test_category_embedding_has_separate_vectors_per_column_and_zeros_for_invalid_codes():
    layer = layers.CategoryEmbedding([2, 3000], 2, dtype="mixed_bfloat16")
    y = layer(np.array([[1, 2999], [-1, 0.5], [2, np.nan]], "float32"))
    expected = [[*layer.embeddings[1], *layer.embeddings[3001]], [0] * 4, [0] * 4]
    np.testing.assert_allclose(tf.cast(y, "float32"), expected, rtol=0.01)


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (layers.PiecewiseLinear, "Call `adapt`"),
        (layers.Dates, "Call `adapt`"),
        (lambda: layers.PiecewiseLinear().adapt([[1, 2]]), "adapted to 2 columns"),
        (lambda: layers.PiecewiseLinear().adapt([[np.inf]]), "infinite"),
        (lambda: layers.Dates().adapt([[1, 2]]), "days and seconds"),
        (lambda: layers.Columns([tf.abs], [[3]]), "only 3 columns"),
        (lambda: layers.Columns([tf.abs], [[0], [1]]), "one list of integer indices"),
        (lambda: layers.CategoryEmbedding([2] * 4), "at least 4 columns"),
        (lambda: layers.OneHot([2] * 4), "at least 4 columns"),
    ],
)
def test_invalid_use_raises(create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_layer()(np.ones((2, 3), "float32"))


@pytest.mark.slow
def test_vectorized_population_with_every_encoder_matches_eager_training(rng, caplog):
    days = layers.Dates.columns(np.datetime64("2020", "h") + rng.integers(9000, size=24).astype("m8[h]"))
    x = np.c_[rng.normal(size=(24, 2)), rng.integers(-1, 5, (24, 2)), days].astype("float32")
    x[3, 0] = np.nan
    x[5, 4:] = np.nan
    y = rng.normal(size=24).astype("float32")
    member_rows = [range(16), range(8, 24)]
    fit_options = {"epochs": 2, "batch_size": 8, "shuffle": False, "verbose": 0}

    def create_trainer(seed, **options):
        encoders = [
            layers.PiecewiseLinear(4).adapt(x[:, :2]),
            layers.OneHot([5]),
            layers.CategoryEmbedding([5], 2),
            layers.Dates(4, 4).adapt(x[:, 4:]),
        ]
        model = layers.Sequential([layers.Columns(encoders, [[0, 1], [2], [3], [4, 5]]), layers.Dense(1)])
        return loops.Trainer(model, "mse", "sgd", seed=seed, check_finite=False, **options)

    population = loops.Population(map(create_trainer, range(2)))
    population.fit(x, y, rows=member_rows, **fit_options)
    # A population that cannot be vectorized or compiled logs a warning.
    assert not [record for record in caplog.records if record.name.startswith("fusetape")]
    for seed, (member, rows) in enumerate(zip(population.trainers, member_rows, strict=True)):
        reference = create_trainer(seed, run_eagerly=True)
        reference.fit(x[rows], y[rows], **fit_options)
        for actual, expected in zip(member.model.get_weights(), reference.model.get_weights(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_date_phases_follow_the_gregorian_calendar_in_every_century():
    days = np.arange("1700", "2401", dtype="datetime64[D]")
    expected = []
    for unit in ("Y", "M"):
        start = days.astype(f"datetime64[{unit}]")
        end = (start + np.timedelta64(1, unit)).astype(days.dtype)
        expected.append((days - start) / (end - start))
    expected.append(days.astype(int) % 7 / 7)
    _, phases = layers.Dates()._compute_trend_and_phases(tf.constant(layers.Dates.columns(days)))
    np.testing.assert_allclose(phases[:, :3], np.stack(expected, 1), atol=1e-6)
