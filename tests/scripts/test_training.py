"""The default model of the train command, its hyperparameter search, and its metrics."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fusetape import layers
from fusetape.scripts import options
from fusetape.scripts.commands.train import _DataFileJob
from fusetape.scripts.main import run_command
from fusetape.scripts.preprocessing.pipeline import prepare_data
from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.report.scores import compute_evaluation, format_evaluation
from fusetape.scripts.training import encoding
from fusetape.scripts.training.ensemble import EnsembleTrainer, create_members
from fusetape.scripts.training.hyperparameters import generate_trials
from fusetape.scripts.training.job import create_strategy
from fusetape.scripts.training.search import create_splits

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"

pytestmark = pytest.mark.usefixtures("sample_table_directory")


def parse_flags(command_line):
    flags = options.define_flags("train")
    flags(["train", *command_line.split()])
    return flags


@pytest.mark.slow
def test_search_ranks_diverged_trial_last_and_trains_best_as_ensemble(capsys):
    command_line = (
        "train --data=items.csv --target=price --ignore=kind --optimizer=sgd --learning_rate=1e20,0.01 "
        "--hidden= --members=2 --epochs=1"
    )
    assert run_command(command_line.split()) == 0
    best_row, diverged_row = json.loads(Path("run/metrics.json").read_text())["search"]
    assert list(best_row) == ["learning_rate", "loss", "mae", "rmse", "r2"]
    assert diverged_row == {"learning_rate": 1e20, "failure": "diverged"}
    assert "Chose --learning_rate=0.01" in capsys.readouterr().out
    assert len(layers.load("run/model.fusetape").layers[1].members) == 2


def test_model_embeds_only_large_vocabularies(write_table, rng):
    codes = [f"c{index % 80}" for index in range(800)]
    path = write_table({"code": codes, "colour": ["red", "blue"] * 400, "y": rng.normal(size=800)})
    flags = parse_flags(f"--data={path} --target=y --hidden=4 --members=1")
    data = prepare_data(flags)
    (trainer,) = EnsembleTrainer(flags, data, create_members(flags, data, *generate_trials(flags))).trainers
    assert trainer.model(data.inputs[:2]).shape == (2, 1)
    assert trainer.model.layers[1].embeddings.shape == (80, 16)


@pytest.mark.parametrize(("version", "expected_width"), [(2, 1), (3, 1), (4, 15)])
def test_mostly_zero_column_is_encoded_by_format_version(
    write_table, prepare_training_file, rng, version, expected_width
):
    amounts = np.concatenate([np.zeros(1000), np.arange(110) % 11 + 1])
    path = write_table({"amount": amounts, "y": rng.normal(size=1110)})
    data = prepare_training_file(path, "--test_split=0", "--validation_split=0", version=version)
    # Version 4 adds three bins, and an indicator for each of the 11 amounts.
    assert encoding.build_encoder(data, 4)(data.inputs[:1]).shape[1] == expected_width


@pytest.mark.parametrize(
    ("arguments", "l1_factors", "weight_decay"),
    [
        ("--target=kind", [0.5 / 210, 0, 0], 0.2),
        ("--target=price", [0.03 / 210, 0, 0], 0.2),
        ("--target=kind --l1=0 --weight_decay=0", [0, 0, 0], None),
        ("--target=kind --l1=0.1", [0.1, 0.1, 0.1], 0.2),
        ("--target=kind --hidden=", [0], None),
    ],
)
def test_default_regularization_of_a_table(arguments, l1_factors, weight_decay):
    job = _DataFileJob(parse_flags(f"--data=items.csv --members=1 {arguments}"))
    job.build(None)
    (trainer,) = job._ensemble.trainers
    dense_layers = [layer for layer in trainer.model.layers if isinstance(layer, layers.Dense)]
    regularizers = [layer.kernel_regularizer for layer in dense_layers]
    assert [regularizer.l1 if regularizer else 0 for regularizer in regularizers] == pytest.approx(l1_factors)
    assert trainer.optimizer.weight_decay == weight_decay


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_run_resumes_with_the_defaults_of_its_version(version):
    stored_path = STORED_DIRECTORY / f"v{version}"
    shutil.copytree(stored_path / "run", "run")
    Path("run/metrics.json").unlink()
    arguments = ["--target=kind", "--epochs=3", "--hidden=3", "--learning_rate=0.1", "--members=2"]
    assert run_command(["train", f"--data={stored_path}/table.csv", *arguments]) == 0
    expected_metrics = json.loads((stored_path / "run/metrics.json").read_text())["test"]
    assert json.loads(Path("run/metrics.json").read_text())["test"] == pytest.approx(expected_metrics, 1e-4)


def test_distribute_flag_selects_strategy(monkeypatch):
    assert create_strategy("none") is None
    assert isinstance(create_strategy("mirrored"), tf.distribute.MirroredStrategy)
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(ValueError, match="TF_CONFIG"):
        create_strategy("workers")


@pytest.mark.parametrize("is_autocorrelated", [False, True])
def test_dates_get_local_bins_only_if_target_is_autocorrelated(
    write_table, prepare_training_file, rng, is_autocorrelated
):
    window = np.ones(8 if is_autocorrelated else 1)
    noise = np.convolve(rng.normal(size=1000), window, "same")
    days = np.arange("2020", "2023", dtype="datetime64[D]")[:1000]
    data = prepare_training_file(write_table({"day": days, "y": noise + np.sin(np.arange(1000) / 58)}))
    (date_encoder,) = encoding.build_encoder(data, 8).layers
    assert bool(date_encoder.local_bins) == is_autocorrelated


@given(fold_count=st.integers(2, 7), seed=st.integers(0, 99))
def test_members_and_folds_partition_non_test_rows(fold_count, seed):
    flags = parse_flags(f"--data=items.csv --target=kind --folds={fold_count} --seed={seed}")
    data = prepare_data(flags)
    non_test_indices = set(range(300)) - set(data.test_indices)
    splits = create_splits(flags, data)
    members = create_members(flags, data, *generate_trials(flags))

    assert sorted(np.concatenate([split.scoring_indices for split in splits])) == sorted(non_test_indices)
    member_splits = [(member.training_indices, member.validation_indices) for member in members]
    for parts in splits + member_splits:
        indices = np.concatenate(parts)
        assert set(indices) <= non_test_indices
        assert len(set(indices)) == len(indices)
        # A smaller fold drops one row, so that all folds train on equally many.
        assert len(indices) >= len(non_test_indices) - 1
    assert len({index for member in members for index in member.validation_indices}) == 6 * 30


def test_random_trials_sample_default_flags_and_choose_among_explicit_values():
    trials = generate_trials(parse_flags("--trials=9 --dropout=0.3 --activation=relu,gelu"))
    assert trials[0].learning_rate == 0.01
    assert len({trial.learning_rate for trial in trials}) > 6
    assert {(trial.dropout, trial.activation) for trial in trials} == {(0.3, "relu"), (0.3, "gelu")}


@given(seed=st.integers(0, 999), class_count=st.integers(2, 4))
def test_imbalanced_class_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    target = ClassificationTarget("y", list("abcd"[:class_count]), list("ABCD"[:class_count]))
    labels = np.concatenate([np.zeros(60), np.arange(20) % class_count])
    probabilities = rng.integers(1, 5, (80, class_count)) + 2 * np.eye(class_count)[labels.astype(int)]
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    predicted_labels = probabilities.argmax(axis=1)

    evaluation = compute_evaluation(target, labels, target.predict(lambda x: x, probabilities, labels))
    expected_balanced_accuracy = metrics.balanced_accuracy_score(labels, predicted_labels)
    assert evaluation["test"]["balanced_accuracy"] == pytest.approx(expected_balanced_accuracy)
    expected_recalls = metrics.recall_score(labels, predicted_labels, average=None)
    np.testing.assert_allclose(list(evaluation["recall"].values()), expected_recalls)
    if class_count == 2:
        assert evaluation["test"]["auc"] == pytest.approx(metrics.roc_auc_score(labels, probabilities[:, 1]))
    else:
        assert "auc" not in evaluation["test"]
    assert f"commonest class, A: accuracy {np.mean(labels == 0):.2%}" in format_evaluation(evaluation)
