"""Amounts whose scale varies are an error, and codes that resemble them are categories."""

import pytest


def fill_templates(templates, row_count=120, value_count=30):
    return [templates[i % len(templates)].format(i % value_count + 1) for i in range(row_count)]


@pytest.mark.parametrize(
    "cells",
    [
        fill_templates(["${}.5M", "${}00K"]),
        fill_templates(["${}M"], value_count=3),
        fill_templates(["{}.5M", "{}K"], value_count=4),
        fill_templates(["{}K", "{}M", "{}B"]),
        fill_templates(["£{}bn", "£{}m", "undisclosed"]),
        fill_templates(["{},5 Mio. €", "{} Tsd. €"]),
        fill_templates(["USD {} million", "USD {} billion"]),
        fill_templates(["-${}MM", "(${}K)", "${}"]),
        fill_templates(["${}K/yr", ">${}M"]),
        fill_templates(["{}万円", "{}億円"]),
        fill_templates(["{}.5 kg", "{}00 g", "{} lb"]),
        fill_templates(["{}S", "{}M", "{}L"]),
    ],
    ids=lambda cells: cells[0],
)
def test_amounts_of_varying_scale_are_an_error(prepare_column, cells):
    with pytest.raises(ValueError, match=r"line \d+, column 'a'.*--categorical=a "):
        prepare_column(cells)
    with pytest.raises(ValueError, match=r"line \d+, column 'a'.*--task=classification"):
        prepare_column(cells, "--target=a")
    assert "a" in prepare_column(cells, "--categorical=a").preprocessor.features.categories


@pytest.mark.parametrize(
    "cells",
    [
        ["5K", "10K"] * 20,
        ["<=50K", ">50K"] * 20,
        ["<$50K", ">$50K"] * 20,
        ["$0-$50K", "$50K-$100K", "$100K+"] * 20,
        ["3M", "IBM", "Intel"] * 20,
        fill_templates(["{}A", "{}B", "{}K"]),
    ],
    ids=lambda cells: cells[0],
)
def test_codes_and_ranges_are_categories(prepare_column, cells):
    assert "a" in prepare_column(cells).preprocessor.features.categories


@pytest.mark.parametrize(
    "suffixes",
    [
        ["OK", "OK", "NG"],
        [" Fall", " Fall", " Spring"],
        ["Q1", "Q1", "Q2"],
        ["est", "est", ""],
        ["b", "b", "c"],
    ],
)
def test_years_with_differing_suffixes_are_categories(prepare_column, suffixes):
    cells = [f"{1980 + i % 40}{suffixes[i % 3]}" for i in range(480)]
    assert len(prepare_column(cells).preprocessor.features.categories["a"]) > 70


def test_measurements_in_the_range_of_years_keep_their_unit(prepare_column):
    cells = [f"{1900 + i} kg" for i in range(40)]
    assert prepare_column([*cells, "1999"]).preprocessor.number_formats["a"].unit == "kg"
    with pytest.raises(ValueError, match="'1999 lb' is not a number"):
        prepare_column([*cells, "1999 lb"])


@pytest.mark.parametrize("template", ["{} ₽", "₩{}", "₺{}"])
def test_currency_signs_are_numbers(prepare_column, template):
    data = prepare_column([template.format(i * 10) for i in range(30)])
    assert data.inputs[:, 0].tolist() == list(range(0, 300, 10))


def test_points_that_may_group_thousands_are_an_error(write_table, prepare_training_file):
    path = write_table({"a": ["1.200", "850", "12.345"] * 10, "y": range(30)})
    with pytest.raises(ValueError, match="'1.200' could mean 1.2 or 1200. Give --decimal"):
        prepare_training_file(path)
    assert prepare_training_file(path, "--decimal=comma").inputs[:3, 0].tolist() == [1200, 850, 12345]
    path = write_table({"a": ["1.250", "850.000", "12.375"] * 10, "y": range(30)})
    assert prepare_training_file(path).inputs[:3, 0].tolist() == [1.25, 850, 12.375]
