#include "storage/s3/job.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cs_s3_job *jobs;

void cs_s3_job_enter(cs_s3_job *job) {
    pthread_mutex_lock(&lock);
    job->next = jobs;
    jobs = job;
    pthread_mutex_unlock(&lock);
}

void cs_s3_job_leave(cs_s3_job *job) {
    pthread_mutex_lock(&lock);
    cs_s3_job **link = &jobs;
    while (*link && *link != job)
        link = &(*link)->next;
    if (*link)
        *link = job->next;
    pthread_mutex_unlock(&lock);
}

cs_s3_job *cs_s3_job_at(const char *path) {
    pthread_mutex_lock(&lock);
    cs_s3_job *job = jobs;
    while (job && !cs_path_within(path, job->folder.text))
        job = job->next;
    pthread_mutex_unlock(&lock);
    return job;
}

static cs_status check_job(const void *job) {
    return cs_s3_job_check(job);
}

cs_s3_guard cs_s3_job_guard(const cs_s3_job *job) {
    return (cs_s3_guard){job ? check_job : NULL, job};
}
