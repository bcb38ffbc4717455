/* Tranche's pool of GPU memory. Link with -ltranche; docs/allocator.md says more.
 *
 * Each function is thread-safe and returns TRANCHE_OK, or else another tranche_status with a message
 * in tranche_last_error(). Devices are numbered as CUDA numbers them. */

#ifndef TRANCHE_H
#define TRANCHE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The same types as cuda.h has, and as cudaStream_t and cudaMemPool_t. */
typedef struct CUstream_st *CUstream;
typedef struct CUmemPoolHandle_st *CUmemoryPool;

enum tranche_status {
    TRANCHE_OK = 0,
    TRANCHE_INVALID = 1,
    TRANCHE_OUT_OF_MEMORY = 2,
    TRANCHE_NO_DRIVER = 3,
    TRANCHE_NOT_A_BLOCK = 4, /* freed already, or not from the pool; nothing was changed */
    TRANCHE_UNSUPPORTED = 5,
    TRANCHE_CUDA_ERROR = 6,
    TRANCHE_INTERNAL_ERROR = 7
};

/* The calling thread's last message, valid until its next error. Never null. */
const char *tranche_last_error(void);

/* ---- Blocks ---- */

/* For a block that can be used on every stream at once, or that any of them may still be using. */
#define TRANCHE_ANY_STREAM ((CUstream)-1)

/* Takes a block for the work that `stream` is given from now on. Another stream must first wait for
 * this point in that one. It is aligned to 256 bytes. A size of 0 gives null. */
int tranche_alloc(void **out, size_t size, int device, CUstream stream);

/* The same, aligned to a power of two up to 1 GiB. */
int tranche_alloc_aligned(void **out, size_t size, size_t alignment, int device, CUstream stream);

/* Frees a block once `stream` has done the work that it has so far. Null is ignored. */
int tranche_free(void *block, CUstream stream);

/* Says that `stream` uses a block too, so that freeing it waits for that stream as well. */
int tranche_record_stream(void *block, CUstream stream);

/* Where null is each thread's own default stream, it is so for these functions too. */
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(__CUDA_API_PER_THREAD_DEFAULT_STREAM)
static inline CUstream tranche_stream_(CUstream stream) { return stream ? stream : (CUstream)2; }
#define tranche_alloc(o, n, d, s) tranche_alloc(o, n, d, tranche_stream_(s))
#define tranche_alloc_aligned(o, n, a, d, s) tranche_alloc_aligned(o, n, a, d, tranche_stream_(s))
#define tranche_free(b, s) tranche_free(b, tranche_stream_(s))
#define tranche_record_stream(b, s) tranche_record_stream(b, tranche_stream_(s))
#endif

/* A handle for code that takes one of CUDA's pools. What cudaMallocFromPoolAsync takes from it in
 * this process comes from Tranche's, and cudaFreeAsync gives it back. Do not destroy it. */
int tranche_cuda_pool(CUmemoryPool *out, int device);

/* ---- Controls. Each takes a device, or this: ---- */

#define TRANCHE_ALL_DEVICES (-1)

/* Waits for streams to finish with what they have freed, and gives back each wholly free page. */
int tranche_shrink(int device);

/* The same, but keeps the pages, side by side. Allocation does this itself before it fails. */
int tranche_defragment(int device);

/* The most that the pool's blocks can add up to; SIZE_MAX lifts it. Live blocks are left alone. */
int tranche_set_limit(int device, size_t bytes);

/* The same, as a fraction from 0 to 1 of the pod's limit, or else of the card. */
int tranche_set_limit_fraction(int device, double fraction);

/* What the pool leaves free, for libraries that do not use it. */
int tranche_set_headroom(int device, size_t bytes);

/* Starts the peak figures again from the present ones. */
int tranche_reset_peaks(int device);

enum tranche_backend {
    TRANCHE_BACKEND_VIRTUAL = 0,      /* Tranche's own pool */
    TRANCHE_BACKEND_DEFAULT_POOL = 1, /* CUDA's stream-ordered pools: the device's default, */
    TRANCHE_BACKEND_CURRENT_POOL = 2, /* its current one at the first allocation, */
    TRANCHE_BACKEND_NEW_POOL = 3,     /* a new one, */
    TRANCHE_BACKEND_GIVEN_POOL = 4,   /* or `pool`, which must outlive every use of the device */
    TRANCHE_BACKEND_PLAIN = 5         /* cuMemAlloc and cuMemFree */
};

/* Chooses where blocks come from. Call it before the device's first allocation. */
int tranche_set_backend(int device, enum tranche_backend backend, CUmemoryPool pool);

/* With 0, contexts start with no stack reserve. Call it before any has started. That is unsafe for
 * kernels whose stack the compiler cannot size: those with recursion, alloca or indirect calls. */
int tranche_set_stack_reserve(int keep);

/* ---- Figures ---- */

enum tranche_figure {
    TRANCHE_LIVE = 0, /* bytes in blocks that have not been freed */
    TRANCHE_PEAK_LIVE = 1,
    TRANCHE_HELD = 2, /* bytes taken from the card */
    TRANCHE_PEAK_HELD = 3,
    TRANCHE_LIMIT = 4, /* the lowest of the pool's limit, the pod's and the card's size */
    TRANCHE_HEADROOM = 5,
    TRANCHE_BACKEND = 6, /* a tranche_backend, after any falling back */
    TRANCHE_STARTED = 7  /* 1 from the device's first allocation */
};

int tranche_get(uint64_t *out, int device, enum tranche_figure figure);

/* ---- Other cards and processes ---- */

/* Lets kernels on `peer` use every block of `device`. cudaDeviceEnablePeerAccess does so too. */
int tranche_enable_peer_access(int device, int peer);

/* It can stand in for a cudaIpcMemHandle_t between processes that have this library. */
typedef struct tranche_handle {
    unsigned char bytes[64];
} tranche_handle;

/* Makes a handle to send to another process, which can then reach all of the pages that the block
 * lies on. Keep the block until that process has closed it. */
int tranche_share(tranche_handle *out, void *block);

/* Maps another process's block, for `device`. */
int tranche_open(void **out, const tranche_handle *handle, int device);

/* Waits for the device's work, and unmaps what tranche_open gave. */
int tranche_close(void *block);

#ifdef __cplusplus
}
#endif

#endif
