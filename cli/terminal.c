#include "terminal.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

void print_text(const char *bytes, size_t count) {
    for (size_t i = 0, size; i < count; i += size) {
        wchar_t character;
        size = mbrtowc(&character, bytes + i, count - i, &(mbstate_t){0});
        const bool is_valid = size > 0 && size <= count - i;
        if (is_valid && (iswprint(character) || character == '\n' || character == '\t'))
            fwrite(bytes + i, 1, size, stdout);
        else
            putchar('?');
        if (!is_valid) size = 1;
    }
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void show_progress(const char *line, bool is_milestone) {
    static double shown_at;
    const double now = seconds_now();
    if (!is_milestone && now - shown_at < 0.1) return;
    shown_at = now;
    struct winsize window = {0};
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0)
        printf("\r%.*s\033[K", window.ws_col - 1,
               line); /* a line that wrapped could not be rewritten */
    else if (is_milestone)
        puts(line);
    fflush(stdout);
}

void clear_progress(void) {
    if (isatty(STDOUT_FILENO)) fputs("\r\033[K", stdout);
}
