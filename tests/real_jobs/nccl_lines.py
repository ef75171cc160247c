"""Makes the real NCCL library log, without a GPU: its bootstrap line, then a warning."""

import ctypes
from importlib.metadata import distribution

FLOAT32, SUM, INVALID_ARGUMENT = 7, 0, 4


def main():
    nccl = ctypes.CDLL(str(distribution("nvidia-nccl-cu12").locate_file("nvidia/nccl/lib/libnccl.so.2")))
    assert nccl.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
    assert nccl.ncclAllReduce(None, None, ctypes.c_size_t(1), FLOAT32, SUM, None, None) == INVALID_ARGUMENT


if __name__ == "__main__":
    main()
