#!/usr/bin/env bash
# compute-sanitizer's memcheck and racecheck over every kernel family: benchmarks/sanitize.sh LOG_DIR [PROCESSES]
# AUTOTUNE_ARCH makes the GPU stand in for another architecture. In a log, a finding precedes the config that caused it.
logs=$(realpath "${1:?name a folder for the logs}") shares=${2:-4}
mkdir -p "$logs"
cd "$(dirname "$0")/.."

for tool in memcheck racecheck; do
  for share in $(seq 0 $((shares - 1))); do
    # cuda.bindings asks the driver for functions that it may lack, which is no error of ours.
    compute-sanitizer --tool $tool --print-limit 0 --report-api-errors no --show-backtrace no --destroy-on-device-error kernel \
      --kernel-name 'regex=^(product|add_parts|fill|repack|rearrange|reduce|widen_factor)$' \
      "${PYTHON:-python}" -m benchmarks.sanitize "$share" "$shares" > "$logs/$tool-$share.log" 2>&1 &
  done
done
wait
grep -c '^ran ' "$logs"/*.log
grep SUMMARY "$logs"/*.log
# A process that died still has a clean summary. racecheck's findings need reading, as docs/maintaining.md explains.
! grep -HE 'Target application returned an error|ERROR SUMMARY: [1-9]' "$logs"/*.log
