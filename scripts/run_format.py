"""The file names and keys that are stored in a run directory.

Existing runs and users' scripts depend on these values, so they never change. The keys of preparation.json
belong to `preprocessing`, and the metric names ("loss", "accuracy", "mae", ...) to its target classes.
"""

FLAGS_FILE = "flags.txt"
# The flags that the run was trained with. Users edit FLAGS_FILE. Format version 1 has no such record.
FLAGS_RECORD_FILE = ".trained-with"
MODEL_FILE = "model.fusetape"
# Replaces MODEL_FILE if the user's code builds the model: with --model, or in a script.
WEIGHTS_FILE = "weights.fusetape"
PREPROCESSOR_FILE = "preparation.json"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.png"
TEST_PREDICTIONS_FILE = "test_predictions.csv"
CHECKPOINT_DIRECTORY = "checkpoints"
TENSORBOARD_DIRECTORY = "tensorboard"
STAGING_DIRECTORY = ".next"
# In CHECKPOINT_DIRECTORY, followed by the index of a search's Population.
SEARCH_DIRECTORY_PREFIX = "search_"

# Comment lines in FLAGS_FILE and FLAGS_RECORD_FILE.
CHECKSUM_PREFIX = "# data checksum: "
SCRIPT_PREFIX = "# script: "  # replaces CHECKSUM_PREFIX in the run of a user's script
MODEL_PREFIX = "# --model="  # a comment, so that a run directory never causes an import
VERSION_PREFIX = "# format version: "
UNSET_FLAG_TEMPLATE = "--{name} is not set"

# The kind of archive that WEIGHTS_FILE is, and the keys that its manifest has with --model.
WEIGHTS_KIND = "weights"
ENCODER = "encoder"
MEMBERS = "members"
# The only key of a script's manifest, which is optional: the attribute path of each array's weight.
WEIGHT_PATHS = "weight_paths"
# Keys of an entry under MEMBERS.
INPUT_LAYERS = "input_layers"
BUILDER_ARGUMENTS = "arguments"
INPUT_SHAPE = "input_shape"
OUTPUT_SIZE = "output_size"
IS_CLASSIFIER = "is_classifier"
PROBE_OUTPUTS = "probe_outputs"
BUILDER_SEED = "seed"  # optional

TEST_PREDICTIONS_HEADER = ("row", "actual", "predicted")

# Top-level keys of METRICS_FILE.
HISTORY = "history"
SEARCH = "search"
TEST = "test"
BASELINE = "baseline"
RECALL = "recall"
IMPORTANCE = "importance"

# Keys under TEST and BASELINE.
BALANCED_ACCURACY = "balanced_accuracy"
AUC = "auc"
BASELINE_PREDICTION = "answer"

# Keys of a row under SEARCH. --trials samples the flags in this order.
HYPERPARAMETER_FLAGS = (
    "hidden",
    "activation",
    "optimizer",
    "schedule",
    "batch_size",
    "learning_rate",
    "dropout",
    "weight_decay",
    "l1",
    "l2",
)
STANDARD_DEVIATION_SUFFIX = "_sd"
FAILURE = "failure"
FAILURE_DIVERGED = "diverged"
