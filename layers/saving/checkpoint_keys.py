"""Every key that a checkpoint's manifest stores.

The names of these constants may change, but their values are the file format: to change one, add a
conversion to `migrations`. Signature keys are prose because error messages show them.
"""

# Sections of the manifest.
SIGNATURE = "identity"
VARIABLE_COUNT = "variables"
RUN_STATE = "position"
CALLBACK_STATES = "callbacks"
CHANGED_SETTINGS = "changes"
VALIDATION_STATE = "validation state"

# Optional sections, which the checkpoints of earlier releases lack.
VARIABLE_LAYOUT = "variable layout"
SCALAR_NAMES = "scalar names"
MODELS = "models"
FINAL_VALUES = "final values"

# The groups of the VARIABLE_LAYOUT section, besides those of each optimizer.
SEED_GROUP = "seed stream"
WEIGHTS_GROUP = "weights"
STATE_GROUP = "variables in `state`"
METRICS_GROUP = "metric variables"
OTHER_GROUP = "other variables"

# Signature entries that describe the run.
SEED = "seed"
INITIAL_EPOCH = "initial_epoch"
MEMBERS = "members"
STEPS_PER_EPOCH = "steps in an epoch"
REPORTED_NAMES = "reported values"
VARIABLE_SPECS = "variables"
LEARNING_RATE_CALLBACKS = "callbacks that set the learning rate"

# Signature entries that describe the data.
ROW_COUNT = "rows"
BATCH_SIZE = "batch size"
SHUFFLE = "shuffling"
DATA = "data"
SOURCES = "sources"
VALIDATION_DATA = "validation data"
VALIDATION_SOURCES = "validation sources"
VALIDATE_EMA = "validate_ema"  # present only if it is True

# Signature entries of the root objects. Each setting is stored under its attribute path from one of them,
# such as "model.layers[1].rate".
STATE = "state"
STEP = "step"
MODEL = "model"
OPTIMIZER = "optimizer"
LOSS = "loss"
LOSS_WEIGHTS = "loss_weights"
METRICS = "metrics"

# Further root objects of each member of a Population.
REGULARIZERS = "regularizers"
CONSTRAINTS = "constraints"
TRAINABLE_MASK = "trained weights"
WEIGHT_DECAY_EXCLUSIONS = "weights without weight_decay"
OVERWRITE_WITH_GRADIENT_MASK = "weights with overwrite_with_gradient"
JIT_COMPILE = "jit_compile"

# Values that a Population's step reports, which the REPORTED_NAMES entry lists.
MEMBER_IS_FINITE = "(is finite)"
MEMBER_CHECK_STATUS = "(fault)"

# The `checkpoint_key` of each of the library's stateful callbacks.
EARLY_STOPPING_CALLBACK = "EarlyStopping"
POPULATION_GROUP_CALLBACK = "Group"
LBFGS_CALLBACK = "_Search"

# Keys of the RUN_STATE section.
RUN_SEED = "seed"
RUN_INITIAL_EPOCH = "earlier_epochs"
RUN_INITIAL_STEP = "earlier_steps"
RUN_EPOCH = "epoch"
RUN_STEP_IN_EPOCH = "step"
RUN_TOTAL_STEPS = "total_steps"
RUN_EPOCH_ROW_COUNT = "rows"
RUN_EPOCH_TOTALS = "totals"
RUN_IS_STOPPED = "stopped"
RUN_HISTORY = "history"
RUN_MISSING_EPOCHS = "gaps"
RUN_SHAPE_COUNTS = "shapes"
RUN_BATCH_OFFSET = "batch_offset"
RUN_SHUFFLE_OFFSET = "shuffle_offset"


def format_optimizer_group(optimizer_label: str, class_name: str) -> str:
    """Returns the group of an optimizer's variables. Another class never receives them."""
    return f"variables of optimizer {optimizer_label} ({class_name})"


def format_learning_rate_group(optimizer_label: str) -> str:
    """Returns the group of an optimizer's learning rate variable."""
    return f"learning rate variable of optimizer {optimizer_label}"


def format_monitored_metric_prefix(callback_key: str) -> str:
    """Returns the prefix of the signature entry that identifies the metric which a callback monitors."""
    return f"{callback_key}.metric"


def format_member_prefix(member_index: int) -> str:
    """Returns the prefix of the keys of a Population member's root objects and callbacks."""
    return f"member {member_index}'s "


def format_member_entry(member_index: int, seed: int | None) -> str:
    """Returns a member's item in the MEMBERS entry."""
    return f"member {member_index} with seed {seed}"
