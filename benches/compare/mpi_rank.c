// Open MPI's side of the comparison, by the method of `crossdock bench`. Prints "median_us TIME" for each job.
// usage: mpi_rank DEVICE SECONDS < a line for each job: MODE TOUCH and the size*size matrix of 8-byte words
// MODE: v (MPI_Alltoallv), counts (MPI_Alltoall of the counts first), or copy (a bare copy of the input).
// On a GPU one rank makes the bare copies of all, since that is the fastest way.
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
    size_t times = copies && me == 0 ? size : 1;
    if (on_gpu) need(!gpu_allocate(&in, in_words * 8 * times) && !gpu_allocate(&out, out_words * 8 * times + 8) && !gpu_allocate(&scratch, 4096), "cuMemAlloc");
    size_t run = (32 << 20) / (in_words * 8);
    run = run < 5 ? 5 : run > 200 ? 200 : run;
    double *samples = malloc(most * sizeof(double)), started = 0;
    for (int round = 0; more; round++) {
        for (int peer = 0; peer < size; peer++)
            for (int i = 0; i < sent[peer]; i++) host_in[send_at[peer] + i] = word(me, peer, round, i);
        if (on_gpu) gpu_copy(in, host_in, in_words * 8), gpu_wait();
        MPI_Barrier(MPI_COMM_WORLD);
        for (size_t call = 0; call < (round ? run : 2); call++) {
            double start = MPI_Wtime();
            // MPI knows no streams, so its caller must wait for the kernel.
            if (on_gpu && touch) gpu_fill(scratch, 1, 4096, NULL), gpu_wait();
            if (on_gpu && touch && copies) MPI_Barrier(MPI_COMM_WORLD);
            if (!on_gpu && touch)
                for (volatile uint64_t *line = host_in; line < host_in + in_words; line += 8) *line = *line;
            if (tells_counts) MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
            if (!copies) MPI_Alltoallv(in, sent, send_at, MPI_UINT64_T, out, received, receive_at, MPI_UINT64_T, MPI_COMM_WORLD);
            else if (!on_gpu) memcpy(out, in, in_words * 8);
            else if (me == 0) gpu_copy(out, in, in_words * 8 * size), gpu_wait();
            if (!on_gpu && touch)
                for (volatile uint64_t *line = host_out; line < host_out + out_words; line += 8) (void)*line;
            if (on_gpu && touch && copies) MPI_Barrier(MPI_COMM_WORLD);
            if (round && count < most) samples[count++] = MPI_Wtime() - start;
        }
        if (!round) started = MPI_Wtime();
        MPI_Barrier(MPI_COMM_WORLD);
        if (on_gpu) gpu_copy(host_out, out, out_words * 8);
        uint64_t wrong = 0;
        for (int peer = 0; peer < size; peer++)
            for (int i = 0; i < received[peer]; i++) wrong |= host_out[receive_at[peer] + i] ^ word(copies ? me : peer, copies ? peer : me, round, i);
        need(!wrong || (on_gpu && copies && me > 0), "the check of the output");
        more = count < 5 || MPI_Wtime() - started < seconds;
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    qsort(samples, count, sizeof(double), by_value);
    double median = samples[(count - 1) / 2];
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (me == 0) printf("median_us %f\n", median * 1e6);
    if (on_gpu) gpu_free(in), gpu_free(out), gpu_free(scratch);
    free(host_in), free(host_out), free(samples);
}

int main(int argc, char **argv) {
    int me, size;
    if (argc != 3) return 2;
    if ((on_gpu = !strcmp(argv[1], "cuda"))) start_gpu();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int *matrix = malloc(size * size * sizeof(int));;) {
        struct { char mode[8]; int touch, read; } job = {0};
        job.read = me == 0 && scanf("%7s %d", job.mode, &job.touch) == 2;
        for (int i = 0; job.read && i < size * size; i++) job.read = scanf("%d", &matrix[i]) == 1;
        MPI_Bcast(&job, sizeof job, MPI_BYTE, 0, MPI_COMM_WORLD);
        if (!job.read) return MPI_Finalize();
        MPI_Bcast(matrix, size * size, MPI_INT, 0, MPI_COMM_WORLD);
        measure(matrix, me, size, job.mode, job.touch, atof(argv[2]));
    }
}
