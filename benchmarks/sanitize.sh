#!/usr/bin/env bash
# compute-sanitizer's memcheck and racecheck over every kernel family: benchmarks/sanitize.sh
# AUTOTUNE_ARCH makes the GPU stand in for another architecture.
cd "$(dirname "$0")/.."
shares=${SHARES:-4}
ours='regex=^(product|add_parts|fill|repack|rearrange|reduce|widen_factor)$'

# cuda.bindings asks the driver for functions that it may lack, which is no error of ours.
for share in $(seq 0 $((shares - 1))); do printf '%s %s\n' memcheck "$share" racecheck "$share"; done |
  xargs -P 0 -L 1 sh -c 'compute-sanitizer --tool "$3" --error-exitcode 1 --report-api-errors no --print-limit 20 \
    --show-backtrace no --kernel-name "$1" "$0" -m benchmarks.sanitize "$4" "$2"' "${PYTHON:-python}" "$ours" "$shares"
