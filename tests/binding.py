"""The C libraries through cffi, with every declaration read from the public headers."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import cffi
import torch

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("HALFSTEP_BUILD", ROOT / "build"))


def declarations():
    with tempfile.TemporaryDirectory() as empty:
        for header in ("stdbool.h", "stddef.h", "stdint.h"):  # cffi knows their types
            Path(empty, header).touch()
        command = ["cc", "-E", "-P", "-nostdinc", f"-I{empty}", "-D__attribute__(x)="]
        text = subprocess.check_output([*command, ROOT / "include/halfstep/lm.h"], text=True)
    return re.sub(r"static inline.*?\n}", "", text, flags=re.DOTALL)


ffi = cffi.FFI()
ffi.cdef(declarations())
c = ffi.dlopen(str(BUILD / "libhalfstep_lm.so"))  # which brings libhalfstep with it

DTYPES = {
    torch.float32: c.HST_FP32,
    torch.float16: c.HST_FP16,
    torch.bfloat16: c.HST_BF16,
    torch.float8_e4m3fn: c.HST_E4M3,
    torch.float8_e5m2: c.HST_E5M2,
    torch.float64: c.HST_FP64,
    torch.uint8: c.HST_U8,
    torch.int32: c.HST_I32,
    torch.uint32: c.HST_U32,
    torch.int64: c.HST_I64,
}
TORCH_DTYPES = {code: dtype for dtype, code in DTYPES.items()}


class HalfstepError(Exception):
    pass


def message():
    return ffi.string(c.hst_error_message()).decode()


def ok(status):
    if status != c.HST_OK:
        raise HalfstepError(message())


def made(handle):
    if handle == ffi.NULL:
        raise HalfstepError(message())
    return handle


def shape(*dims):
    return ffi.new("hst_shape *", [len(dims), dims])[0]


def address(tensor):
    return ffi.cast("void *", tensor.data_ptr())


def array(tensor, device=ffi.NULL):
    matrix = torch.atleast_2d(tensor)
    fields = [address(matrix), DTYPES[matrix.dtype], *matrix.shape, *matrix.stride(), device]
    return ffi.new("hst_array *", fields)[0]


def open_device(name, threads=0, deterministic=False):
    options = ffi.new("hst_device_options *", c.hst_device_defaults())
    options.name = text = ffi.new("char[]", name.encode())
    options.threads, options.deterministic = threads, deterministic
    device = made(c.hst_device_new(options))
    del text
    return device


def to_c(context, tensor):
    tensor = tensor.detach().contiguous()
    return c.hst_from(context, DTYPES[tensor.dtype], shape(*tensor.shape), address(tensor))


def from_c(handle):
    ok(c.hst_check(handle))
    dims, dtype = c.hst_shape_of(handle), c.hst_dtype_of(handle)
    tensor = torch.empty(list(dims.dims)[: dims.rank], dtype=TORCH_DTYPES[dtype])
    ok(c.hst_read(handle, dtype, address(tensor), tensor.numel()))
    return tensor


def write(handle, tensor):
    tensor = tensor.detach().contiguous()
    ok(c.hst_write(handle, DTYPES[tensor.dtype], address(tensor), tensor.numel()))
