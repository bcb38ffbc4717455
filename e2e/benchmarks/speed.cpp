// Times Tranche, through its C ABI, beside RMM's resources. Prints nanoseconds for each call.
//
// A fixed number of blocks is live. A random one is freed, and replaced by one of a uniformly random
// size. The allocators take turns, a round each, on the same sequence.
//
// Usage: speed LIBRARY early|late      (whether it is loaded before or after CUDA starts)

#include <dlfcn.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <functional>
#include <random>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <string>
#include <thread>
#include <vector>

#include "tranche.h"

constexpr size_t MIB = 1 << 20, GIB = 1 << 30;
constexpr int ROUNDS = 9, WARM_UP = 3, CALLS = 10000;

struct Mix {
    int threads, live;
    size_t largest;
    bool default_stream;
};

struct Tranche {
    decltype(&tranche_alloc) alloc;
    decltype(&tranche_free) free;

    void *allocate(cuda::stream_ref stream, size_t size, size_t) {
        void *block;
        if (alloc(&block, size, 0, stream.get())) throw std::bad_alloc();
        return block;
    }
    void deallocate(cuda::stream_ref stream, void *block, size_t, size_t) {
        if (free(block, stream.get())) std::abort();
    }
};

// One allocator's live blocks on one stream.
template <class Resource>
struct Worker {
    Resource &resource;
    cuda::stream_ref stream;
    Mix mix;
    std::mt19937_64 random;
    std::vector<std::pair<void *, size_t>> blocks{};
    std::vector<std::pair<size_t, size_t>> steps{};

    void prepare() {
        while (blocks.size() < size_t(mix.live)) {
            size_t size = 1 + random() % mix.largest;
            blocks.emplace_back(resource.allocate(stream, size, 256), size);
        }
        steps.resize(CALLS / 2);
        for (auto &step : steps) step = {random() % mix.live, 1 + random() % mix.largest};
    }
    void run() {
        for (auto [index, size] : steps) {
            resource.deallocate(stream, blocks[index].first, blocks[index].second, 256);
            blocks[index] = {resource.allocate(stream, size, 256), size};
        }
    }
    ~Worker() {
        for (auto [block, size] : blocks) resource.deallocate(stream, block, size, 256);
    }
};

// Gives a function that runs a round, and says how long the slowest thread took for each call.
template <class Resource>
std::function<double()> rounds(Resource &resource, Mix mix, const std::vector<cudaStream_t> &streams) {
    std::vector<std::shared_ptr<Worker<Resource>>> workers;
    for (int t = 0; t < mix.threads; t++) {
        cuda::stream_ref stream{mix.default_stream ? cudaStream_t{} : streams[t]};
        workers.emplace_back(new Worker<Resource>{resource, stream, mix, std::mt19937_64(t)});
    }
    return [=] {
        std::barrier start(mix.threads);
        std::vector<double> times(mix.threads);
        auto work = [&](int t) {
            cudaSetDevice(0);
            workers[t]->prepare();
            start.arrive_and_wait();
            auto before = std::chrono::steady_clock::now();
            workers[t]->run();
            times[t] = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - before).count();
        };
        {
            std::vector<std::jthread> others;
            for (int t = 1; t < mix.threads; t++) others.emplace_back(work, t);
            work(0);
        }
        return *std::max_element(times.begin(), times.end()) / CALLS;
    };
}

int main(int count, char **arguments) {
    auto load = [&] { return dlopen(arguments[1], RTLD_NOW); };
    bool early = std::string(arguments[2]) == "early";
    if (early) load();
    std::vector<cudaStream_t> streams(8);
    for (auto &stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    Tranche tranche{(decltype(&tranche_alloc))dlsym(load(), "tranche_alloc"),
                    (decltype(&tranche_free))dlsym(load(), "tranche_free")};
    auto shrink = (decltype(&tranche_shrink))dlsym(load(), "tranche_shrink");

    for (Mix mix : {Mix{1, 1, MIB}, {1, 1000, MIB}, {1, 10000, MIB}, {1, 200, 64 * MIB}, {1, 1, MIB, true},
                    {1, 1000, MIB, true}, {8, 1, MIB}, {8, 1000, MIB}, {8, 25, 64 * MIB}}) {
        if (!early && mix.live > 1000) break;
        rmm::mr::cuda_memory_resource plain;
        rmm::mr::pool_memory_resource pool(plain, 12 * GIB), under_bins(plain, 14 * GIB);
        rmm::mr::arena_memory_resource arena(plain, 20 * GIB);
        rmm::mr::binning_memory_resource binning(under_bins, 18, 22);
        rmm::mr::cuda_async_memory_resource async;
        std::function<double()> all[] = {rounds(tranche, mix, streams), rounds(pool, mix, streams),
                                         rounds(arena, mix, streams), rounds(binning, mix, streams),
                                         rounds(async, mix, streams)};
        std::vector<double> times[5];
        for (int round = -WARM_UP; round < ROUNDS; round++)
            for (int i = 0; i < 5; i++)
                if (double time = all[i](); round >= 0) times[i].push_back(time);
        printf("%d %d %zu %d", mix.threads, mix.live, mix.largest / MIB, mix.default_stream);
        for (auto &each : times) {
            std::sort(each.begin(), each.end());
            printf(" %f", each[ROUNDS / 2]);
        }
        puts("");
        all[0] = nullptr;
        shrink(0);
    }
}
