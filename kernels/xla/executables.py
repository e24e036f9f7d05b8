"""Exchanges serialized XLA executables with TensorFlow, through a directory in its in-memory file system.

TensorFlow saves each executable to the directory of `--tf_xla_persistent_cache_directory`, and looks there
before it compiles. That directory cannot be on disk: TensorFlow verifies no checksum, and a file that it
fails to read or write makes the program unusable for the rest of the process.
"""

import ctypes
import functools
import os
import re
from ctypes import c_bool, c_char, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import tensorflow as tf
from google.protobuf import empty_pb2, unknown_fields

from fusetape.kernels.xla.private import cpu_features
from fusetape.kernels.xla.symbols import find_symbol

_LIBRARY_NAME = "libtensorflow_cc.so.2"
_GET_FLAGS_SYMBOL = "_ZN10tensorflow30GetMarkForCompilationPassFlagsEv"
_DIRECTORY = "ram://fusetape"
_DEVICE_TYPE = "XLA_CPU_JIT"
_DEFAULT_PREFIX = b"xla_compile_cache"
_FILE_NAME = re.compile(rf"{_DEFAULT_PREFIX.decode()}__(\d+)__(\d+)__{_DEVICE_TYPE}\.pb")
_ENTRY_TEMPLATE = (
    b'key {signature_fingerprint: %b cluster_fingerprint: %b device_type: "%b" prefix: "%b"} executable: "%b"'
)
_ESCAPES = {b"\\": rb"\\", b'"': rb"\"", b"\n": rb"\n", b"\0": rb"\000"}
# Field numbers of the protocol buffers, which TensorFlow ships only as C++ headers.
_ENTRY_EXECUTABLE = 3  # in XlaSerializedCacheEntry
_RESULT_MODULE = 1  # in CompilationResultProto
_RESULT_TARGET_MACHINE = 9
_MODULE_CONFIG = 2  # in HloModuleProtoWithConfig
_CONFIG_THREAD_COUNT = 12  # in HloModuleConfigProto
_CONFIG_DEBUG_OPTIONS = 14
# Environment variables that may configure the compiler. Those for logging do not.
_VARIABLE_PREFIXES = ("TF_", "XLA_")
_LOGGING_VARIABLE_PREFIX = "TF_CPP_"

_imported_names: set[str] = set()


class _String(ctypes.Structure):
    """The `std::string` of libstdc++, which keeps up to 15 bytes in `buffer`."""

    _fields_ = (("data", c_void_p), ("size", c_size_t), ("buffer", c_char * 16))

    def is_inline(self) -> bool:
        return self.data == ctypes.addressof(self) + ctypes.sizeof(c_void_p) + ctypes.sizeof(c_size_t)

    def assign_text(self, text: str) -> None:
        self.buffer = text.encode()
        self.size = len(text)


class _Flags(ctypes.Structure):
    """`MarkForCompilationPassFlags`, as declared in `tensorflow/compiler/jit/flags.h`."""

    _fields_ = (
        ("clustering_levels", c_int32 * 4),
        ("clustering_op_lists", _String * 2),
        ("clustering_switches", c_bool * 2),
        ("clustering_fuel", c_int64),
        ("debugging_switches", c_bool * 3),
        ("directory", _String),
        ("device_types", _String),
        ("is_read_only", c_bool),
        ("skips_hlo_comparison", c_bool),
        ("prefix", _String),
    )


def start_exchange() -> bool:
    """Points TensorFlow's cache of CPU executables to memory. It reads that setting at its first compile.

    `TF_XLA_FLAGS` cannot do this, because even listing the devices parses that variable for the last time.

    Returns:
        False if the platform is not supported, or if `TF_XLA_FLAGS` configures the cache already.
    """
    get_flags = find_symbol(_LIBRARY_NAME, _GET_FLAGS_SYMBOL)
    if get_flags is None:
        return False
    get_flags.restype = ctypes.POINTER(_Flags)
    flags = get_flags().contents
    has_expected_layout = flags.directory.is_inline() and flags.device_types.is_inline()
    if not has_expected_layout or "tf_xla_persistent_cache" in os.environ.get("TF_XLA_FLAGS", ""):
        return False
    flags.directory.assign_text(_DIRECTORY)
    flags.device_types.assign_text("CPU")
    flags.skips_hlo_comparison = True  # an entry has the fingerprint of its HLO, but not the HLO itself
    tf.io.gfile.makedirs(_DIRECTORY)
    return True


def take_new_executables() -> dict[str, bytes]:
    """Removes and returns the executables that TensorFlow has compiled since the last call, by file name."""
    executables = {}
    for name in set(tf.io.gfile.listdir(_DIRECTORY)) - _imported_names:
        if _FILE_NAME.fullmatch(name):  # and so is completely written
            path = f"{_DIRECTORY}/{name}"
            with tf.io.gfile.GFile(path, "rb") as file:
                executables[name] = _get_field(file.read(), _ENTRY_EXECUTABLE)
            tf.io.gfile.remove(path)
    return executables


def import_executable(name: str, executable: bytes) -> None:
    """Makes TensorFlow use an item of `take_new_executables` instead of compiling the same HLO again."""
    match = _FILE_NAME.fullmatch(name)
    assert match is not None
    # TensorFlow tries the text format first, and logs an error for a file in the binary format.
    for character, escape in _ESCAPES.items():
        executable = executable.replace(character, escape)
    fields = match[1].encode(), match[2].encode(), _DEVICE_TYPE.encode(), _DEFAULT_PREFIX, executable
    temporary_path = f"{_DIRECTORY}/{name}.partial"
    with tf.io.gfile.GFile(temporary_path, "wb") as file:
        file.write(_ENTRY_TEMPLATE % fields)
    _imported_names.add(name)
    tf.io.gfile.rename(temporary_path, f"{_DIRECTORY}/{name}", overwrite=True)


@functools.cache
def describe_compiler() -> str | None:
    """Returns all that determines an executable besides its HLO, which is all that TensorFlow's key covers.

    The options come from a newly compiled executable, since `XLA_FLAGS` may have changed after XLA parsed it.

    Returns:
        None if TensorFlow had compiled a function before `start_exchange`, and so saves no executable.
    """
    with tf.init_scope(), tf.device("CPU"):
        tf.function(lambda x: tf.identity(x), jit_compile=True, autograph=False)(tf.constant(0))
    executable = next(iter(take_new_executables().values()), None)
    if executable is None:
        return None
    config = _get_field(_get_field(executable, _RESULT_MODULE), _MODULE_CONFIG)
    variables = [
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_VARIABLE_PREFIXES) and not name.startswith(_LOGGING_VARIABLE_PREFIX)
    ]
    return repr(
        [
            (tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION),
            _get_field(executable, _RESULT_TARGET_MACHINE),
            cpu_features,
            # XLA splits loops by the number of threads, which determines the order of a sum.
            (_get_field(config, _CONFIG_THREAD_COUNT), len(os.sched_getaffinity(0))),
            sorted(_parse_fields(_get_field(config, _CONFIG_DEBUG_OPTIONS)), key=repr),  # it has a map
            sorted(variables),
        ]
    )


def _parse_fields(message: bytes) -> list[tuple[int, Any]]:
    """Returns the number and the raw value of each field of a serialized protocol buffer."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def _get_field(message: bytes, number: int) -> Any:
    """Returns the raw value of a field, or None if it has its default value."""
    return dict(_parse_fields(message)).get(number)
