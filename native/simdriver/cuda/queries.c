/* What clients ask of a device before they allocate. */
#include <limits.h>
#include <stdio.h>

#include "cuda/driver.h"

#define NEWEST_ATTRIBUTE CU_DEVICE_ATTRIBUTE_ONLY_PARTIAL_HOST_NATIVE_ATOMIC_SUPPORTED

/* An A100's, but for the number of multiprocessors. What is not simulated is 0, as unsupported. */
static const int attributes[NEWEST_ATTRIBUTE + 1] = {
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = 64,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY] = 64 << 10,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_PITCH] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1410000,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = RESIDENT_THREADS / 2048,
    [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = 1,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS] = 1,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 1215000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 40 << 20,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT] = 3,
    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
    [CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 164 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = 1,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] = 1,
    [CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH] = 1,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 163 << 10,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = 1,
};

struct pci_address {
    unsigned domain, bus, device;
};

static bool read_address(const char *text, struct pci_address *found) {
    return sscanf(text, "%x:%x:%x", &found->domain, &found->bus, &found->device) == 3;
}

static int attribute_of(const struct sim_card *card, CUdevice_attribute attribute) {
    struct pci_address address = {0};
    read_address(card->bus_id, &address);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: return card->compute_mode;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return (int)address.domain;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return (int)address.bus;
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return (int)address.device;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card->capability_major ?: 8;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card->capability_minor;
    default: return attributes[attribute];
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(value && attribute > 0 && attribute <= NEWEST_ATTRIBUTE);
    *value = attribute_of(card, attribute);
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *bus_id) {
    const struct sim_card *card;
    struct pci_address wanted, its;
    TRY(check_initialized());
    REQUIRE(device && bus_id && read_address(bus_id, &wanted));
    for (CUdevice each = 0; device_card(each, &card) == CUDA_SUCCESS; each++)
        if (read_address(card->bus_id, &its) && its.domain == wanted.domain &&
            its.bus == wanted.bus && its.device == wanted.device) {
            *device = each;
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    const struct sim_card *ours, *theirs;
    TRY(device_card(device, &ours));
    TRY(device_card(peer, &theirs));
    REQUIRE(can);
    *can = device != peer && !ours->parent && !theirs->parent;
    return CUDA_SUCCESS;
}

/* The flags choose how the host waits, which changes nothing here. */
CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(flags <= 0xff);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    CUcontext context;
    TRY(current_context(&context));
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    (void)priority;
    return cuStreamCreate(stream, flags);
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
    REQUIRE(mode);
    *mode = CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags which) {
    TRY(check_initialized());
    REQUIRE(bytes && properties && which <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *bytes = PAGE;
    return CUDA_SUCCESS;
}
