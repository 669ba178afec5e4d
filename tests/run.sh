#!/bin/sh
# Runs cmocka programs, shows what failed, and ends with the totals. EMULATOR is put before each one.
passed=0 failed=0 skipped=0
for program in "$@"; do
    # A shell makes its background jobs ignore SIGINT, which some tests send.
    output=$(env --default-signal=INT CMOCKA_MESSAGE_OUTPUT=TAP ${EMULATOR:-} "$program" 2>&1 </dev/null)
    status=$?
    count() { printf '%s\n' "$output" | grep -cE "$1"; }
    skips=$(count '^(not )?ok [0-9]+ .*# SKIP')
    passes=$(count '^ok [0-9]+ - [^#]*$')
    failures=$(count '^not ok [0-9]+ - [^#]*$')
    # A crash or a sanitizer's report fails the program without failing any one test.
    [ "$status" -eq 0 ] && [ "$passes" -gt 0 ] || [ "$failures" -gt 0 ] || failures=1
    [ "$failures" -eq 0 ] || printf '%s\n' "$output" | grep -v '^ok '
    printf '%-28s %3d ok%s\n' "${program##*/tests/}" "$passes" "$([ "$failures" -eq 0 ] || echo ", $failures FAILED")"
    passed=$((passed + passes)) failed=$((failed + failures)) skipped=$((skipped + skips))
done
echo "$passed passed, $failed failed, $skipped skipped"
[ "$failed" -eq 0 ]
