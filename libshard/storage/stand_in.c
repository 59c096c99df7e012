#include "storage/stand_in.h"

#include <fcntl.h>
#include <unistd.h>

static cs_stand_in *all;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

cs_status cs_stand_in_create(cs_stand_in *stand_in, const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || close(fd) != 0 || stat(path, &stand_in->identity) != 0)
        return cs_fail_errno("cannot create %s", path);
    pthread_mutex_lock(&lock);
    stand_in->next = all;
    all = stand_in;
    pthread_mutex_unlock(&lock);
    return CS_OK;
}

void cs_stand_in_withdraw(cs_stand_in *stand_in) {
    pthread_mutex_lock(&lock);
    cs_stand_in **link = &all;
    while (*link && *link != stand_in)
        link = &(*link)->next;
    if (*link)
        *link = stand_in->next;
    pthread_mutex_unlock(&lock);
}

cs_stand_in *cs_stand_in_find(const struct stat *identity) {
    pthread_mutex_lock(&lock);
    cs_stand_in *found = all;
    while (found && (found->identity.st_ino != identity->st_ino ||
                     found->identity.st_dev != identity->st_dev))
        found = found->next;
    pthread_mutex_unlock(&lock);
    return found;
}
