/* Modules and libraries, which take memory bit by bit, as lazy loading makes them.
 *
 * Of PTX we read three things: the sizes of `.global .b8` and `.local .b8` arrays, and whether a
 * kernel's first parameter is called `nanoseconds`. Other images are empty and have every kernel.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"

#define MOST_CONTEXTS 8
#define MOST_TEXT (1 << 20)

/* A library is a module that is loaded into each context that uses it. */
struct CUmod_st {
    char *text;
    bool is_library;
    struct owned loads[MOST_CONTEXTS];
    CUfunction functions;
};

struct CUfunc_st {
    CUmodule module;
    char *name;
    bool timed, launched;
    uint64_t local_bytes;
    struct owned code[MOST_CONTEXTS];
    CUfunction next;
};

static uint64_t declared_bytes(const char *text, const char *end, const char *space) {
    uint64_t sum = 0;
    unsigned long long bytes;
    for (; (text = strstr(text, space)) && (!end || text < end); text++)
        if (sscanf(text + strlen(space), "%*[^[;][%llu]", &bytes) == 1 && bytes <= LARGEST)
            sum += bytes;
    return sum;
}

static CUresult load_once(struct owned loads[MOST_CONTEXTS], CUcontext context, uint64_t bytes) {
    struct owned *unused = NULL;
    for (struct owned *load = loads; load < loads + MOST_CONTEXTS; load++) {
        if (!is_alive(load) && !unused) unused = load;
        if (is_alive(load) && load->context == context) return CUDA_SUCCESS;
    }
    return unused ? own(unused, context, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}

static bool is_loaded(const struct owned *load, CUcontext context) {
    return load->context == context && is_alive(load);
}

static CUresult load_module(CUmodule module, CUcontext context) {
    if (!module) return CUDA_ERROR_INVALID_HANDLE;
    if (is_loaded(module->loads, context)) return CUDA_SUCCESS;
    if (!module->is_library && module->loads->context) return CUDA_ERROR_INVALID_HANDLE;
    return load_once(module->loads, context,
                     PAGE + declared_bytes(module->text, NULL, ".global .b8"));
}

static CUresult load_function(CUfunction function, CUcontext context) {
    if (!function) return CUDA_ERROR_INVALID_HANDLE;
    if (is_loaded(function->code, context)) return CUDA_SUCCESS;
    TRY(load_module(function->module, context));
    return load_once(function->code, context, PAGE);
}

static CUresult unload(CUmodule module) {
    if (!module) return CUDA_ERROR_INVALID_HANDLE;
    for (CUfunction function; (function = module->functions); free(function)) {
        module->functions = function->next;
        for (int at = 0; at < MOST_CONTEXTS; at++) disown(&function->code[at]);
        free(function->name);
    }
    for (int at = 0; at < MOST_CONTEXTS; at++) disown(&module->loads[at]);
    free(module->text);
    free(module);
    return CUDA_SUCCESS;
}

static CUresult open_image(void *out, const char *image, bool is_library) {
    CUcontext context = NULL;
    REQUIRE(out && image);
    if (!is_library) TRY(current_context(&context));
    CUmodule module = allocate_zeroed(sizeof *module);
    module->text = strdup(strstr(image, ".version") ? image : "");
    module->is_library = is_library;
    CUresult result = is_library ? CUDA_SUCCESS : load_module(module, context);
    if (result != CUDA_SUCCESS) return unload(module), result;
    *(CUmodule *)out = module;
    return CUDA_SUCCESS;
}

static CUresult open_file(void *out, const char *path, bool is_library) {
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    char *image = allocate_zeroed(MOST_TEXT + 1);
    CUresult result = open_image(out, fread(image, 1, MOST_TEXT, file) ? image : NULL, is_library);
    free(image);
    fclose(file);
    return result;
}

static CUresult find_function(CUfunction *out, CUmodule module, const char *name) {
    REQUIRE(out && module && name);
    for (*out = module->functions; *out; *out = (*out)->next)
        if (strcmp((*out)->name, name) == 0) return CUDA_SUCCESS;
    char heading[256], first_parameter[32] = "";
    snprintf(heading, sizeof heading, ".entry %s(", name);
    const char *body = *module->text ? strstr(module->text, heading) : heading;
    if (!body) return CUDA_ERROR_NOT_FOUND;
    sscanf(body, "%*[^(]( .param .u64 %31[a-z]", first_parameter);
    CUfunction function = allocate_zeroed(sizeof *function);
    function->module = module;
    function->name = strdup(name);
    function->timed = strcmp(first_parameter, "nanoseconds") == 0;
    function->local_bytes = declared_bytes(body, strstr(body + 1, ".entry"), ".local .b8");
    function->next = module->functions;
    *out = module->functions = function;
    return CUDA_SUCCESS;
}

CUresult prepare_kernel(CUfunction function, CUcontext context, void **parameters,
                        uint64_t *nanoseconds) {
    TRY(load_function(function, context));
    REQUIRE(parameters || !function->timed);
    if (!function->launched) sim_sleep(sim_machine()->first_launch_ns); /* as in JIT compiling */
    function->launched = true;
    *nanoseconds = function->timed ? *(uint64_t *)parameters[0] : 0;
    uint64_t local = function->local_bytes * RESIDENT_THREADS;
    return local > context->local_memory ? resize(context, &context->local_memory, local)
                                         : CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return LOCKED(open_file(module, path, false));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return LOCKED(open_image(module, image, false));
}

SAME_AS(cuModuleLoadFatBinary, cuModuleLoadData, (CUmodule * module, const void *image), module,
        image)

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    REQUIRE(!count || (options && values));
    return cuModuleLoadData(module, image);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    REQUIRE((!jit_count || (jit_options && jit_values)) && (!count || (options && values)));
    return LOCKED(open_image(library, image, true));
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count) {
    REQUIRE((!jit_count || (jit_options && jit_values)) && (!count || (options && values)));
    return LOCKED(open_file(library, path, true));
}

CUresult cuModuleUnload(CUmodule module) { return LOCKED(unload(module)); }
CUresult cuLibraryUnload(CUlibrary library) { return LOCKED(unload((CUmodule)library)); }

CUresult cuFuncLoad(CUfunction function) {
    CUcontext context;
    TRY(current_context(&context));
    return LOCKED(load_function(function, context));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    TRY(LOCKED(find_function(function, module, name)));
    return cuFuncLoad(*function);
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    return LOCKED(find_function((CUfunction *)kernel, (CUmodule)library, name));
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    REQUIRE(function);
    return cuFuncLoad(*function = (CUfunction)kernel);
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    CUcontext context;
    REQUIRE(module);
    TRY(current_context(&context));
    return LOCKED(load_module(*module = (CUmodule)library, context));
}
