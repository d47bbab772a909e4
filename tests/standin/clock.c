/* A clock that the test controls, loaded with LD_PRELOAD. See tests/nodes/fake_clock.py.
 *
 * It affects only the launcher's two cluster threads. Their monotonic time, in seconds, is the target of the
 * link $STANDIN_CLOCK/now. When a thread has acted on a time and waits again, it creates the file
 * $STANDIN_CLOCK/THREAD_ID.SECONDS. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A thread must wake regularly to notice that the time has changed. */
#define POLL_MS 5

static __thread long last_read = -1, last_confirmed = -1;

static int is_cluster_thread(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return !strcmp(name, "cluster client") || !strcmp(name, "coordinator");
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_MONOTONIC || !is_cluster_thread()) return syscall(SYS_clock_gettime, clock, time);
    char path[PATH_MAX], seconds[32] = "";
    snprintf(path, sizeof path, "%s/now", getenv("STANDIN_CLOCK"));
    if (readlink(path, seconds, sizeof seconds - 1) < 0) abort();
    last_read = atol(seconds);
    *time = (struct timespec){.tv_sec = last_read};
    return 0;
}

int epoll_wait(int epoll, struct epoll_event *events, int capacity, int timeout_ms) {
    if (last_read != last_confirmed) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%ld.%ld", getenv("STANDIN_CLOCK"), syscall(SYS_gettid), last_read);
        close(open(path, O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
        last_confirmed = last_read;
    }
    return epoll_pwait(epoll, events, capacity, is_cluster_thread() ? POLL_MS : timeout_ms, NULL);
}
