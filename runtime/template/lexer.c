#include "runtime/template/lexer.h"

#include "common/text.h"
#include "runtime/template/characters.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

typedef struct {
    context *cx;
    value source; /* followed by a NUL, so that looking ahead needs no bounds */
    size_t at;
    token *last;
} lexer;

/* Jinja reads every kind of line end as a line feed, and drops the last one. */
static value normalized(context *cx, const char *source, size_t size) {
    char *text = context_alloc(cx, size + 1);
    size_t length = 0;
    for (size_t i = 0; i < size; i++) {
        if (source[i] != '\r')
            text[length++] = source[i];
        else if (i + 1 == size || source[i + 1] != '\n')
            text[length++] = '\n';
    }
    if (length && text[length - 1] == '\n') text[--length] = '\0';
    return value_string(text, length);
}

static const char *here(const lexer *lx) {
    return lx->source.bytes + lx->at;
}

static void move_to(lexer *lx, size_t at) {
    for (; lx->at < at; lx->at++)
        lx->cx->line += *here(lx) == '\n';
}

static void emit(lexer *lx, token_kind kind, value content) {
    token *added = context_alloc(lx->cx, sizeof *added);
    *added = (token){kind, lx->cx->line, content, NULL};
    lx->last = lx->last->next = added;
}

static void emit_spelling(lexer *lx, token_kind kind, size_t size) {
    emit(lx, kind, value_string(here(lx), size));
    lx->at += size;
}

static size_t after_space(const lexer *lx, size_t at) {
    while (at < lx->source.size && character_is_space(string_character(lx->source, at)))
        at = string_after(lx->source, at);
    return at;
}

static bool is_sign(char c) {
    return c == '-' || c == '+';
}

/* Where text begins again, if the tag's `closer` stands at `at`; else 0. */
static size_t after_closer(const lexer *lx, size_t at, const char *closer) {
    const char *text = lx->source.bytes + at;
    bool trims = closer[0] != '}';
    if (!text_starts_with(text + is_sign(*text), closer)) return 0;
    if (*text == '-') return after_space(lx, at + 3);
    if (*text == '+') return trims ? at + 3 : 0;
    return at + 2 + (trims && text[2] == '\n');
}

/* Where the inside of the tag that opens at `tag` begins. */
static size_t after_opener(const lexer *lx, size_t tag) {
    return tag + 2 + is_sign(lx->source.bytes[tag + 2]);
}

/* Where the closer stands, if the tag at `tag` is a block that holds only `word`; else 0. */
static size_t bare_block_closer(const lexer *lx, size_t tag, const char *word) {
    if (lx->source.bytes[tag + 1] != '%') return 0;
    size_t at = after_space(lx, after_opener(lx, tag));
    if (!text_starts_with(lx->source.bytes + at, word)) return 0;
    at = after_space(lx, at + strlen(word));
    return after_closer(lx, at, "%}") ? at : 0;
}

static size_t next_tag(const lexer *lx, size_t at) {
    for (; at < lx->source.size; at++) {
        const char *text = lx->source.bytes + at;
        if (text[0] == '{' && (text[1] == '{' || text[1] == '%' || text[1] == '#')) break;
    }
    return at;
}

/* Emits the text up to the tag at `tag`, less the white space that the tag removes. */
static void lex_text(lexer *lx, size_t tag) {
    const char *source = lx->source.bytes;
    value text = string_part(lx->source, lx->at, tag);
    if (tag < lx->source.size && source[tag + 2] == '-') {
        text = string_strip(lx->cx, text, value_none(), STRIP_RIGHT);
    } else if (tag < lx->source.size && source[tag + 2] != '+' && source[tag + 1] != '{') {
        size_t line = tag;
        while (line > lx->at && source[line - 1] != '\n')
            line--;
        if ((line == 0 || source[line - 1] == '\n') && after_space(lx, line) == tag) text.size = line - lx->at;
    }
    if (text.size) emit(lx, TOKEN_TEXT, text);
    move_to(lx, tag);
}

static void lex_comment(lexer *lx) {
    size_t at = after_opener(lx, lx->at);
    while (!after_closer(lx, at, "#}"))
        if (at++ == lx->source.size) context_fail(lx->cx, "the comment is not closed");
    move_to(lx, after_closer(lx, at, "#}"));
}

static void lex_raw(lexer *lx, size_t closer) {
    /* Unlike every other block, this one keeps the line feed after it without being asked. */
    if (lx->source.bytes[closer] == '+') context_fail(lx->cx, "'raw' cannot end with '+%%}'");
    move_to(lx, lx->source.bytes[closer] == '%' ? closer + 2 : after_closer(lx, closer, "%}"));
    size_t tag = next_tag(lx, lx->at);
    while (tag < lx->source.size && !bare_block_closer(lx, tag, "endraw"))
        tag = next_tag(lx, tag + 1);
    if (tag == lx->source.size) context_fail(lx->cx, "the raw block is not closed");
    lex_text(lx, tag);
    move_to(lx, after_closer(lx, bare_block_closer(lx, tag, "endraw"), "%}"));
}

static int32_t lex_character_code(lexer *lx, int base, size_t min_digits, size_t max_digits) {
    char digits[9] = "";
    strncat(digits, here(lx), max_digits);
    size_t count = strspn(digits, base == 8 ? "01234567" : DIGITS "abcdefABCDEF");
    long code = strtol(digits, NULL, base);
    if (count < min_digits || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code))
        context_fail(lx->cx, "an escape does not stand for a character");
    lx->at += count;
    return (int32_t)code;
}

