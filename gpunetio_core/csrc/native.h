/* What Python calls in the core's extension. cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_NATIVE_H
#define GPUNETIO_NATIVE_H

#include <gpunetio/host.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Null, with errno set, if it cannot start. */
gpunetio_thread* gpunetio_thread_start(void);
void gpunetio_thread_stop(gpunetio_thread*);
/* While any kernel is known to run, host threads stay awake. */
void gpunetio_set_kernels_running(int running);

void gpunetio_fail_from_host(gpunetio_report*, enum gpunetio_cause, uint32_t code);
uint64_t gpunetio_load_acquire(const uint64_t*);
bool gpunetio_claim(uint64_t* word, uint64_t owner); /* false if the word is neither 0 nor that owner's already */
void gpunetio_fence(void);
/* Whether a store to this address would succeed. It changes no byte. */
int gpunetio_is_writable(uint64_t address);

/* A thread that adds the nanoseconds for which the process has run to a word, at intervals, whatever Python is doing.
 * Null, with errno set, if it cannot start. */
typedef struct gpunetio_heartbeat gpunetio_heartbeat;
gpunetio_heartbeat* gpunetio_heartbeat_start(uint64_t* word, uint64_t interval_ns);
void gpunetio_heartbeat_stop(gpunetio_heartbeat*);

/* A thread that keeps each eventfd readable while its word differs from what the caller knows. Null, with errno set, if
 * it cannot start. */
typedef struct gpunetio_notifier gpunetio_notifier;
gpunetio_notifier* gpunetio_notifier_start(void);
void gpunetio_notifier_stop(gpunetio_notifier*);
/* Call it again with each new value that is known. */
void gpunetio_notifier_watch(gpunetio_notifier*, int fd, const uint64_t* word, uint64_t known);
void gpunetio_notifier_forget(gpunetio_notifier*, int fd);

/* `from` has signed indices of `width` bytes, 4 or 8. Gives the place of the first that is not below `pages`, or -1. */
int64_t gpunetio_copy_page_list(uint32_t* to, const void* from, int width, int64_t count, uint64_t pages);
/* A page that the list has twice, or -1. Gives -2 if memory runs out. */
int64_t gpunetio_find_repeated_page(const uint32_t* list, int64_t count);

/* The CUDA driver's functions arrive as addresses, so that nothing here links against it. */
typedef struct gpunetio_cuda_copier {
    gpunetio_copier copier;
    int (*set_context)(void* context);
    int (*copy_async)(void* dst, const void* src, size_t bytes, void* stream);
    int (*synchronize)(void* stream);
    void* context;
    void* stream;
} gpunetio_cuda_copier;
void gpunetio_cuda_copier_init(gpunetio_cuda_copier*);

/* The race checker. A null `name` forgets the device, and `id` is any number that no other buffer has. */
void gpunetio_check_name_device(uint64_t device, const char* name);
void gpunetio_check_add_buffer(uint64_t id, uint64_t address, uint64_t bytes, uint64_t guard_bytes, uint64_t device,
                               const char* name);
void gpunetio_check_remove_buffer(uint64_t id, uint64_t address, uint64_t bytes);
void gpunetio_check_retire_queue(uint64_t state);
void gpunetio_check_host_signalled(uint64_t word, uint64_t value);
/* The host has waited for every launch that has ended. */
void gpunetio_check_host_saw_ends(void);
/* The length of the report on a race with that write, or 0. */
size_t gpunetio_check_host_write(uint64_t address, uint64_t bytes, char* text, size_t capacity);

/* 0 unless every running thread of the cpu executor is in a wait that only another can end. It then stays the same until
 * one goes on. */
uint64_t gpunetio_cpu_standstill(void);

/* A stream of the cpu executor. Its launches run in order and are numbered from 1. */
typedef struct gpunetio_cpu_stream gpunetio_cpu_stream;
gpunetio_cpu_stream* gpunetio_cpu_stream_create(void);
/* Returns at once; launches that are queued still run. */
void gpunetio_cpu_stream_release(gpunetio_cpu_stream*);
/* `shape` is the grid's x, y and z, then the block's. With no `entry` it runs nothing. Returns 0, with errno set, if it
 * cannot start. */
uint64_t gpunetio_cpu_launch(gpunetio_cpu_stream*, void* entry, const uint32_t* shape, const char* parameters,
                             size_t bytes, uint64_t seed);
/* Makes the stream's later launches wait for one of another stream's. Returns 0, or an errno. */
int gpunetio_cpu_follow(gpunetio_cpu_stream*, gpunetio_cpu_stream* other, uint64_t launch);
uint64_t gpunetio_cpu_last(gpunetio_cpu_stream*);
/* How many blocks of this size run at once. */
uint64_t gpunetio_cpu_resident_blocks(uint32_t threads);
/* Whether the launch ended within the time given. */
int gpunetio_cpu_wait(gpunetio_cpu_stream*, uint64_t launch, uint64_t timeout_ns);
/* What the race checker knows at a launch's end, kept for whoever waits for it later. Null unless the checker is on. */
typedef struct gpunetio_cpu_end gpunetio_cpu_end;
gpunetio_cpu_end* gpunetio_cpu_end_of(gpunetio_cpu_stream*, uint64_t launch);
/* Orders that stream's later launches after it; with no stream, all that the host does. Returns 0, or an errno. */
int gpunetio_cpu_follow_end(gpunetio_cpu_stream*, const gpunetio_cpu_end*);
void gpunetio_cpu_end_release(gpunetio_cpu_end*);
/* Drops the launch's threads wherever they are. */
void gpunetio_cpu_kill(gpunetio_cpu_stream*, uint64_t launch);
/* Moves an ended launch's error into `text` and returns its length, or 0. */
size_t gpunetio_cpu_take_error(gpunetio_cpu_stream*, uint64_t launch, char* text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
