/* One table per subcommand drives both its parsing and its --help. */
#ifndef HST_CLI_OPTIONS_H
#define HST_CLI_OPTIONS_H

#include <halfstep/status.h>
#include <jansson.h>

/* What becomes of an option when a run is resumed. */
typedef enum {
    FIRST_RUN_ONLY, /* refused: what it did is in the checkpoint */
    FIXED,          /* refused, and recalled */
    REMEMBERED,     /* recalled, unless it is given again */
    FREE,
} option_life;

/* Exactly one of the pointers is set. What it holds beforehand is the default, which --help shows
 * unless it is NULL or below the minimum. */
typedef struct {
    const char *name, *placeholder, *help;
    const char **text;
    int *small;
    int64_t *large;
    float *real;
    bool *flag;          /* takes no value, and has an empty placeholder */
    int64_t minimum;     /* of a whole number */
    const char *heading; /* that --help prints above it */
    option_life life;
    bool was_given;
} cli_option;

typedef struct {
    const char *operand; /* the placeholder of the one argument that is not an option */
    const char *summary;
    cli_option *options;
    int count;
} cli_syntax;

/* `*operand` is NULL if there is none, and after --help. */
hst_status parse_arguments(const cli_syntax *syntax, int argc, char **argv, const char **operand,
                           bool *wants_help);

/* The options that a resume recalls, as JSON. Recalled text points into that. */
json_t *remember_options(const cli_syntax *syntax);
hst_status recall_options(const cli_syntax *syntax, const json_t *remembered);

#endif
