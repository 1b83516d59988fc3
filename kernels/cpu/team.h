/* A team of threads that works through a job, stage by stage. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The items of a stage are independent. A stage begins when every item before it is done. */
struct job {
    int64_t stages;
    const int64_t *items; /* how many each stage has */
    void (*work)(const void *context, int64_t stage, int64_t item, void *scratch);
    const void *context;
    size_t scratch_bytes; /* for each thread */
};

struct team;

/* `threads` counts the caller of `team_run`. These two report a lack of memory by NULL or false. */
struct team *team_start(int threads);
bool team_run(struct team *team, const struct job *job);
void team_stop(struct team *team);
