#include "runtime/template/operators.h"

#include "runtime/template/characters.h"
#include "runtime/template/print.h"

#include <float.h>
#include <math.h>
#include <stdckdint.h>

enum { STEPS_PER_FMOD = 200 }; /* it takes time in proportion to the gap between the exponents */

static bool is_list_or_tuple(value v) {
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

static bool is_sequence(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_RANGE || is_list_or_tuple(v);
}

static bool contains(context *cx, value container, value item) {
    if (container.kind == VALUE_STRING)
        return string_find(cx, container, 0, value_need(cx, item, VALUE_STRING)) != SIZE_MAX;
    if (container.kind == VALUE_DICT) return dict_get(cx, container, item).kind != VALUE_ABSENT;
    value items = value_items(cx, container);
    for (size_t i = 0; i < items.size; i++)
        if (value_equal(cx, items.items[i], item)) return true;
    return false;
}

static value joined(context *cx, value sequence, value more) {
    (sequence.kind == VALUE_STRING ? string_append : list_extend)(cx, &sequence, more);
    return sequence;
}

static value repeated(context *cx, value sequence, int64_t times) {
    value result = sequence;
    result.size = 0;
    for (int64_t i = 0; i < times && sequence.size; i++)
        result = joined(cx, result, sequence);
    return result;
}

/* `pattern % operand`, with %s, %d and %% alone. */
static value interpolated(context *cx, value pattern, value operand) {
    value arguments = operand.kind == VALUE_TUPLE ? operand : (value){.size = 1, .items = &operand};
    value out = value_text("");
    size_t from = 0, used = 0;
    for (size_t at; (at = string_find(cx, pattern, from, value_text("%"))) != SIZE_MAX; from = at + 2) {
        int conversion = at + 1 < pattern.size ? pattern.bytes[at + 1] : '\0';
        string_append(cx, &out, string_part(pattern, from, at + (conversion == '%')));
        if (conversion == '%') continue;
        if (conversion != 's' && conversion != 'd') context_fail(cx, "a format other than %%s or %%d is not supported");
        if (used == arguments.size) context_fail(cx, "the format has too few arguments");
        value argument = arguments.items[used++];
        if (conversion == 'd') argument = value_int(value_need_integer(cx, argument));
        string_append(cx, &out, value_to_string(cx, argument));
    }
    if (used < arguments.size) context_fail(cx, "the format has too many arguments");
    return joined(cx, out, string_part(pattern, from, pattern.size));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *power) {
    *power = exponent ? base : 1;
    for (; base > 1 && exponent > 1; exponent--)
        if (ckd_mul(power, *power, base)) return true;
    return false;
}

static value integer_arithmetic(context *cx, operation op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow;
    switch (op) {
    case OP_ADD: overflow = ckd_add(&result, a, b); break;
    case OP_SUBTRACT: overflow = ckd_sub(&result, a, b); break;
    case OP_MULTIPLY: overflow = ckd_mul(&result, a, b); break;
    case OP_POWER: overflow = power_overflows(a, b, &result); break;
    default:
        if (b == 0) context_fail(cx, "division by zero");
        overflow = a == INT64_MIN && b == -1;
        if (overflow) break;
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0); /* C rounds toward zero, Python down */
        result = op == OP_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflow) context_fail(cx, "an integer beyond 64 bits is not supported");
    return value_int(result);
}

static double float_arithmetic(context *cx, operation op, double a, double b) {
    if (op == OP_ADD) return a + b;
    if (op == OP_SUBTRACT) return a - b;
    if (op == OP_MULTIPLY) return a * b;
    if (op == OP_POWER) return pow(a, b);
    if (b == 0) context_fail(cx, "division by zero");
    if (op == OP_DIVIDE) return a / b;
    context_spend(cx, STEPS_PER_FMOD);
    double rest = fmod(a, b);
    bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    if (op == OP_MODULO) return copysign(rounded_up ? rest + b : rest, b);
    double quotient = (a - rest) / b - rounded_up, whole = floor(quotient); /* equal, but for rounding */
    return copysign(whole + (quotient - whole > 0.5), a / b);
}

static value arithmetic(context *cx, operation op, value a, value b) {
    double x = value_need_number(cx, a), y = value_need_number(cx, b);
    bool integers = value_is_integer(a) && value_is_integer(b);
    /* In Jinja its sign depends on which operands are constants. */
    if (op == OP_POWER && signbit(x)) context_fail(cx, "a power of a negative number is not supported");
    if (integers && op != OP_DIVIDE && !(op == OP_POWER && y < 0))
        return integer_arithmetic(cx, op, a.integer, b.integer);
    if (integers && op == OP_DIVIDE && fmax(fabs(x), fabs(y)) >= ldexp(1, DBL_MANT_DIG))
        context_fail(cx, "'/' on an integer beyond 53 bits is not supported");
    return value_float(cx, float_arithmetic(cx, op, x, y));
}

