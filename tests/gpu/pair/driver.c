// Shows one GPU to one process as two. Device 1 is a second context on device 0, so it has its own memory, streams,
// modules and errors, and torch takes its real paths for several devices. There is no peer access.
// NCCL refuses a GPU twice, so the calls that torch.cuda.nccl makes are done here, through the host.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define DRIVER(name) ((int (*)())dlsym(RTLD_NEXT, #name))
#define RUNTIME(name) ((int (*)())dlsym(runtime(), #name))

static void *second;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void *runtime(void) {
    static void *library;
    if (!library) library = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) library = dlopen("libcudart.so.12", RTLD_LAZY | RTLD_NOLOAD);
    return library;
}

static void create_second(void) {
    void *made;
    if (!DRIVER(cuInit)(0) && !DRIVER(cuCtxCreate_v2)(&made, 0, 0)) DRIVER(cuCtxPopCurrent_v2)(&second);
}

static void *second_context(void) {
    pthread_once(&once, create_second);
    return second;
}

static int physical(int device) { return device == 1 ? 0 : device; }

// The runtime, as torch calls it. Libraries with a runtime of their own just use the current context.

int cudaGetDeviceCount(int *count) {
    int status = RUNTIME(cudaGetDeviceCount)(count);
    if (!status) *count = 2;
    return status;
}

int cudaGetDevice(int *device) {
    void *current = NULL;
    int status = RUNTIME(cudaGetDevice)(device);
    if (second && !DRIVER(cuCtxGetCurrent)(&current) && current == second) *device = 1;
    return status;
}

int cudaSetDevice(int device) {
    return device == 1 ? DRIVER(cuCtxSetCurrent)(second_context()) : RUNTIME(cudaSetDevice)(device);
}

int cudaGetDeviceProperties(void *out, int device) { return RUNTIME(cudaGetDeviceProperties)(out, physical(device)); }

int cudaGetDeviceProperties_v2(void *out, int device) {
    return RUNTIME(cudaGetDeviceProperties_v2)(out, physical(device));
}

int cudaDeviceGetAttribute(int *value, int which, int device) {
    return RUNTIME(cudaDeviceGetAttribute)(value, which, physical(device));
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0; }

int cudaMemcpyPeerAsync(void *to, int device, const void *from, int peer, size_t bytes, void *stream) {
    return RUNTIME(cudaMemcpyAsync)(to, from, bytes, 4 /* by address */, stream);
}

// The driver, as torch, Triton and dispatchdbg call it.

int cuDeviceGet(int *handle, int device) {
    int status = DRIVER(cuDeviceGet)(handle, physical(device));
    if (!status) *handle = device;
    return status;
}

int cuDeviceGetAttribute(int *value, int which, int device) {
    return DRIVER(cuDeviceGetAttribute)(value, which, physical(device));
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return device == 1 ? !(*context = second_context()) : DRIVER(cuDevicePrimaryCtxRetain)(context, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    int status = DRIVER(cuDevicePrimaryCtxGetState)(physical(device), flags, active);
    if (device == 1) *active = second != NULL;
    return status;
}

typedef struct { int type, handle_types, location_type, device; char rest[16]; } Allocation;
typedef struct { int location_type, device, flags; } Access;

int cuMemGetAllocationGranularity(size_t *bytes, const Allocation *asked, int option) {
    Allocation real = *asked;
    real.device = physical(real.device);
    return DRIVER(cuMemGetAllocationGranularity)(bytes, &real, option);
}

int cuMemCreate(void *handle, size_t bytes, const Allocation *asked, size_t flags) {
    Allocation real = *asked;
    real.device = physical(real.device);
    return DRIVER(cuMemCreate)(handle, bytes, &real, flags);
}

int cuMemSetAccess(void *address, size_t bytes, const Access *asked, size_t count) {
    Access real = *asked;
    real.device = physical(real.device);
    return DRIVER(cuMemSetAccess)(address, bytes, &real, (size_t)1);
}

// NCCL within one process: broadcasts, and sums of float32. The second rank's call does the work of both.

typedef struct { int rank, device; } Comm;
typedef struct { const void *from; void *to; void *stream; int device; } Share;
static const int item_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
enum { FLOAT32 = 7, EVERY_RANK = -1, UNSUPPORTED = 4 };

static int transfer(const Share *share, void *to, const void *from, size_t bytes) {
    int before;
    cudaGetDevice(&before);
    cudaSetDevice(share->device);
    int status = RUNTIME(cudaMemcpyAsync)(to, from, bytes, 4, share->stream);
    if (!status) status = RUNTIME(cudaStreamSynchronize)(share->stream);
    cudaSetDevice(before);
    return status != 0;
}

static int exchange(Share share, const Comm *comm, size_t count, int type, int sender, int receiver) {
    static Share shares[2];
    if (sender == EVERY_RANK && type != FLOAT32) return UNSUPPORTED;
    share.device = comm->device;
    shares[comm->rank] = share;
    if (comm->rank == 0) return 0;
    size_t bytes = count * item_bytes[type];
    float *host[2] = {malloc(bytes), malloc(bytes)};
    int failed = 0;
    for (int rank = 0; rank < 2; rank++) failed |= transfer(&shares[rank], host[rank], shares[rank].from, bytes);
    for (size_t at = 0; sender == EVERY_RANK && at < count; at++) host[0][at] += host[1][at];
    for (int rank = 0; rank < 2; rank++)
        if (rank != sender && (receiver == EVERY_RANK || receiver == rank))
            failed |= transfer(&shares[rank], shares[rank].to, host[sender == 1], bytes);
    free(host[0]);
    free(host[1]);
    return failed;
}

int ncclCommInitAll(Comm **comms, int count, const int *devices) {
    for (int rank = 0; rank < count; rank++) *(comms[rank] = malloc(sizeof(Comm))) = (Comm){rank, devices[rank]};
    return count == 2 ? 0 : UNSUPPORTED;
}

int ncclCommDestroy(Comm *comm) { return free(comm), 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }

int ncclBcast(void *data, size_t count, int type, int root, Comm *comm, void *stream) {
    return exchange((Share){data, data, stream}, comm, count, type, root, EVERY_RANK);
}

int ncclReduce(void *from, void *to, size_t count, int type, int op, int root, Comm *comm, void *stream) {
    return op ? UNSUPPORTED : exchange((Share){from, to, stream}, comm, count, type, EVERY_RANK, root);
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return op ? UNSUPPORTED : exchange((Share){from, to, stream}, comm, count, type, EVERY_RANK, EVERY_RANK);
}
