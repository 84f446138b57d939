/* The CUDA functions that must do something for a session to open: one device, with host memory. */
#include <stdlib.h>
#include <string.h>

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = (size_t)16 << 30; return 0; }
int cudaMalloc(void **at, size_t size) { *at = aligned_alloc(4096, (size | 4095) + 1); return 0; }
int cudaMallocHost(void **at, size_t size) { return cudaMalloc(at, size); }
int cudaHostAlloc(void **at, size_t size) { return cudaMalloc(at, size); }
int cudaFree(void *at) { free(at); return 0; }
int cudaFreeHost(void *at) { free(at); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
const char *cudaGetErrorString(int error) { return "there is no GPU behind this library"; }
