#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_OPTIONS = 64, FIRST_CODE = 256 };

static void print_help(const cli_syntax *syntax, const char *command) {
    printf("usage: halfstep %s %s [OPTIONS]\n\n%s\n", command, syntax->operand, syntax->summary);
    for (const cli_option *o = syntax->options; o < syntax->options + syntax->count; o++) {
        if (o->heading) printf("\n%s\n", o->heading);
        int used = printf("  --%s %s", o->name, o->placeholder);
        printf("%*s%s", 23 - used, "", o->help);
        const int64_t whole = o->small ? *o->small : o->large ? *o->large : INT64_MIN;
        if (o->text && *o->text) printf(" (%s)", *o->text);
        if (o->real) printf(" (%g)", *o->real);
        if (whole >= o->minimum) printf(" (%" PRId64 ")", whole);
        putchar('\n');
    }
}

static hst_status store(const cli_option *o, const char *value) {
    char *end;
    errno = 0;
    if (o->flag) {
        *o->flag = true;
    } else if (o->text) {
        *o->text = value;
    } else if (o->real) {
        *o->real = strtof(value, &end);
        if (end == value || *end || errno || !isfinite(*o->real))
            return hst_fail(HST_INVALID, "--%s takes a number, not \"%s\"", o->name, value);
    } else {
        const int64_t whole = strtoll(value, &end, 10), maximum = o->small ? INT_MAX : INT64_MAX;
        if (end == value || *end || errno || whole < o->minimum || whole > maximum)
            return hst_fail(HST_INVALID,
                            "--%s takes a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"",
                            o->name, o->minimum, maximum, value);
        if (o->small) *o->small = (int)whole;
        if (o->large) *o->large = whole;
    }
    return HST_OK;
}

hst_status parse_arguments(const cli_syntax *syntax, int argc, char **argv, const char **operand,
                           bool *wants_help) {
    struct option known[MOST_OPTIONS + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < syntax->count && i < MOST_OPTIONS; i++)
        known[i + 1] = (struct option){syntax->options[i].name,
                                       syntax->options[i].flag ? no_argument : required_argument,
                                       NULL, FIRST_CODE + i};

    *operand = NULL;
    *wants_help = false;
    for (int code; (code = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (code == 'h') {
            print_help(syntax, argv[0]);
            *wants_help = true;
            return HST_OK;
        }
        if (code == ':') return hst_fail(HST_INVALID, "%s needs a value", argv[optind - 1]);
        if (code == '?')
            return hst_fail(HST_INVALID, "unknown option %s; see halfstep %s --help",
                            optopt && optopt < FIRST_CODE ? (char[]){'-', (char)optopt, '\0'}
                                                          : argv[optind - 1],
                            argv[0]);
        syntax->options[code - FIRST_CODE].was_given = true;
        HST_TRY(store(&syntax->options[code - FIRST_CODE], optarg));
    }
    if (argc - optind > 1)
        return hst_fail(HST_INVALID, "%s takes one %s, and got %d; see halfstep %s --help", argv[0],
                        syntax->operand, argc - optind, argv[0]);
    *operand = argv[optind];
    return HST_OK;
}

json_t *remember_options(const cli_syntax *syntax) {
    json_t *all = json_object();
    for (const cli_option *o = syntax->options; o < syntax->options + syntax->count; o++) {
        if (o->life != FIXED && o->life != REMEMBERED) continue;
        json_t *value = o->flag   ? json_boolean(*o->flag)
                        : o->text ? json_string(*o->text)
                        : o->real ? json_real(*o->real)
                                  : json_integer(o->small ? *o->small : *o->large);
        if (json_object_set_new(all, o->name, value) == 0) continue;
        json_decref(all);
        return NULL;
    }
    return all;
}

hst_status recall_options(const cli_syntax *syntax, const json_t *remembered) {
    for (const cli_option *o = syntax->options; o < syntax->options + syntax->count; o++) {
        const json_t *value = json_object_get(remembered, o->name);
        if (o->was_given && o->life <= FIXED)
            return hst_fail(HST_INVALID, "--%s cannot change when a run is resumed", o->name);
        if (o->was_given || !value) continue;
        if (o->flag) *o->flag = json_is_true(value);
        if (o->text && json_is_string(value)) *o->text = json_string_value(value);
        if (o->real) *o->real = (float)json_number_value(value);
        if (o->small) *o->small = (int)json_integer_value(value);
        if (o->large) *o->large = json_integer_value(value);
    }
    return HST_OK;
}
