/* The three ways a program reaches the driver: linking, dlsym and cuGetProcAddress.
 * Linking needs nothing here, since our exports come first in the search order. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "hooks/driver.h"
#include "process/libc.h"
#include "process/process.h"

#define AS_NAME(name, ...) #name,
#define AS_POINTER(name) (void *)name,
#define AS_COPY_POINTER(name, words) (void *)counted_##name,
static const char *const names[CALL_COUNT] = {HOOKED_CALLS(AS_NAME) COPY_CALLS(AS_NAME)
                                                  OTHER_CALLS(AS_NAME)};
static void *const stand_ins[] = {HOOKED_CALLS(AS_POINTER) COPY_CALLS(AS_COPY_POINTER)};
#define HOOK_COUNT (sizeof stand_ins / sizeof *stand_ins)

#define CUDA_LIBRARY "libcuda.so.1"
#define NVML_LIBRARY "libnvidia-ml.so.1"

/* `gpuslice run` looks this up to see that the library was preloaded. */
__attribute__((visibility("default"))) const int gpuslice_limiter_loaded = 1;

/* The handle is never closed, so the functions we keep stay mapped. */
static void *library_of(enum call call, int flags) {
    static void *_Atomic handles[2];
    bool is_nvml = names[call][0] == 'n';
    if (!handles[is_nvml])
        handles[is_nvml] = dlopen(is_nvml ? NVML_LIBRARY : CUDA_LIBRARY, RTLD_LAZY | flags);
    if (!handles[is_nvml]) dlerror(); /* our failure must not show in the program's next dlerror */
    return handles[is_nvml];
}

void *_Atomic driver_functions[CALL_COUNT];

RARE void *driver_look_up(enum call call) {
    static atomic_bool missing[CALL_COUNT];
    if (missing[call]) return NULL;
    void *library = library_of(call, RTLD_LOCAL);
    void *function = library ? real_dlsym()(library, names[call]) : NULL;
    if (library && !function) dlerror(), missing[call] = true;
    driver_functions[call] = function;
    return function;
}

void driver_find_functions(void) {
    for (int call = 0; call < CALL_COUNT; call++) driver_function(call);
}

void *hidden_stub(enum call call, const void *caller) {
    Dl_info object;
    void *scope = dladdr(caller, &object) ? dlopen(object.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *stub = scope ? real_dlsym()(scope, names[call]) : NULL;
    if (!stub || stub == stand_ins[call]) stub = real_dlsym()(RTLD_NEXT, names[call]);
    dlerror();
    return stub;
}

/* By pointer and not by name, so the driver alone decides which version a name means. */
void *stand_in_for(void *function) {
    for (size_t call = 0; function && call < HOOK_COUNT; call++)
        if (names[call][0] == 'c' && driver_function(call) == function) return stand_ins[call];
    return function;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags) {
    CUresult result = CUDA(cuGetProcAddress, symbol, function, version, flags);
    if (result == CUDA_SUCCESS) *function = stand_in_for(*function);
    return result;
}

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    CUresult result = CUDA(cuGetProcAddress_v2, symbol, function, version, flags, status);
    if (result == CUDA_SUCCESS) *function = stand_in_for(*function);
    return result;
}

static BEFORE_SANITIZERS int hook_named(const char *name) {
    if (!(name[0] == 'c' && name[1] == 'u') && !(name[0] == 'n' && name[1] == 'v')) return -1;
    for (size_t call = 0; call < HOOK_COUNT; call++)
        if (strcmp(names[call], name) == 0) return (int)call;
    return -1;
}

static void *dlsym_of_hooked_name(void *handle, const char *name) {
    int call = hook_named(name);
    void *real = library_of(call, RTLD_NOLOAD) ? driver_function(call) : NULL;
    void *found = real_dlsym()(handle, name);
    /* Programs probe for a driver this way. Our export must not pass for one. */
    if (found == stand_ins[call] && !real) return real_dlsym()(RTLD_NEXT, name);
    return found && found == real ? stand_ins[call] : found;
}

/* Where dlsym, below, jumps to. */
__attribute__((used)) BEFORE_SANITIZERS dlsym_function *route_dlsym(void *handle,
                                                                    const char *name) {
    return handle != RTLD_NEXT && name && hook_named(name) >= 0 ? dlsym_of_hooked_name
                                                                : real_dlsym();
}

/* glibc's dlsym reads its return address to learn who is asking, for RTLD_NEXT and RTLD_DEFAULT.
 * So it must be jumped to and not called, which C cannot promise. */
__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, %function\n"
        ".p2align 4\n"
        "dlsym:\n"
#if defined(__x86_64__)
        "  endbr64\n"
        "  push %rdi\n"
        "  push %rsi\n"
        "  sub $8, %rsp\n"
        "  call route_dlsym\n"
        "  add $8, %rsp\n"
        "  pop %rsi\n"
        "  pop %rdi\n"
        "  jmp *%rax\n"
#else
        "  hint #34\n" /* bti c */
        "  stp x29, x30, [sp, #-32]!\n"
        "  stp x0, x1, [sp, #16]\n"
        "  bl route_dlsym\n"
        "  mov x16, x0\n"
        "  ldp x0, x1, [sp, #16]\n"
        "  ldp x29, x30, [sp], #32\n"
        "  br x16\n"
#endif
        ".size dlsym, . - dlsym\n"
        ".popsection\n");
