"""Which spellings are one category, and which mean that a cell is missing."""

import pytest


@pytest.mark.parametrize("spellings", [["ABCD", "Abcd"], ["polish", "Polish", ""]])
def test_values_that_differ_only_in_case_are_rejected(prepare_column, spellings):
    cells = spellings * 10
    with pytest.raises(ValueError, match="differ only in letter case.*--categorical=a or --ignore=a"):
        prepare_column(cells)
    with pytest.raises(ValueError, match="differ only in letter case"):
        prepare_column(cells, "--target=a")
    assert prepare_column(cells, "--ignore=a").preprocessor.features.names == ["x"]


def test_run_of_format_version_2_still_merges_values_that_differ_only_in_case(prepare_column):
    data = prepare_column(["Yes", "YES", "yes", ""] * 10, version=2)
    assert data.preprocessor.features.categories == {"a": ["", "yes"]}


def test_categorical_flag_merges_values_that_differ_only_in_case(prepare_column):
    data = prepare_column(["Yes", "YES", "yes", ""] * 10, "--categorical=a")
    assert data.preprocessor.features.categories == {"a": ["", "yes"]}


@pytest.mark.parametrize("spellings", ["AABB Aabb CCDD US", "AABBCC AaBbCc aabbcc ddeeff", "AABB Aabb"])
def test_genotypes_keep_their_letter_case(prepare_column, write_table, transform_new_rows, spellings):
    genotypes = spellings.split()
    data = prepare_column(genotypes * 10)
    assert data.preprocessor.features.categories["a"] == genotypes
    assert "letter case" not in "".join(data.report)
    new_cells = [*genotypes, "aABB"]
    new_path = write_table({"a": new_cells, "x": [0] * len(new_cells)}, "new.csv")
    assert transform_new_rows(data, new_path)[:, 1].tolist() == [*range(len(genotypes)), -1]


def test_run_of_format_version_3_still_merges_genotypes(prepare_column):
    data = prepare_column(["AABB", "Aabb", "other"] * 10, version=3)
    assert data.preprocessor.features.categories == {"a": ["aabb", "other"]}


@pytest.mark.parametrize("arguments", [[], ["--categorical=a"], ["--target=a"]])
def test_report_names_merged_case_variants(prepare_column, arguments):
    data = prepare_column(["polish", "Polish", "wax"] * 10, *arguments)
    (line,) = [line for line in data.report if line.startswith("  a:")]
    assert "differ only in letter case, such as 'Polish' and 'polish', are one category" in line


def test_stored_keys_that_differ_only_in_case_match_exactly(prepare_column, write_table, transform_new_rows):
    data = prepare_column(["red", "green", "blue"] * 10)
    data.preprocessor.features.categories["a"] = ["AABB", "Aabb", "aabb"]
    new_path = write_table({"a": ["AABB", "Aabb", "aabb", "AAbb"], "x": [0] * 4}, "new.csv")
    assert transform_new_rows(data, new_path)[:, 1].tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize(("spelling", "code"), [("Na", "Cl"), ("na", "eu"), ("na", "EMEA")])
def test_na_in_another_case_beside_codes_requires_the_missing_flag(prepare_column, spelling, code):
    cells = [spelling, code, "other"] * 10
    with pytest.raises(ValueError, match=f"'{spelling}' may be a missing value.*--missing=NA.*--missing= "):
        prepare_column(cells)
    assert "na" in prepare_column(cells, "--missing=").preprocessor.features.categories["a"]
    assert "" in prepare_column(cells, "--missing=NA").preprocessor.features.categories["a"]


@pytest.mark.parametrize(
    ("cells", "arguments", "labels"),
    [
        ("AA Aa aa BB", [], "AA Aa BB aa"),
        ("AaBb AABB aabb", [], "AABB AaBb aabb"),
        ("iPhone iPhone IPHONE McDonald McDonald MCDONALD", [], "McDonald iPhone"),
        ("NA EMEA APAC", [], "APAC EMEA NA"),
        ("Aaa AAA Baa", [], "AAA Aaa Baa"),
        ("Yes Yes yes No No NO NA", [], "No Yes"),
        ("NA EU AS null", [], "AS EU NA"),
        ("Na Cl K", ["--missing="], "Cl K Na"),
        ("M F NA", [], "F M"),
        ("NA EU AS", ["--missing=NA"], "AS EU"),
        ("NA EMEA none", ["--missing=None"], "EMEA NA"),
    ],
)
def test_codes_are_case_sensitive_and_words_are_not(prepare_column, cells, arguments, labels):
    data = prepare_column(cells.split() * 9, "--target=a", *arguments)
    assert sorted(data.preprocessor.target.labels) == labels.split()
