/* Children that call exit from a signal's handler in the middle of launching, as many programs do
 * for SIGTERM. Prints how many of them ended. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda_types.h"

#include "cuda_calls.h"

#define CHILDREN 30
#define PATIENCE_SECONDS 30

static void leave(int number) { exit(number != SIGUSR1); }

static void launch_until_signalled(int ready) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    alarm(PATIENCE_SECONDS);
    signal(SIGUSR1, leave);
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuModuleLoadData(&module, "") || cuModuleGetFunction(&kernel, module, "k"))
        _exit(1);
    for (long round = 0;; round++)
        if (cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL) ||
            (round == 1000 && write(ready, "", 1) != 1))
            _exit(1);
}

int main(void) {
    int ended = 0;
    for (int status = 0, ready[2]; ended < CHILDREN && !pipe(ready); ended++) {
        pid_t child = fork();
        if (!child) launch_until_signalled(ready[1]);
        close(ready[1]);
        if (read(ready[0], &status, 1) == 1) usleep(1000), kill(child, SIGUSR1);
        close(ready[0]);
        if (waitpid(child, &status, 0) != child || status) break;
    }
    printf("%d ended\n", ended);
}
