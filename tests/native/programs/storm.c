/* Workers make every kind of call from two threads, and are killed at random moments.
 * Usage: storm KILLS, under a limit of LIMIT_MIB and with a compute share.
 *
 * After every few kills the survivors pause, and the room that the limiter gives must be exactly
 * what the driver's own list leaves. A stall shows as a worker that never pauses. */
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda_types.h"
#include "nvml_types.h"

#include "cuda_calls.h"
#include "nvml_calls.h"

#define MIB (1ull << 20)
#define LIMIT_MIB 3000
#define WORKERS 4
#define THREADS 2
#define HELD 6
#define BOARD_DESCRIPTOR 99
#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static struct {
    atomic_bool pausing;
    atomic_uint paused[WORKERS], refusals;
    _Atomic uint64_t managed[WORKERS];
} *board;

static int worker;
static CUcontext primary;
static const char IMAGE[] =
    ".version 7.0 .global .b8 table[9000000]; .entry k(.param .u64 nanoseconds) {}";

enum way { PLAIN, MANAGED, POOLED, PHYSICAL, ARRAY, MODULE, GRAPH, WAYS };

struct held {
    enum way way;
    uint64_t bytes;
    union {
        CUdeviceptr pointer;
        CUarray array;
        CUmodule module;
        CUgraphExec graph;
    };
};

static void pause_if_asked(void) {
    if (!board->pausing) return;
    board->paused[worker]++;
    while (board->pausing) usleep(100);
    board->paused[worker]--;
}

static CUresult run_module(struct held *held, CUstream stream) {
    CUfunction kernel;
    uint64_t nanoseconds = 1000;
    CHECK(!cuModuleLoadData(&held->module, IMAGE) &&
          !cuModuleGetFunction(&kernel, held->module, "k"));
    for (int count = 0; count < 3; count++)
        CHECK(!cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
    return CUDA_SUCCESS;
}

static CUresult run_graph(struct held *held, CUstream stream) {
    CUgraph graph;
    CUgraphNode node;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = {.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                             .bytesize = held->bytes};
    CHECK(!cuGraphCreate(&graph, 0) && !cuGraphAddMemAllocNode(&node, graph, NULL, 0, &allocation));
    CHECK(!cuGraphAddMemFreeNode(&node, graph, NULL, 0, allocation.dptr));
    CHECK(!cuGraphInstantiateWithFlags(&held->graph, graph, 0) && !cuGraphDestroy(graph));
    CUresult result = cuGraphLaunch(held->graph, stream);
    if (result) cuGraphExecDestroy(held->graph);
    return result;
}

static CUresult take(struct held *held, CUstream stream) {
    CUmemAllocationProp on_card = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUDA_ARRAY_DESCRIPTOR shape = {16384, held->bytes / 65536 + 1, CU_AD_FORMAT_FLOAT, 1};
    switch (held->way) {
    case PLAIN: return cuMemAlloc_v2(&held->pointer, held->bytes % 3 ? held->bytes : 1000);
    case MANAGED: return cuMemAllocManaged(&held->pointer, held->bytes, 1);
    case POOLED: return cuMemAllocAsync(&held->pointer, held->bytes, stream);
    case PHYSICAL: return cuMemCreate(&held->pointer, held->bytes, &on_card, 0);
    case ARRAY: return cuArrayCreate_v2(&held->array, &shape);
    case MODULE: return run_module(held, stream);
    default: return run_graph(held, stream);
    }
}

static CUresult give_back(const struct held *held, CUstream stream) {
    switch (held->way) {
    case POOLED: return cuMemFreeAsync(held->pointer, stream) || cuStreamSynchronize(stream);
    case PHYSICAL: return cuMemRelease(held->pointer);
    case ARRAY: return cuArrayDestroy(held->array);
    case MODULE: return cuModuleUnload(held->module);
    case GRAPH: return cuGraphExecDestroy(held->graph) || cuDeviceGraphMemTrim(0);
    default: return cuMemFree_v2(held->pointer);
    }
}

static void *work(void *seed) {
    unsigned chance = (unsigned)(size_t)seed;
    struct held all[HELD] = {0};
    CUstream stream;
    CHECK(!cuCtxSetCurrent(primary) && !cuStreamCreate(&stream, 1));
    for (;; pause_if_asked()) {
        struct held *held = &all[rand_r(&chance) % HELD];
        CHECK(!held->bytes || !give_back(held, stream));
        if (held->way == MANAGED) board->managed[worker] -= held->bytes;
        *held = (struct held){.way = rand_r(&chance) % WAYS,
                              .bytes = (rand_r(&chance) % 40 + 1) * 2 * MIB};
        CUresult result = take(held, stream);
        CHECK(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY);
        if (result) held->bytes = 0, board->refusals++;
        if (held->way == MANAGED) board->managed[worker] += held->bytes;
    }
    return NULL;
}

static void be_worker(size_t seed) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(!cuInit(0));
    while (cuDevicePrimaryCtxRetain(&primary, 0)) {
        board->paused[worker] += THREADS - 1;
        pause_if_asked();
        board->paused[worker] -= THREADS - 1;
        usleep(500);
    }
    pthread_create(&(pthread_t){0}, NULL, work, (void *)~seed);
    work((void *)seed);
}

