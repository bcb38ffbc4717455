/* Tranche's shared allocator of GPU memory. Link with -ltranche; docs/allocator.md says more.
 *
 * Each function is thread-safe and returns TRANCHE_OK, or else another tranche_status with a message
 * in tranche_last_error(). Devices are numbered as CUDA numbers them.
 *
 * This file is generated from libs/allocator/src/ffi. Do not edit it. */

#ifndef TRANCHE_H
#define TRANCHE_H

#include <stddef.h>
#include <stdint.h>

/* The release that this header is from. TRANCHE_VERSION is 10000 * major + 100 * minor + patch. */
#define TRANCHE_VERSION_MAJOR 0
#define TRANCHE_VERSION_MINOR 2
#define TRANCHE_VERSION_PATCH 0
#define TRANCHE_VERSION (10000 * TRANCHE_VERSION_MAJOR + 100 * TRANCHE_VERSION_MINOR + TRANCHE_VERSION_PATCH)

/* The same types as cuda.h has, and as cudaStream_t and cudaMemPool_t. */
typedef struct CUstream_st *CUstream;
typedef struct CUmemPoolHandle_st *CUmemoryPool;

typedef struct tranche_handle tranche_handle;

/* For a block that can be used on every stream at once, or that any of them may still be using. */
#define TRANCHE_ANY_STREAM ((CUstream)-1)

/* The functions that configure or trim the allocator take this in place of a device. */
#define TRANCHE_ALL_DEVICES -1

/* What every function returns, as an int. */
enum tranche_status {
    TRANCHE_OK = 0,
    /* An argument or an environment variable is wrong. */
    TRANCHE_INVALID = 1,
    TRANCHE_OUT_OF_MEMORY = 2,
    TRANCHE_NO_DRIVER = 3,
    /* The block was freed already, or is not from this allocator. Nothing was changed. */
    TRANCHE_NOT_A_BLOCK = 4,
    TRANCHE_UNSUPPORTED = 5,
    TRANCHE_CUDA_ERROR = 6,
    TRANCHE_INTERNAL_ERROR = 7
};

/* Where a device's blocks come from. */
enum tranche_backend {
    /* Tranche's own heap, which is the default. */
    TRANCHE_BACKEND_VIRTUAL = 0,
    /* The device's default CUDA pool. */
    TRANCHE_BACKEND_DEFAULT_POOL = 1,
    /* The CUDA pool that is current at the device's first allocation. */
    TRANCHE_BACKEND_CURRENT_POOL = 2,
    /* A new CUDA pool. */
    TRANCHE_BACKEND_NEW_POOL = 3,
    /* The CUDA pool given to tranche_set_backend, which must outlive every use of the device. */
    TRANCHE_BACKEND_GIVEN_POOL = 4,
    /* cuMemAlloc and cuMemFree. */
    TRANCHE_BACKEND_PLAIN = 5
};

/* What tranche_get can read. */
enum tranche_figure {
    /* The bytes in blocks that have not been freed. */
    TRANCHE_LIVE = 0,
    TRANCHE_PEAK_LIVE = 1,
    /* The bytes taken from the card. */
    TRANCHE_HELD = 2,
    TRANCHE_PEAK_HELD = 3,
    /* The lowest of the allocator's limit, the pod's limit and the card's size. */
    TRANCHE_LIMIT = 4,
    TRANCHE_HEADROOM = 5,
    /* A tranche_backend, after any falling back. */
    TRANCHE_BACKEND = 6,
    /* 1 from the device's first allocation on, and 0 before it. */
    TRANCHE_STARTED = 7
};

/* Names a block for another process. It can be used in place of a cudaIpcMemHandle_t between
 * processes that have this library. */
struct tranche_handle {
    uint8_t bytes[64];
};

#ifdef __cplusplus
extern "C" {
#endif /* __cplusplus */

/* The calling thread's last error message, which is valid until its next error. It is never null. */
const char *tranche_last_error(void);

/* Allocates a block for the work that `stream` is given from now on. Another stream must first wait
 * for this point in that one. The block is aligned to 512 bytes. A size of 0 gives null. */
int tranche_alloc(void **out, size_t size, int device, CUstream stream);

/* Like tranche_alloc, with an alignment that is a power of two up to 1 GiB. */
int tranche_alloc_aligned(void **out, size_t size, size_t alignment, int device, CUstream stream);

/* Frees a block once `stream` has done the work that it has so far. Null is ignored. */
int tranche_free(void *block, CUstream stream);

/* Says that `stream` uses a block too, so that freeing the block waits for that stream as well. */
int tranche_record_stream(void *block, CUstream stream);

/* Gives a handle for code that takes a CUDA pool. What cudaMallocFromPoolAsync takes from it in
 * this process comes from this allocator, and cudaFreeAsync gives it back. Do not destroy it. */
int tranche_cuda_pool(CUmemoryPool *out, int device);

/* Waits for streams to finish with what they have freed, and gives back each wholly free page.
 * This and the next six functions accept TRANCHE_ALL_DEVICES. */
int tranche_shrink(int device);

/* Like tranche_shrink, but keeps the pages, side by side. Allocation does this itself before it fails. */
int tranche_defragment(int device);

/* Sets the most that the blocks can add up to. SIZE_MAX lifts the limit. Live blocks are left alone. */
int tranche_set_limit(int device, size_t bytes);

/* Like tranche_set_limit, with a fraction from 0 to 1 of the pod's limit, or else of the card. */
int tranche_set_limit_fraction(int device, double fraction);

/* Sets how much the allocator leaves free, for libraries that do not use it. */
int tranche_set_headroom(int device, size_t bytes);

/* Starts the peak figures again from the present ones. */
int tranche_reset_peaks(int device);

/* Chooses where blocks come from. Call it before the device's first allocation. `pool` is used
 * only with TRANCHE_BACKEND_GIVEN_POOL, which needs one device. */
int tranche_set_backend(int device, enum tranche_backend backend, CUmemoryPool pool);

/* With 0, contexts start with no stack reserve. Call it before any has started. That is unsafe for
 * kernels whose stack the compiler cannot size: those with recursion, alloca or indirect calls. */
int tranche_set_stack_reserve(int keep);

/* Reads one of a device's figures. */
int tranche_get(uint64_t *out, int device, enum tranche_figure figure);

/* Lets kernels on `peer` use every block of `device`. cudaDeviceEnablePeerAccess does so too. */
int tranche_enable_peer_access(int device, int peer);

/* Makes a handle to send to another process, which can then reach all of the pages that the block
 * lies on. Keep the block until that process has closed it. */
int tranche_share(struct tranche_handle *out, void *block);

/* Maps another process's block, for `device`. A handle that is open already gives the same address. */
int tranche_open(void **out, const struct tranche_handle *handle, int device);

/* Waits for the device's work, and unmaps a block that has been closed as often as it was opened. */
int tranche_close(void *block);

#ifdef __cplusplus
}  /* extern "C" */
#endif  /* __cplusplus */

/* Where null is each thread's own default stream, it is so for these functions too. */
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(__CUDA_API_PER_THREAD_DEFAULT_STREAM)
static inline CUstream tranche_stream_(CUstream stream) { return stream ? stream : (CUstream)2; }
#define tranche_alloc(o, n, d, s) tranche_alloc(o, n, d, tranche_stream_(s))
#define tranche_alloc_aligned(o, n, a, d, s) tranche_alloc_aligned(o, n, a, d, tranche_stream_(s))
#define tranche_free(b, s) tranche_free(b, tranche_stream_(s))
#define tranche_record_stream(b, s) tranche_record_stream(b, tranche_stream_(s))
#endif

#endif
