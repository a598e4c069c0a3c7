// A CUDA driver and an NCCL for the tests, to reach what one real GPU cannot show: several GPUs, MIG, a start that
// fails on one rank, and an abort at a chosen moment. GPU memory is host memory. Copies run when they
// are queued, and the kernels that wait for peers in kernels.cpp.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Set by a test before CUDA is first used. A slice of zero is a whole card.
int card, slice, fails_to_start;
// Whether device pools can be shared, and what then becomes of a peer's memory.
int shares;
enum { MAPPED, REFUSED, DEAF, GARBLED } imports;
// While set, streams and events are not finished.
volatile int busy;
// The next event recorded after an NCCL launch waits for NCCL's abort.
volatile int awaits_abort;
// While set, a launch does not finish on the host.
volatile int slow_launch;
volatile int live_communicators, launches;
volatile size_t allocated;
size_t capacity = (size_t)8 << 30;

// What has been queued since a test emptied it: each wait of one stream for another, and each of NCCL's launches.
char queued[4096];
#define QUEUED(...) snprintf(queued + strlen(queued), sizeof queued - strlen(queued), __VA_ARGS__)

static volatile int launched, aborted;
static struct { char *start; size_t len; long handle; } blocks[256];

size_t queue_end(void);
int queue_has_passed(size_t end), is_capturing(void), launch_kernel(const char *name, unsigned blocks, void *argument);
static void drain(void) { while (!queue_has_passed(queue_end())) usleep(50); }

#define SUCCEEDS(name) int name(void) { return 0; }
#define UNSUPPORTED(name) int name(void) { return 801; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }

SUCCEEDS(cuInit) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuMemSetAccess) UNSUPPORTED(cuGetErrorName) UNSUPPORTED(cuMemAllocManaged)
GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGet, int, 0) GIVES(cuMemGetAllocationGranularity, size_t, 2 << 20)
GIVES(cuDevicePrimaryCtxRetain, size_t, 1) GIVES(cuCtxGetCurrent, size_t, 1) GIVES(cuCtxGetDevice, int, 0)
GIVES(cuStreamCreate, size_t, 8) GIVES(cuModuleLoadData, size_t, 8)
GIVES(cuEventElapsedTime, float, 0.001f) GIVES(cuStreamCreateWithPriority, size_t, 16)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = allocated > 0; return 0; }
int cuDeviceGetUuid(char *uuid) { memset(uuid, card, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid) { memset(uuid, card, 16); uuid[15] += slice; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Scripted"); return 0; }
int cuDeviceGetPCIBusId(char *id) { sprintf(id, "0000:%02x:00.0", card); return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = capacity - allocated; *total = capacity; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = which == 16 ? 12 : which == 103 && shares; return 0; }
int cuMemHostGetDevicePointer_v2(void **on_gpu, void *address) { *on_gpu = address; return 0; }
int cuMemcpyAsync(void *to, void *from, size_t len) { drain(); memcpy(to, from, len); return 0; }
int cuMemsetD8Async(void *to, char byte, size_t len) { drain(); memset(to, byte, len); return 0; }
int cuStreamIsCapturing(size_t stream, int *status) { *status = is_capturing(); return 0; }
int cuStreamQuery(void) { return busy || !queue_has_passed(queue_end()) ? 600 : 0; }
int cuStreamSynchronize(void) { while (cuStreamQuery()) usleep(100); return 0; }

// An event holds the stream that it was last recorded on, and the end of the queue then.
int cuEventCreate(size_t **event) { *event = calloc(2, sizeof(size_t)); return 0; }
int cuEventQuery(size_t *event) { return busy || !queue_has_passed(event[1]) ? 600 : 0; }
int cuStreamWaitEvent(size_t stream, size_t *event) { QUEUED("%zu follows %zu;", stream, *event); return 0; }

int cuEventRecord(size_t *event, size_t stream) {
    event[0] = stream, event[1] = queue_end();
    while (awaits_abort && launched && !aborted) usleep(100);
    launched = 0;
    return 0;
}

int cuMemAlloc_v2(char **address, size_t len) {
    for (int i = 0; i < 256 && len <= capacity - allocated; i++)
        if (!blocks[i].start) {
            *address = blocks[i].start = aligned_alloc(256, blocks[i].len = len);
            allocated += len;
            return 0;
        }
    return 2;
}

int cuMemFree_v2(char *address) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start == address) allocated -= blocks[i].len, blocks[i].start = 0;
    free(address);
    return 0;
}

