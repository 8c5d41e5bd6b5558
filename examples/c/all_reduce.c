/* Sums an array over three processes, and checks the result on each.
 *
 *     cc all_reduce.c $(pkg-config --cflags --libs gradwire) -o all_reduce && ./all_reduce
 */
#define _POSIX_C_SOURCE 200809L
#include <gradwire.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3, LEN = 1 << 18 };

static int run_rank(const char *id, size_t rank) {
    gw_comm *comm = gw_comm_new();
    gw_comm_config config = GW_INIT(gw_comm_config);
    gw_buffer *buffer = NULL;
    void *memory = NULL;
    size_t wrong = 0;

    config.timeout_seconds = 60;
    gw_status status = gw_comm_join(comm, id, rank, RANKS, &config);
    /* Any memory will do, but peers read a shared buffer in place. */
    status = status ? status : gw_comm_alloc(comm, LEN * sizeof(float), &buffer, &memory);
    float *values = (float *)memory;
    for (size_t at = 0; !status && at < LEN; at++) {
        values[at] = (float)(at + rank);
    }
    gw_output array = gw_out(values, LEN, GW_DTYPE_F32);
    status = status ? status : gw_all_reduce(comm, NULL, array, GW_REDUCE_SUM);
    for (size_t at = 0; !status && at < LEN; at++) {
        wrong += values[at] != (float)(RANKS * at + RANKS * (RANKS - 1) / 2);
    }

    if (status) {
        fprintf(stderr, "rank %zu: %s\n", rank, gw_comm_error(comm));
    } else {
        printf("rank %zu: %zu of %d sums are wrong\n", rank, wrong, LEN);
    }
    gw_buffer_free(buffer);
    gw_comm_free(comm);
    return status || wrong;
}

int main(void) {
    char id[GW_ID_BYTES];
    gw_comm *maker = gw_comm_new();
    int failed = gw_comm_make_id(maker, 0, id);
    if (failed) {
        fprintf(stderr, "%s\n", gw_comm_error(maker));
    }
    /* No handle lasts across fork. */
    gw_comm_free(maker);

    for (size_t rank = 1; !failed && rank < RANKS; rank++) {
        pid_t child = fork();
        if (child == 0) {
            return run_rank(id, rank);
        }
        failed = child < 0;
    }
    failed = failed || run_rank(id, 0);
    for (int outcome; wait(&outcome) > 0;) {
        failed = failed || outcome != 0;
    }
    return failed;
}
