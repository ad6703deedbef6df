/* Graphs. An allocation node has its address at once, and memory only at upload or launch. That
 * comes from a store that a card's graphs share, and which keeps it until it is trimmed. */
#include <stdlib.h>

#include "cuda/driver.h"

/* Above what the host maps, since these addresses are never backed. */
#define FIRST_ADDRESS (1ull << 56)

struct CUgraphNode_st {
    CUgraphNodeType type;
    uint64_t nanoseconds;
    CUdevice device;
    uint64_t bytes;
    CUdeviceptr pointer;
    bool freed, reuses, reused; /* by later nodes of the graph, or of an earlier node's address */
    CUgraphNode next;
};

struct CUgraph_st {
    CUgraphNode first, last;
};

struct CUgraphExec_st {
    struct owned memory;
    struct CUgraph_st graph;
    bool frees_on_launch;
};

/* What a launch has allocated and not freed. */
static struct outstanding {
    CUdeviceptr pointer;
    CUdevice device;
    uint64_t bytes;
    struct outstanding *next;
} *outstanding;

static uint64_t next_address = FIRST_ADDRESS;
static struct {
    _Atomic uint64_t reserved;
    uint64_t outstanding;
    uint64_t running; /* what the last graph to run needs besides, until its mark */
    struct mark end_of_run;
} stores[SIM_MOST_CARDS];

#define EACH_NODE(node, graph) for (CUgraphNode node = (graph)->first; node; node = node->next)

static CUgraphNode append(CUgraph graph, struct CUgraphNode_st node) {
    CUgraphNode added = allocate_zeroed(sizeof node);
    *added = node;
    added->next = NULL;
    *(graph->last ? &graph->last->next : &graph->first) = added;
    return graph->last = added;
}

static void clear(CUgraph graph) {
    for (CUgraphNode node; (node = graph->first); free(node)) graph->first = node->next;
}

void add_kernel_node(CUgraph graph, uint64_t nanoseconds) {
    append(graph,
           (struct CUgraphNode_st){.type = CU_GRAPH_NODE_TYPE_KERNEL, .nanoseconds = nanoseconds});
}

CUresult add_allocation_node(CUgraph graph, CUdevice device, uint64_t bytes, CUdeviceptr *pointer) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(graph && bytes && bytes <= LARGEST);
    struct CUgraphNode_st made = {
        .type = CU_GRAPH_NODE_TYPE_MEM_ALLOC, .device = device, .bytes = bytes};
    EACH_NODE (node, graph)
        if (!made.reuses && node->freed && !node->reused && node->device == device &&
            node->bytes >= bytes) {
            node->reused = made.reuses = true;
            made.pointer = node->pointer;
        }
    if (!made.reuses) {
        made.pointer = next_address;
        next_address += round_up(bytes, PAGE);
    }
    *pointer = append(graph, made)->pointer;
    return CUDA_SUCCESS;
}

CUresult add_free_node(CUgraph graph, CUdeviceptr pointer) {
    REQUIRE(graph && pointer >= FIRST_ADDRESS);
    EACH_NODE (node, graph)
        if (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && node->pointer == pointer)
            node->freed = true;
    append(graph, (struct CUgraphNode_st){.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .pointer = pointer});
    return CUDA_SUCCESS;
}

static struct outstanding **link_to(CUdeviceptr pointer) {
    struct outstanding **link = &outstanding;
    while (*link && (*link)->pointer != pointer) link = &(*link)->next;
    return link;
}

bool free_graph_allocation(CUdeviceptr pointer) {
    if (pointer < FIRST_ADDRESS) return false;
    struct outstanding **link = link_to(pointer), *found = *link;
    if (!found) return false;
    stores[found->device].outstanding -= found->bytes;
    *link = found->next;
    free(found);
    return true;
}

static CUresult set_store(CUdevice device, uint64_t beyond_outstanding, bool may_shrink) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    uint64_t size = round_up(stores[device].outstanding + beyond_outstanding, POOL_STEP);
    uint64_t before = stores[device].reserved;
    if (size < before && !may_shrink) return CUDA_SUCCESS;
    if (size < before) sim_give_back(card, SIM_DEVICE, before - size);
    if (size > before && !sim_take(card, SIM_DEVICE, size - before))
        return CUDA_ERROR_OUT_OF_MEMORY;
    stores[device].reserved = size;
    return CUDA_SUCCESS;
}

static CUresult upload(CUgraphExec exec) {
    uint64_t needed[SIM_MOST_CARDS] = {0};
    REQUIRE(exec && is_alive(&exec->memory));
    EACH_NODE (node, &exec->graph) {
        if (node->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC || node->reuses || *link_to(node->pointer))
            continue;
        needed[node->device] += round_up(node->bytes, PAGE);
    }
    for (CUdevice device = 0; device < SIM_MOST_CARDS; device++)
        if (needed[device]) TRY(set_store(device, needed[device], false));
    return CUDA_SUCCESS;
}