// A shared allocation is a memfd. Its handle is the descriptor, negated where it is a peer's.
int cuMemCreate(long *handle, size_t len) { return ftruncate(*handle = memfd_create("gpu", 0), len); }
int cuMemExportToShareableHandle(int *fd, long handle) { *fd = dup(handle); return 0; }
int cuMemImportFromShareableHandle(long *handle, int fd) { return imports == REFUSED ? 101 : (*handle = -dup(fd), 0); }
static int retained[1 << 16];
int cuMemRelease(long handle) {
    return __sync_fetch_and_sub(&retained[labs(handle)], 1) ? 0 : (retained[labs(handle)] = 0, close(labs(handle)));
}
int cuMemAddressReserve(void **at, size_t len) { *at = mmap(0, len, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); return 0; }

int cuMemMap(char *at, size_t len, size_t offset, long handle) {
    size_t reached = handle > 0 || imports == MAPPED ? len : imports == GARBLED ? len / 2 : 0;
    mprotect(at, len, PROT_READ | PROT_WRITE);
    mmap(at, reached, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, labs(handle), 0);
    for (int i = 0; i < 256; i++)
        if (__sync_bool_compare_and_swap(&blocks[i].start, 0, at)) return blocks[i].handle = handle, __sync_fetch_and_add(&allocated, blocks[i].len = len), 0;
    return 2;
}

int cuMemUnmap(char *at, size_t len) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start == at) __sync_fetch_and_sub(&allocated, len), blocks[i].handle = 0, blocks[i].start = 0;
    return munmap(at, len);
}

static int block_at(char *address) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start && address >= blocks[i].start && address < blocks[i].start + blocks[i].len) return i;
    return -1;
}

int cuMemRetainAllocationHandle(long *handle, char *address) {
    int i = block_at(address);
    return i < 0 || !(*handle = blocks[i].handle) ? 1 : (__sync_fetch_and_add(&retained[labs(*handle)], 1), 0);
}

int cuMemGetAddressRange_v2(char **start, size_t *len, char *address) {
    int i = block_at(address);
    return i < 0 ? 500 : (*start = blocks[i].start, *len = blocks[i].len, 0);
}

int cuPointerGetAttributes(unsigned count, int *asked, unsigned **values, char *address) {
    if (block_at(address) >= 0) *values[0] = 2;
    return 0;
}

int cuModuleGetFunction(char **function, size_t module, char *name) { *function = name; return 0; }

int cuLaunchKernel(char *name, int x, int y, int z, int bx, int by, int bz, int shared, size_t stream, void **job) {
    // Only the sum of int32.
    struct { int *to, *from; size_t count; int blocks, scalar, reduction; } *fold = *job;
    if (!strcmp(name, "reduce_blocks") && fold->scalar == 5 && !fold->reduction) {
        for (size_t i = 0; i < fold->count * fold->blocks; i++) fold->to[i % fold->count] = fold->from[i] + (i < fold->count ? 0 : fold->to[i % fold->count]);
        return 0;
    }
    if (strcmp(name, "copy_pieces")) return launch_kernel(name, x, *job);
    struct { struct { void *to, *from; size_t len, tile; } pieces[64]; int count; } *batch = *job;
    for (int i = 0; i < batch->count; i++) memcpy(batch->pieces[i].to, batch->pieces[i].from, batch->pieces[i].len);
    return 0;
}

