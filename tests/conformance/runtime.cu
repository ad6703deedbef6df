// Fills its card through the CUDA runtime in the way that its argument names, and runs a kernel on
// the last piece. Prints the pieces it got and the used and total MiB, then waits for its input to end.
#include <cstdio>
#include <cstring>

const size_t PIECE = 128 << 20;

__global__ void mark(int *place) { *place = 42; }

static cudaError_t take(const char *way, void **piece) {
    if (!strcmp(way, "async")) return cudaMallocAsync(piece, PIECE, 0);
    if (!strcmp(way, "plain")) return cudaMalloc(piece, PIECE);
    cudaArray_t array;
    cudaChannelFormatDesc floats = cudaCreateChannelDesc<float>();
    return cudaMallocArray(&array, &floats, 8192, 4096);
}

int main(int, char **arguments) {
    void *last, *piece = nullptr;
    if (cudaMalloc(&last, 4)) return 1;
    mark<<<1, 1>>>((int *)last);
    int pieces = 0, marked = 0;
    cudaError_t refusal;
    while (!(refusal = take(arguments[1], &piece)) && ++pieces < 100) last = piece ? piece : last;
    if (refusal != cudaErrorMemoryAllocation) return 2;
    cudaGetLastError();
    mark<<<1, 1>>>((int *)last);
    if (cudaMemcpy(&marked, last, 4, cudaMemcpyDeviceToHost) || marked != 42) return 3;
    size_t free_bytes, total;
    cudaMemGetInfo(&free_bytes, &total);
    printf("%d %g %g\n", pieces, (total - free_bytes) / 1048576.0, total / 1048576.0);
    fflush(stdout);
    getchar();
}
