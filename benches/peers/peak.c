/* Measures what no kernel can beat: cc -O2 -march=native -fopenmp peak.c && ./a.out KIND THREADS
 *
 * KIND is f32 or bf16, for operations a second on values in registers, or read or rewrite, for
 * bytes a second through an array that no cache holds. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__AVX__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

/* Enough independent sums to hide the latency of two multiply-add units. */
#define SUMS 12
#define EACH_SUM _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++)
#define TRIPS (1 << 20)
#define ARRAY_BYTES (256 << 20)
#define TRIES 20

typedef float Vector __attribute__((vector_size(4 * LANES)));

/* Each returns the operations or bytes that it got through. */
typedef double Work(Vector *array);

static double multiply_f32(Vector *array) {
    Vector sums[SUMS], factor = array[SUMS];
    EACH_SUM sums[i] = array[i];
    for (int trip = 0; trip < TRIPS; trip++)
        EACH_SUM sums[i] = sums[i] * factor + factor;
    EACH_SUM array[i] = sums[i];
    return 2.0 * LANES * SUMS * TRIPS;
}

static double multiply_bf16(Vector *array) {
#if defined(__AMX_BF16__)
    if (syscall(SYS_arch_prctl, 0x1023, 18) == 0) {
        unsigned char shapes[64] = {1};
        for (int i = 0; i < 8; i++)
            shapes[16 + 2 * i] = 64, shapes[48 + i] = 16;
        __asm__ volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
        _tile_loadd(4, array + 16, 64);
        _tile_loadd(5, array + 32, 64);
        for (int trip = 0; trip < TRIPS / 8; trip++) {
            _tile_dpbf16ps(0, 4, 5);
            _tile_dpbf16ps(1, 4, 5);
            _tile_dpbf16ps(2, 4, 5);
            _tile_dpbf16ps(3, 4, 5);
        }
        return 2.0 * 16 * 16 * 32 * 4 * (TRIPS / 8);
    }
#endif
#if defined(__AVX512BF16__)
    Vector sums[SUMS];
    EACH_SUM sums[i] = array[i];
    const __m512bh a = (__m512bh)array[SUMS], b = (__m512bh)array[SUMS + 1];
    for (int trip = 0; trip < TRIPS; trip++)
        EACH_SUM sums[i] = _mm512_dpbf16_ps(sums[i], a, b);
    EACH_SUM array[i] = sums[i];
    return 4.0 * LANES * SUMS * TRIPS;
#else
    return multiply_f32(array);
#endif
}

/* Several streams keep more of memory's latency covered than one does. */
#define STREAM_LEN (ARRAY_BYTES / sizeof(Vector) / SUMS)

static double read_array(Vector *array) {
    Vector sums[SUMS] = {0};
    for (size_t at = 0; at < STREAM_LEN; at++)
        EACH_SUM sums[i] += array[i * STREAM_LEN + at];
    EACH_SUM array[i] = sums[i];
    return SUMS * STREAM_LEN * sizeof(Vector);
}

static double rewrite_array(Vector *array) {
    for (size_t at = 0; at < STREAM_LEN; at++)
        EACH_SUM array[i * STREAM_LEN + at] += 1.0f;
    return SUMS * STREAM_LEN * sizeof(Vector);
}

int main(int argc, char **argv) {
    const char *names[] = {"f32", "bf16", "read", "rewrite"};
    Work *const works[] = {multiply_f32, multiply_bf16, read_array, rewrite_array};
    int kind = 0, threads = argc == 3 ? atoi(argv[2]) : 0;
    while (threads > 0 && kind < 4 && strcmp(argv[1], names[kind]) != 0)
        kind++;
    if (threads < 1 || kind == 4) return fputs("usage: peak f32|bf16|read|rewrite N\n", stderr), 2;

    double best = 0, start = 0;
#pragma omp parallel num_threads(threads)
    {
        const size_t bytes = kind < 2 ? 2 << 20 : ARRAY_BYTES;
        Vector *array = aligned_alloc(2 << 20, bytes);
        if (array == NULL) perror("peak"), exit(1);
        madvise(array, bytes, MADV_HUGEPAGE);
        /* Values under 1 that are as plain in either half of their bits. */
        for (size_t at = 0; at < bytes / 2; at++)
            ((unsigned short *)array)[at] = 0x3e00 + at * 37 % 0x100;
        for (int i = 0; i < TRIES; i++) {
#pragma omp barrier
#pragma omp single
            start = omp_get_wtime();
            const double amount = threads * works[kind](array);
#pragma omp barrier
#pragma omp single
            {
                const double rate = amount / (omp_get_wtime() - start);
                best = rate > best ? rate : best;
            }
        }
        free(array);
    }
    printf("{\"event\":\"summary\",\"per_second\":%g}\n", best);
    return 0;
}
