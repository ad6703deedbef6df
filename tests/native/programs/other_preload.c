/* Another interposer. Were dlsym to see the limiter as its caller, this would find itself. */
#include <dlfcn.h>
#include <unistd.h>

uid_t getuid(void) {
    uid_t (*next)(void) = dlsym(RTLD_NEXT, "getuid");
    return next == getuid ? 1 : next() + 4000;
}
