#include "io/files.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* How many bytes at the start are valid UTF-8. */
static size_t valid_prefix(char *text, size_t length) {
    iconv_t decoder = iconv_open("UTF-8", "UTF-8");
    size_t left = length;
    for (bool more = true; more;) {
        char discarded[1 << 14], *out = discarded;
        size_t room = sizeof discarded;
        more = iconv(decoder, &text, &left, &out, &room) == (size_t)-1 && errno == E2BIG;
    }
    iconv_close(decoder);
    return length - left;
}

static int64_t normalize(char *text, int64_t length) {
    int64_t kept = 0;
    for (int64_t i = strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; i < length; i++) {
        if (text[i] == '\r' && text[i + 1] == '\n') continue;
        text[kept++] = (char)(text[i] == '\r' ? '\n' : text[i]);
    }
    text[kept] = '\0';
    return kept;
}

static hst_status read_to_nul(const char *path, FILE *file, char **text, int64_t *length) {
    struct stat facts;
    const int64_t limit = sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);
    if (fstat(fileno(file), &facts) == 0 && facts.st_size > limit)
        return hst_fail(HST_OUT_OF_MEMORY, "%s is larger than half of this machine's memory", path);
    size_t capacity = 0;
    *length = getdelim(text, &capacity, '\0', file);
    if (*length >= 0 && !ferror(file)) return HST_OK;
    if (feof(file)) return hst_fail(HST_INVALID, "%s is empty", path);
    return hst_fail(HST_IO_ERROR, "cannot read %s: %s", path, strerror(errno));
}

hst_status hst_read_text(const char *path, char **text, int64_t *length) {
    FILE *file = fopen(path, "rb");
    if (!file) return hst_fail(HST_IO_ERROR, "cannot open %s: %s", path, strerror(errno));
    hst_status status = read_to_nul(path, file, text, length);
    fclose(file);
    HST_TRY(status);

    const size_t valid = valid_prefix(*text, strlen(*text));
    if (valid < (size_t)*length)
        return hst_fail(HST_INVALID,
                        "%s is not UTF-8 text (byte 0x%02X at offset %zu): save it as UTF-8", path,
                        (unsigned char)(*text)[valid], valid);
    *length = normalize(*text, *length);
    return HST_OK;
}
