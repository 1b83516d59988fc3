/* Each thread takes its own share of a stage in order, which keeps its reads sequential, and then
 * takes from the others'. Threads wait for items to be done and never for each other, so one that
 * wakes late, or loses its core to the event loop, holds nobody up. Between jobs they sleep. */
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "environment.h"

enum { SPINS_BEFORE_YIELD = 256 };
#if defined(__aarch64__)
enum { CACHE_LINE = 128 }; /* as on a Mac */
#else
enum { CACHE_LINE = 64 };
#endif

struct counter {
    _Alignas(CACHE_LINE) _Atomic int64_t value;
};

struct area {
    void *data;
    size_t bytes;
};

struct member {
    struct team *team;
    pthread_t thread;
    struct area scratch;
};

struct team {
    pthread_mutex_t turn; /* one job at a time */
    pthread_mutex_t lock; /* guards `job`, `jobs_posted` and `stopping` */
    pthread_cond_t posted;
    const struct job *job;
    uint64_t jobs_posted;
    bool stopping;
    _Atomic int helping;
    struct area counters; /* for each stage: items taken from each share, then items done */
    int size;
    struct member members[];
};

static bool reserve(struct area *area, size_t bytes) {
    if (bytes <= area->bytes) return true;
    free(area->data);
    *area = (struct area){0};
    if (posix_memalign(&area->data, CACHE_LINE, bytes)) return false;
    area->bytes = bytes;
    return true;
}

static void relax(int spins) {
    if (spins >= SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#elif defined(__aarch64__)
    else __asm__ volatile("isb"); /* `yield` takes no time at all on most Arm cores */
#endif
}

static void take_part(struct member *member, const struct job *job) {
    struct team *team = member->team;
    const int size = team->size, me = member - team->members;
    const float_flags flags = standard_flags();
    for (int64_t stage = 0; stage < job->stages; stage++) {
        struct counter *taken = (struct counter *)team->counters.data + stage * (size + 1), *done = taken + size;
        const int64_t items = job->items[stage];
        int64_t mine = 0;
        for (int i = 0; i < size; i++) {
            const int share = (me + i) % size;
            const int64_t first = items * share / size, end = items * (share + 1) / size;
            for (int64_t item; first + taken[share].value < end && (item = first + taken[share].value++) < end; mine++)
                job->work(job->context, stage, item, member->scratch.data);
        }
        if (mine) done->value += mine;
        for (int spins = 0; done->value < items; spins += spins < SPINS_BEFORE_YIELD) relax(spins);
    }
    restore_flags(flags);
}

static void *help(void *argument) {
    struct member *member = argument;
    struct team *team = member->team;
    pthread_mutex_lock(&team->lock);
    for (uint64_t seen = 0; !team->stopping;) {
        if (!team->job || seen == team->jobs_posted) {
            pthread_cond_wait(&team->posted, &team->lock);
            continue;
        }
        const struct job *job = team->job;
        seen = team->jobs_posted;
        team->helping++;
        pthread_mutex_unlock(&team->lock);
        take_part(member, job);
        team->helping--;
        pthread_mutex_lock(&team->lock);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

static void post(struct team *team, const struct job *job) {
    pthread_mutex_lock(&team->lock);
    team->job = job;
    team->jobs_posted++;
    pthread_mutex_unlock(&team->lock);
}

bool team_run(struct team *team, const struct job *job) {
    pthread_mutex_lock(&team->turn);
    const size_t counter_bytes = job->stages * (team->size + 1) * sizeof(struct counter);
    bool ready = reserve(&team->counters, counter_bytes);
    for (int i = 0; i < team->size; i++) ready = ready && reserve(&team->members[i].scratch, job->scratch_bytes);
    if (ready) {
        memset(team->counters.data, 0, counter_bytes);
        post(team, job);
        if (job->stages > 1 || job->items[0] > 1) pthread_cond_broadcast(&team->posted);
        take_part(&team->members[0], job);
        post(team, NULL);
        while (team->helping) sched_yield();
    }
    pthread_mutex_unlock(&team->turn);
    return ready;
}

struct team *team_start(int threads) {
    struct team *team = calloc(1, sizeof *team + threads * sizeof(struct member));
    if (!team) return NULL;
    pthread_mutex_init(&team->turn, NULL);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->posted, NULL);
    for (; team->size < threads; team->size++) {
        struct member *member = &team->members[team->size];
        member->team = team;
        if (team->size > 0 && pthread_create(&member->thread, NULL, help, member)) break; /* fewer will do */
    }
    return team;
}

void team_stop(struct team *team) {
    pthread_mutex_lock(&team->lock);
    team->stopping = true;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->posted);
    for (int i = 0; i < team->size; i++) {
        if (i > 0) pthread_join(team->members[i].thread, NULL);
        free(team->members[i].scratch.data);
    }
    free(team->counters.data);
    free(team);
}
