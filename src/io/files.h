/* Reading users' text, and replacing files safely. */
#ifndef HST_IO_FILES_H
#define HST_IO_FILES_H

#include <halfstep/status.h>
#include <jansson.h>

/* Reads a UTF-8 file or pipe whole, as a string without any byte-order mark and with every line end
 * as "\n". The caller frees `*text`, after a failure too. */
hst_status hst_read_text(const char *path, char **text, int64_t *length);

typedef struct {
    int descriptor;
    const char *path; /* that it is to have */
} output_file;

hst_status hst_write_at(const output_file *file, const void *bytes, size_t count, int64_t offset);

/* Has `fill` write a new file, and puts that in the path's place only once it is all on the disk.
 */
hst_status hst_replace_file(const char *path, hst_status (*fill)(void *user, const output_file *),
                            void *user);

#endif
