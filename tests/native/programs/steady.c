/* Warms up, and then has the kernel kill it at its next system call, but for the one that ends it.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cuda_types.h"

#include "cuda_calls.h"

static CUfunction kernel;
static CUgraphExec graph;

static int one_round(void) {
    CUdeviceptr large, small, pooled;
    return cuMemAlloc_v2(&large, 10 << 20) || cuMemAlloc_v2(&small, 100) ||
           cuMemAllocAsync(&pooled, 4 << 20, NULL) ||
           cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL) ||
           cuGraphLaunch(graph, NULL) || cuMemFreeAsync(pooled, NULL) || cuMemFree_v2(small) ||
           cuMemFree_v2(large);
}

int main(void) {
    CUcontext context;
    CUmodule module;
    CUgraph empty;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuModuleLoadData(&module, "") || cuModuleGetFunction(&kernel, module, "k") ||
        cuGraphCreate(&empty, 0) || cuGraphInstantiateWithFlags(&graph, empty, 0))
        return 1;
    for (int round = 0; round < 10; round++) one_round();
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}))
        return 2;
    for (int round = 0; round < 1000000; round++)
        if (one_round()) _exit(3);
    _exit(0);
}
