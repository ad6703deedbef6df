#include "files/usage_file.h"
#include "hooks/driver.h"

#define COPY_HOOK(name, words)                                                                     \
    CUresult counted_##name(WORDS_##words(uintptr_t)) {                                            \
        __typeof__(&counted_##name) real = driver_function(CALL_##name);                           \
        usage_count_work();                                                                        \
        return real ? real(WORDS_##words()) : CUDA_ERROR_NOT_INITIALIZED;                          \
    }
COPY_CALLS(COPY_HOOK)