static pid_t start(char *program, int number, int seed) {
    char words[2][16];
    pid_t pid;
    sprintf(words[0], "%d", number), sprintf(words[1], "%d", seed);
    CHECK(!posix_spawn(&pid, program, NULL, NULL, (char *[]){program, words[0], words[1], NULL},
                       environ));
    return pid;
}

static void end(pid_t pid, int number) {
    int status;
    CHECK(!kill(pid, SIGKILL) && waitpid(pid, &status, 0) == pid);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    board->paused[number] = board->managed[number] = 0;
}

/* The limiter does not touch this list. */
static int64_t room_by_host(void) {
    nvmlDevice_t card;
    nvmlProcessInfo_t processes[2 * WORKERS];
    unsigned count = 2 * WORKERS;
    CHECK(!nvmlDeviceGetHandleByIndex_v2(0, &card));
    CHECK(!nvmlDeviceGetComputeRunningProcesses_v3(card, &count, processes));
    int64_t room = LIMIT_MIB * MIB;
    while (count--) room -= (int64_t)processes[count].usedGpuMemory;
    for (int number = 0; number < WORKERS; number++) room -= (int64_t)board->managed[number];
    return room;
}

static void check_room(void) {
    int64_t room = room_by_host();
    CUdeviceptr pointer;
    CHECK(cuMemAlloc_v2(&pointer, (room > 0 ? (size_t)room : 0) + 2 * MIB) ==
          CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(room <= 0 || (!cuMemAlloc_v2(&pointer, (size_t)room) && !cuMemFree_v2(pointer)));
}

static void supervise(char *program, int kills) {
    pid_t pids[WORKERS];
    CHECK(!nvmlInit_v2() && !cuInit(0) && !cuDevicePrimaryCtxRetain(&primary, 0) &&
          !cuCtxSetCurrent(primary));
    int64_t empty = room_by_host();
    for (int number = 0; number < WORKERS; number++) pids[number] = start(program, number, -number);
    for (int killed = 1; killed <= kills; killed++) {
        int victim = rand() % WORKERS;
        usleep((unsigned)rand() % 8000);
        end(pids[victim], victim);
        pids[victim] = start(program, victim, killed);
        if (killed % 5) continue;
        board->pausing = true;
        for (int number = 0; number < WORKERS; number++)
            while (board->paused[number] < THREADS) {
                CHECK(waitpid(pids[number], NULL, WNOHANG) == 0);
                usleep(100);
            }
        check_room();
        board->pausing = false;
    }
    for (int number = 0; number < WORKERS; number++) end(pids[number], number);
    CHECK(room_by_host() == empty && board->refusals);
    check_room();
    printf("%d kills\n", kills);
}

int main(int count, char **arguments) {
    if (count == 2)
        CHECK(dup2(memfd_create("board", 0), BOARD_DESCRIPTOR) > 0 &&
              !ftruncate(BOARD_DESCRIPTOR, 4096));
    board = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, BOARD_DESCRIPTOR, 0);
    if (count == 2) return supervise(arguments[0], atoi(arguments[1])), 0;
    worker = atoi(arguments[1]);
    be_worker((size_t)atoi(arguments[2]));
}
