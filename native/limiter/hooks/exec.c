/* Starting programs. Under `gpuslice run` the limit lives in the environment, so it is put back
 * into each child's. The C library's own calls do not come through here, so every way is hooked. */
#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "process/environment.h"
#include "process/libc.h"
#include "old_glibc.h"
#include "process/visible.h"

#pragma GCC visibility push(default)

/* From glibc 2.34 and 2.39 on. */
int execveat(int folder, const char *path, char *const *arguments, char *const *given, int flags);
__typeof__(posix_spawn) pidfd_spawn, pidfd_spawnp;

#define STARTERS(X)                                                                                \
    X(execve) X(execvpe) X(fexecve) X(execveat) X(posix_spawn) X(posix_spawnp) X(pidfd_spawn)     \
    X(pidfd_spawnp) X(system) X(popen)
#define AS_FIELD(name) __typeof__(&name) _Atomic name;
static struct {
    STARTERS(AS_FIELD)
    _Atomic bool found;
} next;

/* At the start, since the loader cannot be asked from a signal handler. */
__attribute__((constructor)) static void find_next(void) {
    if (next.found) return;
#define FIND(name) next.name = real_dlsym()(RTLD_NEXT, #name);
    STARTERS(FIND)
    dlerror();
    next.found = true;
}

#define NEXT(name) (find_next(), next.name)

/* On the stack, since the caller may be a child of vfork. */
#define MENDED(how, given)                                                                         \
    ({                                                                                             \
        size_t room = how##_room(given);                                                           \
        room ? (char *const *)how##_for_child(given, alloca(room)) : (char *const *)(given);       \
    })
#define LIMITED(given)                                                                             \
    ({                                                                                             \
        char *const *with_limiter = MENDED(environment, given);                                    \
        MENDED(visible, with_limiter);                                                             \
    })

int execve(const char *path, char *const *arguments, char *const *given) {
    return NEXT(execve)(path, arguments, LIMITED(given));
}

int execvpe(const char *name, char *const *arguments, char *const *given) {
    return NEXT(execvpe)(name, arguments, LIMITED(given));
}

int fexecve(int file, char *const *arguments, char *const *given) {
    return NEXT(fexecve)(file, arguments, LIMITED(given));
}

int execveat(int folder, const char *path, char *const *arguments, char *const *given, int flags) {
    char *const *limited = LIMITED(given);
    return NEXT(execveat) ? next.execveat(folder, path, arguments, limited, flags)
                          : (int)syscall(SYS_execveat, folder, path, arguments, limited, flags);
}

int execv(const char *path, char *const *arguments) { return execve(path, arguments, environ); }
int execvp(const char *name, char *const *arguments) { return execvpe(name, arguments, environ); }

#define LISTING_HOOK(name, start, given)                                                           \
    int name(const char *program, const char *first, ...) {                                        \
        va_list rest;                                                                              \
        size_t count = 1;                                                                          \
        for (va_start(rest, first); va_arg(rest, char *);) count++;                                \
        va_end(rest);                                                                              \
        char *arguments[count + 1];                                                                \
        arguments[0] = (char *)first;                                                              \
        va_start(rest, first);                                                                     \
        for (size_t at = 1; at <= count; at++) arguments[at] = va_arg(rest, char *);               \
        char *const *environment = given;                                                          \
        va_end(rest);                                                                              \
        return start(program, arguments, environment);                                             \
    }

LISTING_HOOK(execl, execve, environ)
LISTING_HOOK(execlp, execvpe, environ)
LISTING_HOOK(execle, execve, va_arg(rest, char *const *))

#define SPAWN_HOOK(name)                                                                           \
    int name(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,         \
             const posix_spawnattr_t *attributes, char *const *arguments, char *const *given) {    \
        if (!NEXT(name)) return ENOSYS;                                                            \
        return next.name(child, program, actions, attributes, arguments, LIMITED(given));          \
    }

SPAWN_HOOK(posix_spawn)
SPAWN_HOOK(posix_spawnp)
SPAWN_HOOK(pidfd_spawn)
SPAWN_HOOK(pidfd_spawnp)

/* The next two take the process's own. The old list stays, since another thread may be in it. */
static bool mend_own_environment(void) {
    char **given = environ;
    size_t bytes = environment_room(given);
    void *room = bytes ? malloc(bytes) : NULL;
    if (room) environ = environment_for_child(given, room);
    return room || !bytes;
}

int system(const char *command) { return mend_own_environment() ? NEXT(system)(command) : -1; }

FILE *popen(const char *command, const char *mode) {
    return mend_own_environment() ? NEXT(popen)(command, mode) : NULL;
}

#pragma GCC visibility pop
