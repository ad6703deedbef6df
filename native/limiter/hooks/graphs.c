/* Graphs. A launch cannot be taken back, so a graph with allocation nodes is uploaded first: that
 * gives it its memory without running it. */
#include <stdlib.h>

#include "files/usage_file.h"
#include "hooks/launch.h"
#include "memory/pools.h"
#include "memory/table.h"
#include "process/devices.h"

struct range {
    CUdevice device;
    uint64_t start, end;
};

struct ranges {
    struct range *all;
    size_t count, room;
    bool incomplete;
};

struct needs {
    int count;
    struct need {
        CUdevice device;
        uint64_t bytes, backed;
    } devices[MOST_CARDS];
};

struct allocating_graph {
    uint64_t exec;
    struct needs *needs;
};
FITS_TABLE(struct allocating_graph);

struct graphs {
    spin_lock lock;
    struct table table;
};
OWN_STATE(struct graphs, own)

static void add_range(struct ranges *ranges, CUgraphNode node) {
    CUDA_MEM_ALLOC_NODE_PARAMS allocation;
    CUdevice device;
    if (CUDA(cuGraphMemAllocNodeGetParams, node, &allocation) != CUDA_SUCCESS ||
        !device_of_location(&allocation.poolProps.location, &device))
        return;
    if (ranges->count == ranges->room) {
        struct range *grown = realloc(ranges->all, (2 * ranges->room + 16) * sizeof *grown);
        ranges->incomplete |= !grown;
        if (!grown) return;
        ranges->all = grown;
        ranges->room = 2 * ranges->room + 16;
    }
    ranges->all[ranges->count++] =
        (struct range){device, allocation.dptr, allocation.dptr + allocation.bytesize};
}

static void find_ranges(struct ranges *ranges, CUgraph graph) {
    size_t count = 0;
    if (CUDA(cuGraphGetNodes, graph, NULL, &count) != CUDA_SUCCESS || !count) return;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    if (!nodes || CUDA(cuGraphGetNodes, graph, nodes, &count) != CUDA_SUCCESS)
        count = 0, ranges->incomplete = true;
    for (size_t at = 0; at < count; at++) {
        CUgraphNodeType type;
        CUgraph child;
        if (CUDA(cuGraphNodeGetType, nodes[at], &type) != CUDA_SUCCESS) continue;
        if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) add_range(ranges, nodes[at]);
        if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
            CUDA(cuGraphChildGraphNodeGetGraph, nodes[at], &child) == CUDA_SUCCESS)
            find_ranges(ranges, child);
    }
    free(nodes);
}

static int compare_ranges(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    return a->device != b->device ? a->device - b->device
                                  : (a->start > b->start) - (a->start < b->start);
}

/* Nodes that do not live at the same time share addresses, so what counts is the ground covered. */
static bool add_up(struct ranges *ranges, struct needs *needs) {
    qsort(ranges->all, ranges->count, sizeof *ranges->all, compare_ranges);
    uint64_t covered_to = 0;
    for (struct range *range = ranges->all; range < ranges->all + ranges->count; range++) {
        if (range == ranges->all || range->device != range[-1].device) {
            if (needs->count == MOST_CARDS) return false;
            needs->devices[needs->count++].device = range->device;
            covered_to = 0;
        }
        if (range->end <= covered_to) continue;
        needs->devices[needs->count - 1].bytes +=
            range->end - (range->start > covered_to ? range->start : covered_to);
        covered_to = range->end;
    }
    return true;
}

