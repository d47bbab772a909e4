/* Makes one thread panic, loaded with LD_PRELOAD. Rust's `Instant::now` panics if the clock cannot be read.
 *
 * The clock fails in the thread named $FAILING_THREAD, as soon as the file $FAILING_AFTER exists. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (!strcmp(name, getenv("FAILING_THREAD")) && !access(getenv("FAILING_AFTER"), F_OK)) {
        errno = EINVAL;
        return -1;
    }
    return syscall(SYS_clock_gettime, clock, time);
}
