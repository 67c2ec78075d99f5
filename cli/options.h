/* One table per subcommand drives both its parsing and its --help. */
#ifndef HST_CLI_OPTIONS_H
#define HST_CLI_OPTIONS_H

#include <halfstep/status.h>

/* Exactly one of the pointers is set. What it holds beforehand is the default, which --help shows
 * unless it is NULL or below the minimum. */
typedef struct {
    const char *name, *placeholder, *help;
    const char **text;
    int *small;
    int64_t *large;
    float *real;
    bool *flag;      /* takes no value, and has an empty placeholder */
    int64_t minimum; /* of a whole number */
} cli_option;

typedef struct {
    const char *operand; /* the placeholder of the one argument that is not an option */
    const char *summary;
    const cli_option *options;
    int count;
} cli_syntax;

/* Leaves `*operand` NULL after --help, when there is nothing more to do. */
hst_status parse_arguments(const cli_syntax *syntax, int argc, char **argv, const char **operand);

#endif
