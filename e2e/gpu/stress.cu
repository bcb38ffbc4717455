// Threads write patterns into blocks with kernels and check them later, with no waiting, while
// another shrinks and defragments the pool. Blocks move between streams, and streams are replaced.
// Usage: stress SECONDS

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "tranche.h"

#define MUST(call) \
    if (int status = (call)) fprintf(stderr, "%s gave %d: %s\n", #call, status, tranche_last_error()), _Exit(1)

__device__ unsigned long long wrong_words;

__global__ void write(unsigned *block, size_t words, unsigned seed) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
        block[i] = seed + i;
}

// It dawdles, so that a block that is reused early is written to before it is read.
__global__ void check(const unsigned *block, size_t words, unsigned seed, long long delay) {
    for (long long start = clock64(); clock64() - start < delay;) {}
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
        if (block[i] != unsigned(seed + i)) atomicAdd(&wrong_words, 1);
}

struct Block {
    unsigned *start;
    size_t words;
    unsigned seed;
    cudaEvent_t written;
};

std::atomic<bool> stop;
std::atomic<long> checked, refused, tidied;
std::mutex table_lock;
std::vector<Block> table;

void work(int number, bool careless) {
    std::mt19937_64 random(number);
    cudaStream_t stream = number == 0 ? cudaStreamLegacy : number == 1 ? cudaStreamPerThread : nullptr, side;
    MUST(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    for (long step = 0; !stop; step++) {
        if (number > 1 && step % 200 == 0) {
            if (stream) MUST(cudaStreamDestroy(stream));
            MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        }
        Block block{nullptr, 1 + random() % (size_t(64) << random() % 20), unsigned(random())};
        int taken = tranche_alloc((void **)&block.start, 4 * block.words, 0, stream);
        MUST(taken == TRANCHE_OUT_OF_MEMORY ? 0 : taken);
        if (block.start) {
            write<<<8, 512, 0, stream>>>(block.start, block.words, block.seed);
            MUST(cudaEventCreateWithFlags(&block.written, cudaEventDisableTiming));
            MUST(cudaEventRecord(block.written, stream));
        } else {
            refused++;
        }
        {
            // Whichever thread draws it next checks and frees it.
            std::lock_guard guard(table_lock);
            std::swap(block, table[random() % table.size()]);
        }
        if (!block.start) continue;
        cudaStream_t reader = careless || random() % 8 == 0 ? side : stream;
        for (cudaStream_t each : {reader, stream}) MUST(cudaStreamWaitEvent(each, block.written));
        MUST(cudaEventDestroy(block.written));
        check<<<8, 512, 0, reader>>>(block.start, block.words, block.seed, random() % 200000);
        if (reader != stream && !careless) MUST(tranche_record_stream(block.start, reader));
        MUST(tranche_free(block.start, stream));
        checked++;
    }
}

unsigned long long run(double seconds, bool careless) {
    table.assign(100, {});
    stop = false;
    std::vector<std::thread> threads;
    for (int number = 0; number < 8; number++) threads.emplace_back(work, number, careless);
    auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    while (std::chrono::steady_clock::now() < end) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        if (!careless) MUST(tidied++ % 2 ? tranche_shrink(0) : tranche_defragment(0));
    }
    stop = true;
    for (auto &thread : threads) thread.join();
    MUST(cudaDeviceSynchronize());
    for (Block block : table) MUST(tranche_free(block.start, TRANCHE_ANY_STREAM));
    unsigned long long wrong;
    MUST(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
    return wrong;
}

int main(int, char **arguments) {
    MUST(tranche_set_limit(0, size_t(900) << 20));
    unsigned long long wrong = run(atof(arguments[1]), false);
    uint64_t held;
    MUST(tranche_shrink(0));
    MUST(tranche_get(&held, 0, TRANCHE_HELD));
    printf("%ld blocks checked, %ld refused, %ld shrinks and defragments; %llu wrong words, %lu bytes left\n",
           checked.load(), refused.load(), tidied.load(), wrong, held);
    if (wrong || held) return 1;
    if (getenv("TRANCHE_BACKEND")) return 0;
    // The same with a user's mistake in it, which shows that an early reuse would have been seen.
    // Nothing may be unmapped meanwhile, or the mistake would be a fault.
    MUST(tranche_set_limit(0, SIZE_MAX));
    std::vector<void *> blocks(400);
    for (auto &block : blocks) MUST(tranche_alloc(&block, 30 << 20, 0, TRANCHE_ANY_STREAM));
    for (auto block : blocks) MUST(tranche_free(block, TRANCHE_ANY_STREAM));
    wrong = run(1, true);
    printf("with a stream left unrecorded on purpose: %llu wrong words\n", wrong);
    return !wrong;
}
