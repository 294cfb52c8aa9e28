/* The core's limit: twelve independent chains of fused multiply-adds in the widest registers,
 * with no memory traffic. Build with -O2 -march=native. Prints one JSON line. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { CHAINS = 12, ROUNDS = 15, STEPS = 10000000 };

typedef float vector __attribute__((vector_size(4 * LANES)));

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(void) {
    /* Volatile, so that the compiler can neither fold the chains nor merge them. */
    volatile float unknown = 0.5f, sink = 0;
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        vector zero = {0}, factor = zero + unknown, sums[CHAINS];
#pragma GCC unroll 12
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = zero + unknown;
        double start = now();
        for (long step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
            for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + factor;
        }
#pragma GCC unroll 12
        for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain][0] + sums[chain][LANES - 1];
        seconds[round] = now() - start;
    }
    qsort(seconds, ROUNDS, sizeof *seconds, ascending);
    printf("{\"gflops\": %.2f}\n", 2e-9 * LANES * CHAINS * STEPS / seconds[ROUNDS / 2]);
    return sink < 0;
}
