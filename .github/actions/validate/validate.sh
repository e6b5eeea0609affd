#!/usr/bin/env bash
# The body of the action. action.yml describes the INPUT_ variables.
set -euo pipefail

ptree=$INPUT_PTREE
if [ -z "$ptree" ]; then
    extra=
    if [[ "$INPUT_PATHS $INPUT_AGAINST $INPUT_ARGUMENTS" =~ (s3|gs):// ]]; then extra=cloud; fi
    if [[ "$INPUT_PATHS $INPUT_AGAINST $INPUT_ARGUMENTS" =~ hf:// ]]; then extra=${extra:+$extra,}hub; fi
    venv=$RUNNER_TEMP/ptree-action$extra
    ptree=$venv/bin/ptree
    if [ ! -x "$ptree" ]; then
        python3 -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH/../../..${extra:+[$extra]}"
    fi
fi

options=(--report github)

# switch NAME VALUE: a misspelt value must not turn a check off.
switch() {
    case $2 in
        true | True | TRUE) options+=("--$1") ;;
        false | False | FALSE | "") ;;
        *) echo "::error::The input '$1' must be true or false." && exit 2 ;;
    esac
}
switch quick "$INPUT_QUICK"
switch finite "$INPUT_FINITE"
switch strict "$INPUT_STRICT"
if [ -n "$INPUT_AGAINST" ]; then
    options+=("--against=$INPUT_AGAINST")
fi
while read -r word; do
    if [ -n "$word" ]; then options+=("$word"); fi
done <<<"${INPUT_ARGUMENTS//$'\r'/}"

# With no field separator, an unquoted line is matched as a pattern but not split. One that matches
# nothing stays as it is, so ptree fails on it.
paths=()
shopt -s globstar 2>/dev/null || true
while IFS=$' \t' read -r line; do
    IFS=
    # shellcheck disable=SC2206
    if [ -e "$line" ]; then paths+=("$line"); else paths+=($line); fi
done <<<"${INPUT_PATHS//$'\r'/}"

# The verdict is validate's, so a report that cannot be made, or a difference, fails nothing.
for path in ${INPUT_SUMMARY:+"${paths[@]}"}; do
    case $INPUT_SUMMARY in
        inspect | log) inputs=("$path") ;;
        diff) inputs=("$INPUT_AGAINST" "$path") ;;
        *) echo "::error::The input 'summary' must be inspect, diff or log." && exit 2 ;;
    esac
    "$ptree" "$INPUT_SUMMARY" --report markdown -- "${inputs[@]}" >>"$GITHUB_STEP_SUMMARY" || true
done

exec "$ptree" validate "${options[@]}" -- ${paths[@]+"${paths[@]}"}
