/* What Python calls. A call that returns null or -1 has left its reason with gpunetio_ofi_error.
 * cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_LIBFABRIC_API_H
#define GPUNETIO_LIBFABRIC_API_H

#include <gpunetio_libfabric/layout.h>

enum { GPUNETIO_OFI_PROTOCOL_VERSION = 2, GPUNETIO_OFI_LONGEST_NAME = 256, GPUNETIO_OFI_WINDOW = 256 };

enum gpunetio_ofi_right { GPUNETIO_OFI_PEER_READS = 1, GPUNETIO_OFI_PEER_WRITES = 2, GPUNETIO_OFI_WRITABLE = 4 };

/* The low byte of a queue's failure code. Above it is libfabric's error number, if there is one. */
enum gpunetio_ofi_failure {
    GPUNETIO_OFI_FINE,
    GPUNETIO_OFI_LOCAL_CLOSED,
    GPUNETIO_OFI_LOCAL_READ_ONLY,
    GPUNETIO_OFI_REMOTE_CLOSED,
    GPUNETIO_OFI_REMOTE_DENIED,
    GPUNETIO_OFI_SEND_TOO_LONG,
    GPUNETIO_OFI_RECEIVE_TOO_SHORT,
    GPUNETIO_OFI_PEER_FAILED,
    GPUNETIO_OFI_PEER_CLOSED,
    GPUNETIO_OFI_PEER_SILENT,
    GPUNETIO_OFI_UNREACHABLE,
    GPUNETIO_OFI_GARBLED,
    GPUNETIO_OFI_COPY,
    GPUNETIO_OFI_REGISTRATION,
    GPUNETIO_OFI_PROVIDER,
    GPUNETIO_OFI_OVERLAP
};

typedef struct gpunetio_ofi_domain gpunetio_ofi_domain;
typedef struct gpunetio_ofi_queue gpunetio_ofi_queue;

/* One answer of fi_getinfo. Its strings last as long as the list. */
typedef struct gpunetio_ofi_port {
    void* next;
    const char* provider;
    const char* domain;
    char ip[46]; /* empty unless the provider's addresses are IP's */
    int ordered;
} gpunetio_ofi_port;

typedef struct gpunetio_ofi_rings {
    uint64_t posts, receives, progress, receive_doorbell, report; /* addresses */
    uint64_t depth, first_index;
} gpunetio_ofi_rings;

const char* gpunetio_ofi_error(void);
const char* gpunetio_ofi_strerror(int number);

/* The addresses of libfabric's functions. */
typedef struct gpunetio_ofi_functions {
    uint64_t fi_version, fi_getinfo, fi_dupinfo, fi_freeinfo, fi_fabric, fi_strerror;
} gpunetio_ofi_functions;

/* Around the loading of libfabric and its providers, some of which install signal handlers. */
void gpunetio_ofi_save_handlers(void);
void gpunetio_ofi_restore_handlers(void);
/* Returns libfabric's version, as major << 16 | minor. */
int gpunetio_ofi_bind(const gpunetio_ofi_functions* functions);
void* gpunetio_ofi_list(const char* provider, int with_order, int with_hmem);
void gpunetio_ofi_describe(void* info, gpunetio_ofi_port* port);
void gpunetio_ofi_free_list(void* info);

gpunetio_ofi_domain* gpunetio_ofi_open(void* info, uint64_t thread, int ordered, double connect_seconds);
void gpunetio_ofi_close(gpunetio_ofi_domain* domain);

/* `copier` is 0 for host memory. */
int gpunetio_ofi_register(gpunetio_ofi_domain* domain, uint64_t region, uint64_t address, uint64_t bytes,
                          uint32_t rights, uint64_t copier, int gpu);
void gpunetio_ofi_deregister(gpunetio_ofi_domain* domain, uint64_t region);

gpunetio_ofi_queue* gpunetio_ofi_create(gpunetio_ofi_domain* domain, const gpunetio_ofi_rings* rings, uint64_t token);
/* Returns its length. */
int gpunetio_ofi_name(gpunetio_ofi_queue* queue, char* name);
int gpunetio_ofi_connect(gpunetio_ofi_queue* queue, const char* name, uint64_t bytes, uint64_t token, int is_here);
/* Waits for what is under way, and tells the peer. The queue's drain must still be running. */
void gpunetio_ofi_wind_down(gpunetio_ofi_queue* queue);
void gpunetio_ofi_destroy(gpunetio_ofi_queue* queue);
uint64_t gpunetio_ofi_post_entries(void* queue, uint64_t first, uint64_t end);
int gpunetio_ofi_poll(void* queue);

#endif