// NCCL's ranks meet in the folder SCRIPTED_FOLDER, and each message is a file there.
typedef struct { char text[128]; } Id;
typedef struct { Id id; int rank, size, sent[8], received[8]; } Comm;
static struct { void *to; size_t len; int peer; Comm *comm; } receives[8];
static int pending;

static char *file(Comm *comm, int from, int to, int number) {
    static __thread char path[512];
    snprintf(path, sizeof path, "%s/%s-%d-%d-%d", getenv("SCRIPTED_FOLDER"), comm->id.text, from, to, number);
    return path;
}

static void post(char *path, void *bytes, size_t len) {
    char draft[520];
    snprintf(draft, sizeof draft, "%s.new", path);
    FILE *out = fopen(draft, "w");
    fwrite(bytes, 1, len, out);
    fclose(out);
    rename(draft, path);
}

SUCCEEDS(ncclGroupStart) SUCCEEDS(ncclCommFinalize) GIVES(ncclGetVersion, int, 23007)
UNSUPPORTED(ncclBroadcast) UNSUPPORTED(ncclAllGather) UNSUPPORTED(ncclReduceScatter)
const char *ncclGetErrorString(void) { return "unhandled system error"; }
const char *ncclGetLastError(void) { return "the script says so"; }
int ncclGetUniqueId(Id *id) { static int made; sprintf(id->text, "%d.%d", getpid(), made++); return 0; }
int ncclCommDestroy(Comm *comm) { __sync_fetch_and_sub(&live_communicators, 1); return 0; }
int ncclCommAbort(Comm *comm) { aborted = 1; usleep(50000); return ncclCommDestroy(comm); }

int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank) {
    *comm = malloc(sizeof(Comm));
    **comm = (Comm){.id = id, .rank = rank, .size = size};
    __sync_fetch_and_add(&live_communicators, 1);
    if (!fails_to_start) post(file(*comm, rank, rank, -1), "", 0);
    return 7;
}

// Like the real one, it goes on waiting for a rank that has failed.
int ncclCommGetAsyncError(Comm *comm, int *state) {
    *state = slow_launch && launched ? 7 : 0;
    for (int rank = 0; rank < comm->size; rank++)
        if (access(file(comm, rank, rank, -1), F_OK)) *state = fails_to_start ? 2 : 7;
    return 0;
}

int ncclSend(void *from, size_t len, int type, int peer, Comm *comm) {
    post(file(comm, comm->rank, peer, comm->sent[peer]++), from, len);
    return 0;
}

int ncclRecv(void *to, size_t len, int type, int peer, Comm *comm) {
    receives[pending++] = (typeof(*receives)){to, len, peer, comm};
    return 0;
}

int ncclGroupEnd(void) {
    launches += launched = pending > 0;
    while (pending) {
        typeof(*receives) next = receives[--pending];
        char *path = file(next.comm, next.peer, next.comm->rank, next.comm->received[next.peer]++);
        FILE *in;
        while (!(in = fopen(path, "r"))) usleep(100);
        if (fread(next.to, 1, next.len, in) != next.len) return 3;
        fclose(in);
    }
    return 0;
}

// Sums of int32 only.
int ncclAllReduce(int *from, int *to, size_t count, int type, int op, Comm *comm, size_t stream) {
    QUEUED("all_reduce on %zu;", stream);
    int *all = malloc(comm->size * count * 4);
    for (int peer = 0; peer < comm->size; peer++) {
        ncclSend(from, count * 4, 1, peer, comm);
        ncclRecv(all + peer * count, count * 4, 1, peer, comm);
    }
    int code = type == 2 && op == 0 ? ncclGroupEnd() : 4;
    memset(to, 0, count * 4);
    for (size_t i = 0; i < comm->size * count; i++) to[i % count] += all[i];
    free(all);
    return code;
}
