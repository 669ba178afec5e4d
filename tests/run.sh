#!/bin/sh
# Runs cmocka programs side by side, shows what failed, and ends with the totals. EMULATOR is put before each one.
logs=$(mktemp -d) || exit
trap 'rm -rf "$logs"' EXIT
export logs CMOCKA_MESSAGE_OUTPUT=TAP OMP_WAIT_POLICY=passive
# A shell makes its background jobs ignore SIGINT, which some tests send.
printf '%s\n' "$@" | xargs -P "$(nproc)" -I PROGRAM sh -c 'log=$logs/$(echo "$1" | tr / _)
    env --default-signal=INT ${EMULATOR:-} "$1" >"$log" 2>&1 </dev/null; echo $? >"$log.status"' sh PROGRAM

passed=0 failed=0 skipped=0
for program in "$@"; do
    log=$logs/$(echo "$program" | tr / _)
    count() { grep -acE "$1" "$log"; }
    skips=$(count '^(not )?ok [0-9]+ .*# SKIP')
    passes=$(count '^ok [0-9]+ - [^#]*$')
    failures=$(count '^not ok [0-9]+ - [^#]*$')
    # A crash or a sanitizer's report fails the program without failing any one test.
    [ "$(cat "$log.status")" = 0 ] && [ "$passes" -gt 0 ] || [ "$failures" -gt 0 ] || failures=1
    [ "$failures" -eq 0 ] || grep -av '^ok ' "$log"
    printf '%-28s %3d ok%s\n' "${program##*/tests/}" "$passes" "$([ "$failures" -eq 0 ] || echo ", $failures FAILED")"
    passed=$((passed + passes)) failed=$((failed + failures)) skipped=$((skipped + skips))
done
echo "$passed passed, $failed failed, $skipped skipped"
[ "$failed" -eq 0 ]
