"""Starts one framework and says how far it got: starts.py NAME MIB

It runs in that framework's own environment. The last line of its output has each step's result, up
to the first that failed. The last step allocates MIB.
"""

import ctypes
import json
import os
import sys


def pytorch(size):
    import torch

    yield "import", True
    yield "cards", torch.cuda.device_count()
    yield "start", torch.cuda.init() is None
    yield "allocate", torch.empty(size, dtype=torch.uint8, device="cuda").numel()


def tensorflow(size):
    import tensorflow as tf

    yield "import", True
    # Its own stub of the name, which the limiter's outranks.
    yield "cuInit", ctypes.CDLL(tf.sysconfig.get_lib() + "/libtensorflow_framework.so.2").cuInit(0)
    cards = tf.config.list_physical_devices("GPU")
    yield "cards", len(cards)
    yield "model", tf.config.experimental.get_device_details(cards[0])["device_name"]
    tf.config.set_soft_device_placement(False)
    tf.config.experimental.set_memory_growth(cards[0], True)
    with tf.device("GPU:0"):
        yield "allocate", int(tf.size(tf.raw_ops.Empty(shape=[size // 4], dtype=tf.float32))) * 4


def jax(size):
    # Its check of versions starts libcudart, and it looks for a device node before it asks CUDA.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax

    jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True
    yield "import", True
    cards = jax.devices("cuda")
    yield "cards", len(cards)
    yield "allocate", jax.numpy.empty(size, "uint8", device=cards[0]).size


def cupy(size):
    import cupy

    yield "import", True
    yield "cards", cupy.cuda.runtime.getDeviceCount()
    yield "allocate", cupy.empty(size, "uint8").size


def numba(size):
    from numba import cuda

    yield "import", True
    yield "cards", len(cuda.gpus)
    yield "model", str(cuda.get_current_device().name)
    yield "allocate", cuda.device_array(size, "uint8").size


def onnxruntime(size):
    import onnxruntime

    onnxruntime.preload_dlls()
    yield "import", "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type([size], 2, "cuda", 0)
    yield "allocate", value.shape()[0]


if __name__ == "__main__":
    steps, error = {}, None
    try:
        for step, result in globals()[sys.argv[1]](int(sys.argv[2]) << 20):
            steps[step] = result
    except Exception as failure:
        error = f"{type(failure).__name__}: {failure}"
    print(json.dumps({"steps": steps, "error": error}), flush=True)
