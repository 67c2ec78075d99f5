#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local hst_status latest_status;
static _Thread_local char latest_message[MESSAGE_BYTES];

const char *hst_error_message(void) { return latest_message; }

hst_status hst_error_status(void) { return latest_status; }

hst_status hst_fail(hst_status status, const char *format, ...) {
    /* A copy, because an argument may be the previous message. */
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    /* Messages quote users' names and paths, and must stay one line of plain text. */
    for (unsigned char *c = (unsigned char *)message; *c; c++) {
        if (*c == 0xC2 && c[1] >= 0x80 && c[1] < 0xA0) c[0] = c[1] = '?';
        if (*c < ' ' || *c == 0x7F) *c = '?';
    }
    memcpy(latest_message, message, strlen(message) + 1);
    latest_status = status;
    return status;
}
