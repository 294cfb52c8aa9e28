/* An MPI program for the tests. It sums the ranks, or misbehaves as its argument says. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *scene = argc > 1 ? argv[1] : "";
    int rank, size, neighbours, sum;
    MPI_Comm host;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    if (rank == 1 && !strcmp(scene, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    if (rank == 1 && !strcmp(scene, "leave")) return 0;
    if (!strcmp(scene, "stay")) puts("staying"), fflush(stdout), pause();
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d, %d on its host, sum %d\n", rank, size, neighbours, sum);
    return MPI_Finalize();
}