value value_operate(context *cx, operation op, value a, value b) {
    bool a_joins = a.kind == VALUE_STRING || is_list_or_tuple(a);
    switch (op) {
    case OP_EQUAL: return value_bool(value_equal(cx, a, b));
    case OP_UNEQUAL: return value_bool(!value_equal(cx, a, b));
    case OP_LESS: return value_bool(value_order(cx, a, b) < 0);
    case OP_LESS_EQUAL: return value_bool(value_order(cx, a, b) <= 0);
    case OP_GREATER: return value_bool(value_order(cx, a, b) > 0);
    case OP_GREATER_EQUAL: return value_bool(value_order(cx, a, b) >= 0);
    case OP_IN: return value_bool(contains(cx, b, a));
    case OP_NOT_IN: return value_bool(!contains(cx, b, a));
    case OP_CONCAT: return joined(cx, value_to_string(cx, a), value_to_string(cx, b));
    case OP_ADD:
        if (a_joins) return joined(cx, a, value_need(cx, b, a.kind));
        break;
    case OP_MULTIPLY:
        if (a_joins) return repeated(cx, a, value_need_integer(cx, b));
        if (b.kind == VALUE_STRING || is_list_or_tuple(b)) return repeated(cx, b, value_need_integer(cx, a));
        break;
    case OP_MODULO:
        if (a.kind == VALUE_STRING) return interpolated(cx, a, b);
        break;
    default: break;
    }
    return arithmetic(cx, op, a, b);
}

uint64_t range_length(int64_t start, int64_t stop, int64_t step) {
    if (step > 0) return start < stop ? ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1 : 0;
    return start > stop ? ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1 : 0;
}

/* The position `distance` characters from `at`, which the string must have. */
static size_t moved(value string, size_t at, int64_t distance) {
    for (; distance > 0; distance--)
        at = string_after(string, at);
    for (; distance < 0; distance++)
        at = string_before(string, at);
    return at;
}

value value_index(context *cx, value container, value key) {
    if (container.kind == VALUE_DICT && value_can_be_key(cx, key)) return dict_get(cx, container, key);
    if (!is_sequence(container) || !value_is_integer(key)) return value_empty(VALUE_ABSENT);
    int64_t length = (int64_t)value_length(cx, container);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length) return value_empty(VALUE_ABSENT);
    if (container.kind != VALUE_STRING) return container.items[index];
    size_t at = moved(container, 0, index);
    return string_part(container, at, string_after(container, at));
}

static int64_t slice_bound(context *cx, value bound, int64_t fallback, int64_t length, bool backward) {
    if (!value_is_given(bound)) return fallback;
    int64_t index = value_need_integer(cx, bound);
    return index < 0 ? MAX_OF(index + length, -backward) : MIN_OF(index, length - backward);
}

static value string_slice(context *cx, value string, int64_t first, int64_t count, int64_t stride) {
    size_t at = moved(string, 0, first);
    if (stride == 1) return string_part(string, at, moved(string, at, count));
    value out = value_text("");
    for (int64_t i = 0; i < count; i++) {
        if (i) at = moved(string, at, stride);
        string_append(cx, &out, string_part(string, at, string_after(string, at)));
    }
    return out;
}

value value_slice(context *cx, value sequence, value start, value stop, value step) {
    if (!is_sequence(sequence)) value_refuse(cx, sequence, "a string or a list to slice");
    int64_t length = (int64_t)value_length(cx, sequence);
    int64_t stride = value_is_given(step) ? value_need_integer(cx, step) : 1;
    if (stride == 0) context_fail(cx, "the step of a slice is zero");
    bool backward = stride < 0;
    int64_t first = slice_bound(cx, start, backward ? length - 1 : 0, length, backward);
    int64_t end = slice_bound(cx, stop, backward ? -1 : length, length, backward);
    int64_t count = (int64_t)range_length(first, end, stride);

    if (sequence.kind == VALUE_STRING) return count ? string_slice(cx, sequence, first, count, stride) : value_text("");
    if (stride == 1 && count)
        return (value){.kind = sequence.kind, .size = (size_t)count, .items = sequence.items + first};
    value out = value_empty(sequence.kind);
    for (int64_t i = 0; i < count; i++)
        list_append(cx, &out, sequence.items[first + i * stride]);
    return out;
}