/* `needs` becomes NULL for a graph that allocates nothing. */
static CUresult find_needs(CUgraph graph, struct needs **needs) {
    struct ranges ranges = {0};
    find_ranges(&ranges, graph);
    *needs = ranges.count ? calloc(1, sizeof **needs) : NULL;
    bool known = !ranges.incomplete && (!ranges.count || (*needs && add_up(&ranges, *needs)));
    free(ranges.all);
    if (!known) free(*needs);
    return known ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Takes `needs`, which may be NULL. */
static bool set_needs(CUgraphExec exec, struct needs *needs) {
    forget_uses(exec);
    timing_forget_kernel(exec);
    take_spin_lock(&own()->lock);
    struct allocating_graph *graph =
        (needs ? table_put : table_find)(&own()->table, (uintptr_t)exec);
    free(graph ? graph->needs : needs);
    if (graph) graph->needs = needs;
    if (graph && !needs) table_remove(&own()->table, graph);
    drop_spin_lock(&own()->lock);
    return graph || !needs;
}

static struct needs *needs_of(CUgraphExec exec) {
    take_spin_lock(&own()->lock);
    struct allocating_graph *graph = table_find(&own()->table, (uintptr_t)exec);
    struct needs *needs = graph ? graph->needs : NULL;
    drop_spin_lock(&own()->lock);
    return needs;
}

static CUresult back(CUgraphExec exec, struct needs *needs, CUstream stream) {
    CUresult result = CUDA_SUCCESS;
    for (struct need *need = needs->devices; !result && need < needs->devices + needs->count;
         need++)
        result = pools_back_graph(exec, need->device, need->bytes, stream, &need->backed);
    if (result != CUDA_SUCCESS) pools_recount();
    return result;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
    if (exec) set_needs(exec, NULL);
    CUresult result = CUDA(cuGraphExecDestroy, exec);
    account_doubt_all();
    return result;
}

static CUresult instantiated(CUresult result, CUgraphExec *exec, struct needs *needs) {
    account_doubt_all();
    if (result != CUDA_SUCCESS) free(needs);
    if (result != CUDA_SUCCESS || set_needs(*exec, needs)) return result;
    cuGraphExecDestroy(*exec);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

#define INSTANTIATE(name, ...)                                                                     \
    struct needs *needs;                                                                           \
    CUresult result = find_needs(graph, &needs);                                                   \
    return result ? result : instantiated(CUDA(name, exec, graph, __VA_ARGS__), exec, needs)

CUresult cuGraphInstantiate(CUgraphExec *exec, CUgraph graph, CUgraphNode *failed, char *log,
                            size_t log_size) {
    INSTANTIATE(cuGraphInstantiate, failed, log, log_size);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *exec, CUgraph graph, CUgraphNode *failed, char *log,
                               size_t log_size) {
    INSTANTIATE(cuGraphInstantiate_v2, failed, log, log_size);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) {
    INSTANTIATE(cuGraphInstantiateWithFlags, flags);
}

/* An upload that is asked for here is done as a step of its own, so that it can be refused. */
static CUresult instantiate_with(CUgraphExec *exec, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *given, bool per_thread_stream) {
    struct needs *needs;
    CUresult result = given ? find_needs(graph, &needs) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS) return result;
    uint64_t upload = needs ? given->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD : 0;
    given->flags -= upload;
    result = per_thread_stream ? CUDA(cuGraphInstantiateWithParams_ptsz, exec, graph, given)
                               : CUDA(cuGraphInstantiateWithParams, exec, graph, given);
    given->flags += upload;
    result = instantiated(result, exec, needs);
    if (result != CUDA_SUCCESS || !upload) return result;
    result = back(*exec, needs,
                  per_thread_stream ? per_thread(given->hUploadStream) : given->hUploadStream);
    if (result == CUDA_SUCCESS) return result;
    cuGraphExecDestroy(*exec);
    *exec = NULL;
    given->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    return result;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *exec, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    return instantiate_with(exec, graph, parameters, false);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *exec, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    return instantiate_with(exec, graph, parameters, true);
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream stream) {
    struct needs *needs = needs_of(exec);
    CUresult result = needs ? back(exec, needs, stream) : CUDA(cuGraphUpload, exec, stream);
    if (result == CUDA_SUCCESS) note_lookup(exec);
    return result;
}

CUresult cuGraphUpload_ptsz(CUgraphExec exec, CUstream stream) {
    return cuGraphUpload(exec, per_thread(stream));
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
    usage_count_work();
    if (is_routine(exec)) return CUDA(cuGraphLaunch, exec, stream);
    struct needs *needs = needs_of(exec);
    CUresult result = needs && !is_capturing(stream) ? back(exec, needs, stream) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS) return result;
    struct launch launch = launch_begin(exec, stream);
    launch.allocates = needs;
    result = launch_end(&launch, CUDA(cuGraphLaunch, exec, stream));
    if (needs) pools_recount();
    return result;
}

CUresult cuGraphLaunch_ptsz(CUgraphExec exec, CUstream stream) {
    return cuGraphLaunch(exec, per_thread(stream));
}
