"""The ABI of XLA's foreign function interface, as declared in `xla/ffi/api/c_api.h` of TensorFlow's wheel.

No other module knows a struct layout. Compiled code uses the byte offsets that are exported here.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from fusetape.kernels.xla.symbols import find_symbol

API_VERSION = (0, 2)
WORD_SIZE = 8
_INVALID_ARGUMENT = 3
_LIBRARY_NAME = "libtensorflow_framework.so.2"
# The constructor of `tsl::port::ScopedFlushDenormal`, and the destructor of its only member, of two bytes.
_ENTER_FLUSH_SCOPE = "_ZN3tsl4port19ScopedFlushDenormalC1Ev"
_EXIT_FLUSH_SCOPE = "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev"

# Takes the address of a struct, and returns that of an XLA_FFI_Error, or 0.
Function = ctypes.CFUNCTYPE(c_int64, c_int64)


def _define_struct(name: str, /, **fields: Any) -> Any:
    """Returns a struct with the two fields that every struct of the FFI starts with."""
    header = [("struct_size", c_size_t), ("extension_start", c_void_p)]
    return type(name, (ctypes.Structure,), {"_fields_": [*header, *fields.items()]})


_Version = _define_struct("XLA_FFI_Api_Version", major=c_int, minor=c_int)
_Buffer = _define_struct("XLA_FFI_Buffer", dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_BufferList = _define_struct("XLA_FFI_Args", size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_CallFrame = _define_struct(
    "XLA_FFI_CallFrame",
    api=c_void_p,
    context=c_void_p,
    stage=c_int,
    arguments=_BufferList,
    results=_BufferList,
)
_Api = _define_struct(
    "XLA_FFI_Api",
    version=_Version,
    internal_api=c_void_p,
    create_error=Function,
    get_error_message=Function,
    destroy_error=Function,
    register_handler=Function,
    unused=c_void_p * 7,
    schedule_task=Function,
    get_thread_count=Function,
)
_CreateErrorArguments = _define_struct("XLA_FFI_Error_Create_Args", message=c_char_p, code=c_int)
_RegisterArguments = _define_struct(
    "XLA_FFI_Handler_Register_Args",
    name=c_char_p,
    name_length=c_size_t,
    platform=c_char_p,
    platform_length=c_size_t,
    other_stages=c_void_p * 3,
    execute=c_void_p,
    traits=c_uint32,
)

FRAME_EXTENSION = _CallFrame.extension_start.offset  # set only when XLA queries a handler's metadata
FRAME_API = _CallFrame.api.offset
FRAME_CONTEXT = _CallFrame.context.offset
FRAME_ARGUMENTS = _CallFrame.arguments.offset
FRAME_RESULTS = _CallFrame.results.offset
LIST_SIZE = _BufferList.size.offset
LIST_BUFFERS = _BufferList.buffers.offset
BUFFER_DATA = _Buffer.data.offset
BUFFER_DIMS = _Buffer.dims.offset
# The arguments of these three are a header of two words, followed by the words in the comment.
API_DESTROY_ERROR = _Api.destroy_error.offset  # error
API_SCHEDULE_TASK = _Api.schedule_task.offset  # context, function, function's argument
API_GET_THREAD_COUNT = _Api.get_thread_count.offset  # context, address of the result
ARGUMENTS_HEADER_SIZE = 2 * WORD_SIZE
EXTENSION_METADATA = 3 * WORD_SIZE  # in XLA_FFI_Metadata_Extension
METADATA_VERSION = WORD_SIZE + _Version.major.offset  # in XLA_FFI_Metadata
PACKED_VERSION = int(np.array(API_VERSION, np.int32).view(np.int64)[0])


def is_available() -> bool:
    """Returns whether TensorFlow exports the FFI on this platform, in the version that is declared here."""
    return _load_api() is not None


def register_handler(target: str, handler_address: int) -> None:
    """Makes XLA's CPU backend call the handler for each custom call to `target`."""
    name = target.encode()
    platform = b"Host"
    arguments = _RegisterArguments(
        ctypes.sizeof(_RegisterArguments), None, name, len(name), platform, len(platform)
    )
    arguments.execute = handler_address
    if _load_api().register_handler(ctypes.addressof(arguments)):
        raise RuntimeError(f"XLA rejected the FFI handler {target!r}.")


def create_error(message: str) -> int:
    """Returns the address of an error which, returned by a handler, raises InvalidArgumentError."""
    size = ctypes.sizeof(_CreateErrorArguments)
    arguments = _CreateErrorArguments(size, None, message.encode(errors="replace"), _INVALID_ARGUMENT)
    return _load_api().create_error(ctypes.addressof(arguments))


def create_frame(arguments: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> ctypes.Structure:
    """Returns a call frame without a thread pool. The arrays must be contiguous, and must outlive it."""
    return _CallFrame(arguments=_create_buffer_list(arguments), results=_create_buffer_list(results))


def get_shape(list_address: int, index: int) -> list[int]:
    """Returns the shape of one of a frame's arguments or results. `index` may be negative."""
    buffer = _get_buffer(list_address, index)
    return buffer.dims[: buffer.rank]


def view_buffer(list_address: int, index: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Returns an array over the memory of one of a frame's arguments or results."""
    buffer = _get_buffer(list_address, index)
    shape = get_shape(list_address, index)
    byte_count = int(np.prod(shape)) * dtype.itemsize
    if not byte_count:  # the data pointer may then be null
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * byte_count).from_address(buffer.data)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


@contextlib.contextmanager
def flush_subnormals() -> Iterator[None]:
    """Makes this thread treat subnormal floats as zero, as each thread that runs a TensorFlow op does."""
    enter_scope = find_symbol(_LIBRARY_NAME, _ENTER_FLUSH_SCOPE)
    exit_scope = find_symbol(_LIBRARY_NAME, _EXIT_FLUSH_SCOPE)
    if enter_scope is None or exit_scope is None:
        yield
        return
    scope = ctypes.byref(c_int64())
    enter_scope(scope)
    try:
        yield
    finally:
        exit_scope(scope)


@functools.cache
def _load_api() -> Any:
    get_api = find_symbol(_LIBRARY_NAME, "XLA_FFI_GetApi")
    if get_api is None:
        return None
    get_api.restype = POINTER(_Api)
    api = get_api().contents
    if (api.version.major, api.version.minor) != API_VERSION:
        return None
    return api


def _get_buffer(list_address: int, index: int) -> Any:
    buffer_list = _BufferList.from_address(list_address)
    return buffer_list.buffers[index % buffer_list.size].contents


def _create_buffer_list(arrays: Sequence[np.ndarray]) -> ctypes.Structure:
    pointers = (POINTER(_Buffer) * len(arrays))()
    for index, array in enumerate(arrays):
        dims = (c_int64 * array.ndim)(*array.shape)
        pointers[index] = ctypes.pointer(_Buffer(data=array.ctypes.data, rank=array.ndim, dims=dims))
    return _BufferList(size=len(arrays), buffers=pointers)
