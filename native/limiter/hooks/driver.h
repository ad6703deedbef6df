/* The real driver's functions, and which of them we stand in for. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "cuda_types.h"
#include "nvml_types.h"

#include "hooks/calls.h"
#include "hooks/copies.h"
#include "cuda_calls.h"
#include "nvml_calls.h"
#include "old_glibc.h"

#define AS_CALL_ID(name, ...) CALL_##name,
enum call { HOOKED_CALLS(AS_CALL_ID) COPY_CALLS(AS_CALL_ID) OTHER_CALLS(AS_CALL_ID) CALL_COUNT };

extern void *_Atomic driver_functions[CALL_COUNT];
void *driver_look_up(enum call call);

/* NULL if there is no driver, or it is too old for the call. This loads the driver, since the
 * program may have meant to call a stub that would, and have got our hook in its place. */
static inline void *driver_function(enum call call) {
    void *function = atomic_load_explicit(&driver_functions[call], memory_order_acquire);
    return __builtin_expect(function != NULL, 1) ? function : driver_look_up(call);
}

void driver_find_functions(void);

/* That stub, or NULL. It may find the driver where we cannot, by its library's own search path. */
void *hidden_stub(enum call call, const void *caller);

/* Our stand-in for a function of the driver, or else the same pointer. */
void *stand_in_for(void *function);

#define REAL(name) ((__typeof__(&name))driver_function(CALL_##name))
#define CALL_OR(missing, name, ...)                                                                \
    ({                                                                                             \
        __typeof__(&name) real_function = REAL(name);                                              \
        real_function ? real_function(__VA_ARGS__) : missing;                                      \
    })
#define CUDA(name, ...) CALL_OR(CUDA_ERROR_NOT_INITIALIZED, name, __VA_ARGS__)
#define NVML(name, ...) CALL_OR(NVML_ERROR_FUNCTION_NOT_FOUND, name, __VA_ARGS__)
