/* Writing to standard output, which may be a terminal or a pipe. */
#ifndef HST_CLI_TERMINAL_H
#define HST_CLI_TERMINAL_H

#include <halfstep/status.h>

/* Prints bytes that came from users or models, with '?' for any that are not plain text. */
void print_text(const char *bytes, size_t count);

/* On a terminal, rewrites one line, ten times a second at most. In a pipe, prints a plain line, but
 * only for a milestone. */
void show_progress(const char *line, bool is_milestone);

/* Clears the progress line, so that a lasting one can be printed. */
void clear_progress(void);

double seconds_now(void);

#endif