/* Reads what follows a backslash, by Python's rules. */
static void lex_escape(lexer *lx, value *string) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *here(lx);
    const char *known = letter ? strchr(letters, letter) : NULL;
    if (letter == 'N' || letter & 0x80)
        context_fail(lx->cx, "a backslash before N or a character outside ASCII is not supported");
    if (known || letter == '\n') {
        if (known) string_append_character(lx->cx, string, meanings[known - letters]);
        move_to(lx, lx->at + 1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
        size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        lx->at++;
        string_append_character(lx->cx, string, lex_character_code(lx, 16, digits, digits));
    } else {
        string_append_character(lx->cx, string,
                                letter >= '0' && letter <= '7' ? lex_character_code(lx, 8, 1, 3) : '\\');
    }
}

/* Reads a run of adjacent strings as one. */
static void lex_strings(lexer *lx) {
    value string = value_text("");
    while (*here(lx) == '"' || *here(lx) == '\'') {
        unsigned first_line = lx->cx->line;
        char quote = lx->source.bytes[lx->at++];
        while (*here(lx) != quote) {
            if (lx->at == lx->source.size) {
                lx->cx->line = first_line;
                context_fail(lx->cx, "the string is not closed");
            }
            const char *byte = here(lx);
            move_to(lx, lx->at + 1);
            if (*byte == '\\')
                lex_escape(lx, &string);
            else
                string_append(lx->cx, &string, value_string(byte, 1));
        }
        move_to(lx, after_space(lx, lx->at + 1));
    }
    /* Without its spare room, so that no rendering writes to the template. */
    emit(lx, TOKEN_LITERAL, value_string(string.bytes, string.size));
}

static void lex_number(lexer *lx) {
    const char *text = here(lx);
    size_t whole = strspn(text, DIGITS), size = whole;
    if (text[-1] != '.') { /* `rows.0.1` is two indices */
        if (text[size] == '.' && strspn(text + size + 1, DIGITS)) size += 1 + strspn(text + size + 1, DIGITS);
        if (text[size] == 'e' || text[size] == 'E') {
            size_t exponent = size + 1 + is_sign(text[size + 1]);
            if (strspn(text + exponent, DIGITS)) size = exponent + strspn(text + exponent, DIGITS);
        }
    }
    errno = 0;
    value number = size > whole ? value_float(lx->cx, strtod(text, NULL)) : value_int(strtoll(text, NULL, 10));
    value spelling = value_string(text, size + strspn(text + size, NAME_CHARACTERS));
    if (spelling.size > size || (size == whole && (errno || (*text == '0' && number.integer))))
        context_fail(lx->cx, "the number %.*s is not supported", SHOWN(spelling));
    emit(lx, TOKEN_LITERAL, number);
    lx->at += size;
}

static void lex_symbol(lexer *lx) {
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    size_t size = *here(lx) && strchr("+-*/%~<>=()[]{}.,:|", *here(lx));
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (text_starts_with(here(lx), pairs[i])) size = 2;
    if (!size) context_fail(lx->cx, "unexpected character U+%04X", (unsigned)string_character(lx->source, lx->at));
    emit_spelling(lx, TOKEN_SYMBOL, size);
}

static void lex_tag(lexer *lx, const char *closer) {
    emit_spelling(lx, TOKEN_SYMBOL, 2);
    lx->at += is_sign(*here(lx));
    for (int open_braces = 0;;) {
        move_to(lx, after_space(lx, lx->at));
        if (lx->at == lx->source.size) return; /* the parser knows better what is missing */
        if (open_braces <= 0 && after_closer(lx, lx->at, closer)) break;
        char first = *here(lx);
        open_braces += (first == '{') - (first == '}');
        if (first == '"' || first == '\'')
            lex_strings(lx);
        else if (first >= '0' && first <= '9')
            lex_number(lx);
        else if (strspn(here(lx), NAME_CHARACTERS))
            emit_spelling(lx, TOKEN_NAME, strspn(here(lx), NAME_CHARACTERS));
        else
            lex_symbol(lx);
    }
    emit(lx, TOKEN_SYMBOL, value_text(closer));
    move_to(lx, after_closer(lx, lx->at, closer));
}

const token *template_lex(context *cx, const char *source, size_t size) {
    token head = {0};
    lexer lx = {cx, normalized(cx, source, size), 0, &head};
    cx->line = 1;
    size_t valid = text_valid_utf8(lx.source.bytes, lx.source.size);
    if (valid < lx.source.size) {
        move_to(&lx, valid);
        context_fail(cx, "the template is not valid UTF-8");
    }
    for (;;) {
        lex_text(&lx, next_tag(&lx, lx.at));
        if (lx.at == lx.source.size) break;
        size_t raw_closer = bare_block_closer(&lx, lx.at, "raw");
        if (raw_closer)
            lex_raw(&lx, raw_closer);
        else if (here(&lx)[1] == '#')
            lex_comment(&lx);
        else
            lex_tag(&lx, here(&lx)[1] == '%' ? "%}" : "}}");
    }
    emit(&lx, TOKEN_END, value_text(""));
    return head.next;
}
