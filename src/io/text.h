/* Reading users' text files. */
#ifndef HST_IO_TEXT_H
#define HST_IO_TEXT_H

#include <halfstep/status.h>

/* Reads a UTF-8 file or pipe whole, without any byte-order mark and with every line end as "\n".
 * The caller frees `*text`, after a failure too. */
hst_status hst_read_text(const char *path, char **text, int64_t *length);

#endif
