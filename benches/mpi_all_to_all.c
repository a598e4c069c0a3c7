// Open MPI's side of the comparison, by the method of `crossdock bench`. Prints "BYTES MEDIAN_US" for each size.
// usage: mpi_all_to_all MODE DEVICE TOUCH SECONDS < one line for each size: the size*size matrix of 8-byte words
// MODE: v (MPI_Alltoallv), counts (MPI_Alltoall of the counts first), or copy (a bare copy of the input)
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int on_gpu;
static int (*gpu_allocate)(void **, size_t), (*gpu_free)(void *), (*gpu_copy)(void *, const void *, size_t);
static int (*gpu_fill)(void *, unsigned char, size_t, void *), (*gpu_wait)(void);

static void need(int ok, const char *what) {
    if (!ok) fprintf(stderr, "mpi_all_to_all: %s failed\n", what), MPI_Abort(MPI_COMM_WORLD, 1);
}

// Through dlopen, so that this builds without a CUDA toolkit.
static void start_gpu(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    need(driver != NULL, "loading the CUDA driver");
    need(((int (*)(unsigned))dlsym(driver, "cuInit"))(0) == 0, "cuInit");
    need(((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0) == 0, "making a context");
    ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
    gpu_allocate = dlsym(driver, "cuMemAlloc_v2"), gpu_free = dlsym(driver, "cuMemFree_v2");
    gpu_copy = dlsym(driver, "cuMemcpy"), gpu_fill = dlsym(driver, "cuMemsetD8Async");
    gpu_wait = dlsym(driver, "cuCtxSynchronize");
}

static uint64_t word(int source, int target, int round, size_t index) {
    return (source * 4099 + target) * 1000003ull + round + index * 0x9e3779b97f4a7c15ull;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void measure(const int *matrix, int me, int size, const char *mode, int touch, double seconds) {
    int sent[size], received[size], send_at[size], receive_at[size], more = 1, copies = !strcmp(mode, "copy");
    int tells_counts = !strcmp(mode, "counts");
    size_t in_words = 0, out_words = 0, count = 0, most = 1 << 20;
    for (int peer = 0; peer < size; peer++) {
        send_at[peer] = in_words, in_words += sent[peer] = matrix[me * size + peer];
        receive_at[peer] = out_words, out_words += received[peer] = copies ? sent[peer] : matrix[peer * size + me];
    }
    uint64_t *host_in = malloc(in_words * 8), *host_out = malloc(out_words * 8 + 8);
    void *in = host_in, *out = host_out, *scratch = NULL;
    if (on_gpu) need(!gpu_allocate(&in, in_words * 8) && !gpu_allocate(&out, out_words * 8 + 8) && !gpu_allocate(&scratch, 4096), "cuMemAlloc");
    size_t run = (32 << 20) / (in_words * 8);
    run = touch && !on_gpu ? 1 : run < 5 ? 5 : run > 200 ? 200 : run;
    double *samples = malloc(most * sizeof(double)), started = 0;
    for (int round = 0; more; round++) {
        for (int peer = 0; peer < size; peer++)
            for (int i = 0; i < sent[peer]; i++) host_in[send_at[peer] + i] = word(me, peer, round, i);
        if (on_gpu) gpu_copy(in, host_in, in_words * 8), gpu_wait();
        MPI_Barrier(MPI_COMM_WORLD);
        for (size_t call = 0; call < run + !round; call++) {
            double start = MPI_Wtime();
            // MPI knows no streams, so its caller must wait for the kernel.
            if (on_gpu && touch) gpu_fill(scratch, 1, 4096, NULL), gpu_wait();
            if (tells_counts) MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
            if (!copies) MPI_Alltoallv(in, sent, send_at, MPI_UINT64_T, out, received, receive_at, MPI_UINT64_T, MPI_COMM_WORLD);
            else if (on_gpu) gpu_copy(out, in, in_words * 8), gpu_wait();
            else memcpy(out, in, in_words * 8);
            if (round && count < most) samples[count++] = MPI_Wtime() - start;
        }
        if (!round) started = MPI_Wtime();
        if (on_gpu) gpu_copy(host_out, out, out_words * 8);
        uint64_t wrong = 0;
        for (int peer = 0; peer < size; peer++)
            for (int i = 0; i < received[peer]; i++) wrong |= host_out[receive_at[peer] + i] ^ word(copies ? me : peer, copies ? peer : me, round, i);
        need(!wrong, "the check of the output");
        more = count < 10 || MPI_Wtime() - started < seconds;
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    qsort(samples, count, sizeof(double), by_value);
    double median = samples[(count - 1) / 2];
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (me == 0) printf("%zu %f\n", in_words * 8, median * 1e6);
    if (on_gpu) gpu_free(in), gpu_free(out), gpu_free(scratch);
    free(host_in), free(host_out), free(samples);
}

int main(int argc, char **argv) {
    int me, size;
    if (argc != 5) return 2;
    if ((on_gpu = !strcmp(argv[2], "cuda"))) start_gpu();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int *matrix = malloc(size * size * sizeof(int)), read = 1;;) {
        for (int i = 0; me == 0 && read && i < size * size; i++) read = scanf("%d", &matrix[i]) == 1;
        MPI_Bcast(&read, 1, MPI_INT, 0, MPI_COMM_WORLD);
        if (!read) return MPI_Finalize();
        MPI_Bcast(matrix, size * size, MPI_INT, 0, MPI_COMM_WORLD);
        measure(matrix, me, size, argv[1], atoi(argv[3]), atof(argv[4]));
    }
}
