/* Trains a built-in model on a generated task, and checks that it learns.
 *
 *     cc train.c $(pkg-config --cflags --libs gradwire) -o train
 *     ./train                 # or on two ranks: mpirun -n 2 ./train
 */
#include <gradwire.h>
#include <stdio.h>

typedef struct {
    double first, last;
} Losses;

static int32_t observe(void *context, const gw_event *event) {
    Losses *losses = (Losses *)context;
    if (event->kind == GW_EVENT_WARNING) {
        fprintf(stderr, "warning: %s\n", event->text);
    } else if (event->kind == GW_EVENT_STEP) {
        losses->first = event->step == 1 ? event->loss : losses->first;
        losses->last = event->loss;
    }
    return GW_CONTINUE;
}

/* Stops at the first failure, whose message the trainer then has. */
static int train(gw_trainer *trainer, gw_comm *comm, Losses *losses) {
    gw_summary summary = GW_INIT(gw_summary);
    gw_analysis analysis = GW_INIT(gw_analysis);
    /* With no option "data", the model learns a generated task. */
    if (gw_trainer_open_model(trainer, "fashion") || gw_trainer_set(trainer, "steps", "30") ||
        gw_trainer_observe(trainer, observe, losses) || gw_trainer_train(trainer, comm, &summary) ||
        gw_trainer_analysis(trainer, &analysis)) {
        return 1;
    }
    printf("loss %.3f to %.3f, at %.0f samples/s\n", losses->first, losses->last,
           summary.samples_per_second);
    for (size_t index = 0; index < analysis.findings; index++) {
        gw_finding finding = GW_INIT(gw_finding);
        if (gw_trainer_finding(trainer, index, &finding)) {
            return 1;
        }
        printf("%s: %s\n", finding.kind, finding.message);
    }
    return 0;
}

int main(void) {
    gw_comm *comm = gw_comm_new();
    gw_trainer *trainer = gw_trainer_new();
    Losses losses = {0, 0};
    const char *error = NULL;

    if (gw_comm_join_launcher(comm, NULL)) {
        error = gw_comm_error(comm);
    } else if (train(trainer, comm, &losses)) {
        error = gw_trainer_error(trainer);
    } else if (!(losses.last < losses.first / 2)) {
        error = "the model did not learn";
    }
    if (error) {
        fprintf(stderr, "error: %s\n", error);
    }
    gw_trainer_free(trainer);
    gw_comm_free(comm);
    return error != NULL;
}