static CUresult run(CUgraphExec exec, uint64_t *nanoseconds) {
    TRY(upload(exec));
    EACH_NODE (node, &exec->graph)
        if (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && *link_to(node->pointer)) {
            REQUIRE(exec->frees_on_launch);
            free_graph_allocation(node->pointer);
        }
    EACH_NODE (node, &exec->graph) {
        *nanoseconds += node->nanoseconds;
        if (node->type == CU_GRAPH_NODE_TYPE_MEM_FREE) free_graph_allocation(node->pointer);
        if (node->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) continue;
        struct outstanding made = {node->pointer, node->device, round_up(node->bytes, PAGE),
                                   outstanding};
        *(outstanding = allocate_zeroed(sizeof made)) = made;
        stores[node->device].outstanding += made.bytes;
    }
    return CUDA_SUCCESS;
}

static CUresult note_running(CUgraphExec exec, CUcontext context) {
    uint64_t bytes = 0;
    EACH_NODE (node, &exec->graph)
        if (node->freed && !node->reuses) bytes += round_up(node->bytes, PAGE);
    if (!bytes) return CUDA_SUCCESS;
    stores[context->device].running = bytes;
    stores[context->device].end_of_run = engine_mark(context->card);
    return CUDA_SUCCESS;
}

static CUresult trim(CUdevice device) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    if (stores[device].running && !engine_time_to(card, &stores[device].end_of_run))
        stores[device].running = 0;
    return set_store(device, stores[device].running, true);
}

static CUresult destroy_exec(CUgraphExec exec) {
    REQUIRE(exec);
    disown(&exec->memory);
    clear(&exec->graph);
    free(exec);
    return CUDA_SUCCESS;
}

static CUresult instantiate(CUgraphExec *out, CUgraph graph, uint64_t flags) {
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(out && graph);
    CUgraphExec exec = allocate_zeroed(sizeof *exec);
    exec->frees_on_launch = flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    EACH_NODE (node, graph) append(&exec->graph, *node);
    CUresult result = own(&exec->memory, context, PAGE);
    if (result == CUDA_SUCCESS && flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) result = upload(exec);
    if (result != CUDA_SUCCESS) return destroy_exec(exec), result;
    *out = exec;
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    REQUIRE(graph && !flags);
    *graph = allocate_zeroed(sizeof **graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    REQUIRE(graph);
    clear(graph);
    free(graph);
    return CUDA_SUCCESS;
}

/* Nodes run in the order they were added, whatever they depend on. */
CUresult cuGraphAddMemAllocNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *parameters) {
    REQUIRE(node && parameters && (after || !count));
    TRY(LOCKED(add_allocation_node(graph, parameters->poolProps.location.id, parameters->bytesize,
                                   &parameters->dptr)));
    *node = graph->last;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                               size_t count, CUdeviceptr pointer) {
    REQUIRE(node && (after || !count));
    TRY(LOCKED(add_free_node(graph, pointer)));
    *node = graph->last;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    REQUIRE(graph && count);
    size_t room = nodes ? *count : SIZE_MAX;
    *count = 0;
    EACH_NODE (node, graph) {
        if (*count == room) break;
        if (nodes) nodes[*count] = node;
        ++*count;
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    REQUIRE(node && type);
    *type = node->type;
    return CUDA_SUCCESS;
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *parameters) {
    REQUIRE(node && parameters && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    *parameters = (CUDA_MEM_ALLOC_NODE_PARAMS){
        .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, node->device}},
        .bytesize = node->bytes,
        .dptr = node->pointer};
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) {
    REQUIRE(!(flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD));
    return LOCKED(instantiate(exec, graph, flags));
}

CUresult cuGraphInstantiate_v2(CUgraphExec *exec, CUgraph graph, CUgraphNode *failed, char *log,
                               size_t log_size) {
    (void)failed, (void)log, (void)log_size;
    return LOCKED(instantiate(exec, graph, 0));
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *exec, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    REQUIRE(parameters);
    CUresult result = LOCKED(instantiate(exec, graph, parameters->flags));
    parameters->result_out = result ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS;
    return result;
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream stream) {
    CUcontext context;
    TRY(stream_context(stream, &context));
    return LOCKED(upload(exec));
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
    CUcontext context;
    uint64_t nanoseconds = 0;
    TRY(stream_context(stream, &context));
    if (capture_of(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    TRY(LOCKED(run(exec, &nanoseconds)));
    TRY(submit(context, nanoseconds));
    return nanoseconds ? LOCKED(note_running(exec, context)) : CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) { return LOCKED(destroy_exec(exec)); }
CUresult cuDeviceGraphMemTrim(CUdevice device) { return LOCKED(trim(device)); }

/* Memory counts as used while a graph is tied to it, which is until the store is trimmed. */
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void *value) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(value && (attribute == CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT ||
                      attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT));
    *(uint64_t *)value = stores[device].reserved;
    return CUDA_SUCCESS;
}

SAME_AS(cuGraphInstantiate, cuGraphInstantiate_v2,
        (CUgraphExec * exec, CUgraph graph, CUgraphNode *failed, char *log, size_t log_size), exec,
        graph, failed, log, log_size)
SAME_AS(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams,
        (CUgraphExec * exec, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *parameters), exec, graph,
        parameters)
SAME_AS(cuGraphUpload_ptsz, cuGraphUpload, (CUgraphExec exec, CUstream stream), exec,
        OWN_STREAM(stream))
SAME_AS(cuGraphLaunch_ptsz, cuGraphLaunch, (CUgraphExec exec, CUstream stream), exec,
        OWN_STREAM(stream))
