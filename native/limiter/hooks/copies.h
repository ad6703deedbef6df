/* Copies and fills. They are never delayed, and are hooked only to be counted as work.
 *
 * All their arguments are integers or pointers, so each is passed on as a number of words: the six
 * that are in registers, or as many as the call has. A test compares this with cuda.h. */
#pragma once

#include <stdint.h>

#include "cuda_types.h"

#define COPY_CALLS(X)                                                                              \
    X(cuFabricCpyBatchAsync, 6) X(cuFabricCpyBatchAsync_ptsz, 6) X(cuMemBatchDecompressAsync, 6)   \
    X(cuMemBatchDecompressAsync_ptsz, 6) X(cuMemcpy, 6) X(cuMemcpy2DAsync_v2, 6)                   \
    X(cuMemcpy2DAsync_v2_ptsz, 6) X(cuMemcpy2DUnaligned_v2, 6) X(cuMemcpy2DUnaligned_v2_ptds, 6)   \
    X(cuMemcpy2D_v2, 6) X(cuMemcpy2D_v2_ptds, 6) X(cuMemcpy3DAsync_v2, 6)                          \
    X(cuMemcpy3DAsync_v2_ptsz, 6) X(cuMemcpy3DBatchAsync, 6) X(cuMemcpy3DBatchAsync_ptsz, 6)       \
    X(cuMemcpy3DBatchAsync_v2, 6) X(cuMemcpy3DBatchAsync_v2_ptsz, 6) X(cuMemcpy3DPeer, 6)          \
    X(cuMemcpy3DPeerAsync, 6) X(cuMemcpy3DPeerAsync_ptsz, 6) X(cuMemcpy3DPeer_ptds, 6)             \
    X(cuMemcpy3DWithAttributesAsync, 6) X(cuMemcpy3DWithAttributesAsync_ptsz, 6)                   \
    X(cuMemcpy3D_v2, 6) X(cuMemcpy3D_v2_ptds, 6) X(cuMemcpyAsync, 6) X(cuMemcpyAsync_ptsz, 6)      \
    X(cuMemcpyAtoA_v2, 6) X(cuMemcpyAtoA_v2_ptds, 6) X(cuMemcpyAtoD_v2, 6)                         \
    X(cuMemcpyAtoD_v2_ptds, 6) X(cuMemcpyAtoHAsync_v2, 6) X(cuMemcpyAtoHAsync_v2_ptsz, 6)          \
    X(cuMemcpyAtoH_v2, 6) X(cuMemcpyAtoH_v2_ptds, 6) X(cuMemcpyBatchAsync, 9)                      \
    X(cuMemcpyBatchAsync_ptsz, 9) X(cuMemcpyBatchAsync_v2, 8) X(cuMemcpyBatchAsync_v2_ptsz, 8)     \
    X(cuMemcpyDtoA_v2, 6) X(cuMemcpyDtoA_v2_ptds, 6) X(cuMemcpyDtoDAsync_v2, 6)                    \
    X(cuMemcpyDtoDAsync_v2_ptsz, 6) X(cuMemcpyDtoD_v2, 6) X(cuMemcpyDtoD_v2_ptds, 6)               \
    X(cuMemcpyDtoHAsync_v2, 6) X(cuMemcpyDtoHAsync_v2_ptsz, 6) X(cuMemcpyDtoH_v2, 6)               \
    X(cuMemcpyDtoH_v2_ptds, 6) X(cuMemcpyHtoAAsync_v2, 6) X(cuMemcpyHtoAAsync_v2_ptsz, 6)          \
    X(cuMemcpyHtoA_v2, 6) X(cuMemcpyHtoA_v2_ptds, 6) X(cuMemcpyHtoDAsync_v2, 6)                    \
    X(cuMemcpyHtoDAsync_v2_ptsz, 6) X(cuMemcpyHtoD_v2, 6) X(cuMemcpyHtoD_v2_ptds, 6)               \
    X(cuMemcpyPeer, 6) X(cuMemcpyPeerAsync, 6) X(cuMemcpyPeerAsync_ptsz, 6)                        \
    X(cuMemcpyPeer_ptds, 6) X(cuMemcpyWithAttributesAsync, 6)                                      \
    X(cuMemcpyWithAttributesAsync_ptsz, 6) X(cuMemcpy_ptds, 6) X(cuMemsetD16Async, 6)              \
    X(cuMemsetD16Async_ptsz, 6) X(cuMemsetD16_v2, 6) X(cuMemsetD16_v2_ptds, 6)                     \
    X(cuMemsetD2D16Async, 6) X(cuMemsetD2D16Async_ptsz, 6) X(cuMemsetD2D16_v2, 6)                  \
    X(cuMemsetD2D16_v2_ptds, 6) X(cuMemsetD2D32Async, 6) X(cuMemsetD2D32Async_ptsz, 6)             \
    X(cuMemsetD2D32_v2, 6) X(cuMemsetD2D32_v2_ptds, 6) X(cuMemsetD2D8Async, 6)                     \
    X(cuMemsetD2D8Async_ptsz, 6) X(cuMemsetD2D8_v2, 6) X(cuMemsetD2D8_v2_ptds, 6)                  \
    X(cuMemsetD32Async, 6) X(cuMemsetD32Async_ptsz, 6) X(cuMemsetD32_v2, 6)                        \
    X(cuMemsetD32_v2_ptds, 6) X(cuMemsetD8Async, 6) X(cuMemsetD8Async_ptsz, 6) X(cuMemsetD8_v2, 6) \
    X(cuMemsetD8_v2_ptds, 6)

#define WORDS_6(type) type a, type b, type c, type d, type e, type f
#define WORDS_8(type) WORDS_6(type), type g, type h
#define WORDS_9(type) WORDS_8(type), type i

#define DECLARE_COPY(name, words)                                                                  \
    __attribute__((visibility("default"))) CUresult counted_##name(WORDS_##words(uintptr_t))       \
        __asm__(#name);
COPY_CALLS(DECLARE_COPY)
