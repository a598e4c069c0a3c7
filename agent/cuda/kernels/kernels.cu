// Crossdock's kernels. `cargo xtask kernels` compiles them to kernels.ptx, so that a build needs no toolkit.

typedef unsigned long long u64;

// These three are repeated in src/kernels.rs.
constexpr unsigned THREADS = 256;
constexpr u64 TILE = THREADS * 16 * 4;
constexpr int PIECES = 64;

struct Piece {
    char* to;
    const char* from;
    u64 len;
    u64 first_tile;
};

struct Batch {
    Piece pieces[PIECES];
    int count;
};

// Sixteen bytes from an address that is aligned only for T.
template <typename T>
__device__ uint4 gather(const char* from) {
    union {
        uint4 whole;
        T parts[16 / sizeof(T)];
    } value;
#pragma unroll
    for (unsigned i = 0; i < 16 / sizeof(T); ++i) value.parts[i] = reinterpret_cast<const T*>(from)[i];
    return value.whole;
}

// All loads come before the stores, so that four are in flight for each thread.
template <typename T>
__device__ void copy_tile(uint4* to, const char* from, unsigned words) {
    uint4 values[4];
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
        unsigned word = i * THREADS + threadIdx.x;
        if (word < words) values[i] = gather<T>(from + word * 16);
    }
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
        unsigned word = i * THREADS + threadIdx.x;
        if (word < words) to[word] = values[i];
    }
}

// Copies every piece in one launch, a tile to a block. Stores are always 16 aligned bytes; a piece's
// first block also copies its ragged ends.
extern "C" __global__ void __launch_bounds__(THREADS) copy_pieces(const __grid_constant__ Batch batch) {
    int index = 0;
    for (int step = PIECES / 2; step > 0; step /= 2) {
        if (index + step < batch.count && batch.pieces[index + step].first_tile <= blockIdx.x) index += step;
    }
    const Piece piece = batch.pieces[index];
    const u64 tile = blockIdx.x - piece.first_tile;
    const u64 head = min(piece.len, -reinterpret_cast<u64>(piece.to) & 15);
    const u64 body = (piece.len - head) & ~15ull;
    if (tile == 0) {
        if (threadIdx.x < head) piece.to[threadIdx.x] = piece.from[threadIdx.x];
        const u64 tail = head + body + threadIdx.x;
        if (tail < piece.len) piece.to[tail] = piece.from[tail];
    }
    if (tile * TILE >= body) return;
    const unsigned words = min(body - tile * TILE, TILE) / 16;
    uint4* to = reinterpret_cast<uint4*>(piece.to + head + tile * TILE);
    const char* from = piece.from + head + tile * TILE;
    const u64 address = reinterpret_cast<u64>(from);
    if (address % 16 == 0) copy_tile<uint4>(to, from, words);
    else if (address % 4 == 0) copy_tile<unsigned>(to, from, words);
    else if (address % 2 == 0) copy_tile<unsigned short>(to, from, words);
    else copy_tile<unsigned char>(to, from, words);
}

// The reductions, in the order of the Rust enum.
enum Reduction { SUM, PROD, MIN, MAX, AVG };

struct Reduce {
    void* to;
    const void* from;
    u64 count;
    int blocks;
    int scalar;
    int reduction;
};

// Each type says how it is stored and in what it is accumulated. All of it matches the host's code.
template <typename T>
struct Plain {
    typedef T Stored;
    typedef T Value;
    static __device__ T load(T stored) { return stored; }
    static __device__ T store(T value) { return value; }
    static __device__ T add(T a, T b) { return a + b; }
    static __device__ T multiply(T a, T b) { return a * b; }
    static __device__ T divide(T a, int n) { return a / static_cast<T>(n); }
};

// Integers wrap, which only unsigned arithmetic is defined to do.
template <typename T, typename Wide>
struct Integer : Plain<T> {
    static __device__ T add(T a, T b) { return static_cast<u64>(a) + static_cast<u64>(b); }
    static __device__ T multiply(T a, T b) { return static_cast<u64>(a) * static_cast<u64>(b); }
    static __device__ T divide(T a, int n) { return static_cast<Wide>(a) / n; }
};

struct Bool : Plain<unsigned char> {
    static __device__ Value load(Stored stored) { return stored != 0; }
    static __device__ Value add(Value a, Value b) { return a | b; }
};

struct Half : Plain<float> {
    typedef unsigned short Stored;
    static __device__ float load(Stored stored) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
        return value;
    }
    static __device__ Stored store(float value) {
        Stored stored;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
        return stored;
    }
};

struct BFloat : Plain<float> {
    typedef unsigned short Stored;
    static __device__ float load(Stored stored) { return __uint_as_float(static_cast<unsigned>(stored) << 16); }
    static __device__ Stored store(float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

template <typename Type>
__device__ void reduce_as(const Reduce& job, u64 index) {
    const auto* from = static_cast<const typename Type::Stored*>(job.from) + index;
    typename Type::Value sum = Type::load(*from);
#pragma unroll 1
    for (int block = 1; block < job.blocks; ++block) {
        const typename Type::Value next = Type::load(from[block * job.count]);
        switch (job.reduction) {
            case PROD: sum = Type::multiply(sum, next); break;
            case MIN: sum = next < sum || next != next ? next : sum; break;
            case MAX: sum = next > sum || next != next ? next : sum; break;
            default: sum = Type::add(sum, next);
        }
    }
    static_cast<typename Type::Stored*>(job.to)[index] = Type::store(job.reduction == AVG ? Type::divide(sum, job.blocks) : sum);
}

// Folds consecutive blocks of `count` scalars in order, so that every run gives the same bits.
extern "C" __global__ void __launch_bounds__(THREADS) reduce_blocks(const __grid_constant__ Reduce job) {
    for (u64 index = static_cast<u64>(blockIdx.x) * THREADS + threadIdx.x; index < job.count; index += static_cast<u64>(gridDim.x) * THREADS) {
        switch (job.scalar) {
            case 0: reduce_as<Bool>(job, index); break;
            case 1: reduce_as<Integer<signed char, int>>(job, index); break;
            case 2: reduce_as<Integer<unsigned char, int>>(job, index); break;
            case 3: reduce_as<Integer<short, int>>(job, index); break;
            case 4: reduce_as<Integer<unsigned short, int>>(job, index); break;
            case 5: reduce_as<Integer<int, int>>(job, index); break;
            case 6: reduce_as<Integer<unsigned, unsigned>>(job, index); break;
            case 7: reduce_as<Integer<long long, long long>>(job, index); break;
            case 8: reduce_as<Integer<u64, u64>>(job, index); break;
            case 9: reduce_as<Half>(job, index); break;
            case 10: reduce_as<BFloat>(job, index); break;
            case 11: reduce_as<Plain<float>>(job, index); break;
            default: reduce_as<Plain<double>>(job, index);
        }
    }
}
