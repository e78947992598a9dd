/* Times Open MPI on two ranks as `ring-attention bench-comm` times itself.
 *
 * Arguments: SECONDS, then OP BYTES for each case. Prints each case's seconds per call. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 20, MOST_BATCHES = 4096 };

struct work {
    int is_reduction, count, peer;
    float *values, *received;
};

/* A batch lasts until its slowest rank is done. */
static double batch(const struct work *w, long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (long call = 0; call < calls; call++) {
        if (w->is_reduction)
            MPI_Allreduce(MPI_IN_PLACE, w->values, w->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else
            MPI_Sendrecv(w->values, w->count, MPI_FLOAT, w->peer, 0, w->received, w->count,
                         MPI_FLOAT, w->peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int rising(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_time(const struct work *w, double total) {
    static double times[MOST_BATCHES];
    long calls = 1;
    int n = 0;
    batch(w, 1);
    while (batch(w, calls) < total / BATCHES / 2) calls *= 2;
    for (double spent = 0; (spent < total || n < 3) && n < MOST_BATCHES; n++) {
        times[n] = batch(w, calls) / calls;
        spent += times[n] * calls;
    }
    qsort(times, n, sizeof *times, rising);
    return (times[(n - 1) / 2] + times[n / 2]) / 2;
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int at = 2; at + 1 < argc; at += 2) {
        size_t bytes = strtoul(argv[at + 1], NULL, 10);
        struct work w = {strcmp(argv[at], "all-reduce") == 0, (int)(bytes / sizeof(float)),
                         1 - rank, malloc(bytes), malloc(bytes)};
        if (!w.values || !w.received) MPI_Abort(MPI_COMM_WORLD, 1);
        for (int i = 0; i < w.count; i++) w.values[i] = w.received[i] = (float)(i % 251 + rank);
        double seconds = median_time(&w, atof(argv[1]));
        if (rank == 0) printf("%.9e\n", seconds);
        free(w.values);
        free(w.received);
    }
    return MPI_Finalize();
}
