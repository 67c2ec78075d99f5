#include "cli.h"

#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name, *summary;
    hst_status (*run)(int argc, char **argv);
} commands[] = {
    {"train", "train a GPT on a text file", train_command},
};

enum { COMMAND_COUNT = sizeof commands / sizeof commands[0] };

static hst_status dispatch(int argc, char **argv) {
    if (argc < 2) return hst_fail(HST_INVALID, "no command given; see halfstep --help");
    for (int i = 0; i < COMMAND_COUNT; i++)
        if (strcmp(argv[1], commands[i].name) == 0) return commands[i].run(argc - 1, argv + 1);
    if (strcmp(argv[1], "--help") != 0 && strcmp(argv[1], "-h") != 0)
        return hst_fail(HST_INVALID, "unknown command \"%s\"; see halfstep --help", argv[1]);

    puts("usage: halfstep COMMAND [OPTIONS]\n\nMixed-precision training in C.\n");
    for (int i = 0; i < COMMAND_COUNT; i++)
        printf("  %-10s%s\n", commands[i].name, commands[i].summary);
    puts("\nhalfstep COMMAND --help lists a command's options.");
    return HST_OK;
}

int main(int argc, char **argv) {
    setlocale(LC_CTYPE, ""); /* not the numbers: logs are JSON */
    hst_status status = dispatch(argc, argv);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == HST_OK)
        status = hst_fail(HST_IO_ERROR, "cannot write the output: %s", strerror(errno));
    if (status == HST_OK) return 0;
    fprintf(stderr, "halfstep: %s\n", hst_error_message());
    return status == HST_INVALID ? 2 : 1;
}
