#include "io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static hst_status cannot_write(const char *path) {
    return hst_fail(HST_IO_ERROR, "cannot write %s: %s", path, strerror(errno));
}

hst_status hst_write_at(const output_file *file, const void *bytes, size_t count, int64_t offset) {
    for (size_t done = 0; done < count;) {
        const ssize_t written = pwrite(file->descriptor, (const char *)bytes + done, count - done,
                                       offset + (int64_t)done);
        if (written < 0 && errno != EINTR) return cannot_write(file->path);
        if (written > 0) done += written;
    }
    return HST_OK;
}

/* A rename lasts through a power cut only once its folder has been written too. */
static bool sync_folder_of(char *path) {
    const int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const bool is_synced = folder >= 0 && (fsync(folder) == 0 || errno == EINVAL);
    if (folder >= 0) close(folder);
    return is_synced;
}

/* The draft has a fixed name, so that the next save reuses what a killed one left. A lock keeps two
 * writers out of it, and one that got the lock only after the other's rename holds the finished
 * file. */
static bool owns_draft(int descriptor, const char *draft) {
    struct stat held, named;
    return flock(descriptor, LOCK_EX | LOCK_NB) == 0 && fstat(descriptor, &held) == 0 &&
           stat(draft, &named) == 0 && held.st_ino == named.st_ino;
}

hst_status hst_replace_file(const char *path, hst_status (*fill)(void *, const output_file *),
                            void *user) {
    char draft[PATH_MAX];
    if (snprintf(draft, sizeof draft, "%s.partial", path) >= (int)sizeof draft)
        return hst_fail(HST_INVALID, "the path is too long");
    const output_file file = {open(draft, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666), path};
    if (file.descriptor < 0) return cannot_write(path);
    if (!owns_draft(file.descriptor, draft)) {
        close(file.descriptor);
        return hst_fail(HST_IO_ERROR, "cannot write %s: another process is writing it", path);
    }
    hst_status status = ftruncate(file.descriptor, 0) == 0 ? fill(user, &file) : cannot_write(path);
    if (status == HST_OK && (fsync(file.descriptor) != 0 || rename(draft, path) != 0))
        status = cannot_write(path);
    if (status != HST_OK) unlink(draft);
    if (status == HST_OK && !sync_folder_of(draft)) status = cannot_write(path);
    close(file.descriptor);
    return status;
}
