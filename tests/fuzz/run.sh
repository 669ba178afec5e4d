#!/bin/sh
# Runs one fuzzer, and prints its runs and coverage, or its finding. Usage: run.sh FOLDER TARGET SECONDS
folder=$1 target=$2 log=$1/$2.log
kept=$(ls -d "tests/data/fuzz/$target" 2>/dev/null)
mkdir -p "$folder/corpus/$target" "$folder/findings"
# Each run writes and syncs files, which is quick only in memory. The limits allow for the sanitizers' own cost.
export FUZZ_TARGET="$target" TMPDIR=/dev/shm OMP_NUM_THREADS=1
if "$folder/fuzzer" "$folder/corpus/$target" $kept -max_total_time="$3" -timeout=60 -rss_limit_mb=3000 -close_fd_mask=1 \
    -artifact_prefix="$folder/findings/$target-" >"$log" 2>&1; then
    awk -v name="$target" '$2 == "DONE" { printf "%-18s %9d runs  %5d edges  no finding\n", name, substr($1, 2), $4 }' "$log"
else
    echo "$target has a finding; see $log"
    grep -E -A8 -m1 'ERROR|runtime error|^broken|Assertion' "$log"
    grep 'Test unit written' "$log"
    exit 1
fi
