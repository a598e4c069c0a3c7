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
