/* The subcommands. Each takes its own arguments, with its name as argv[0]. */
#ifndef HST_CLI_H
#define HST_CLI_H

#include <halfstep/lm.h>

hst_status train_command(int argc, char **argv);

#endif
