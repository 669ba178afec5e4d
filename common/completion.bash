# Bash completion for qpack, qrun and qinfo, from their --help. Whatever it does not complete is left to file names.

_qpack_complete() {
    local program=$1 word=$2 previous=$3 help candidates
    help=$("${program/#\~/$HOME}" --help 2>/dev/null) || return
    if [[ $word == -* ]]; then
        candidates=$(sed -nE 's/^  (-., |    )(--[a-z-]+).*/\2/p' <<<"$help")
    elif [[ $previous == -q || $previous == --quantization ]]; then
        candidates=$(sed -nE '/^Schemes/,/^$/{ /^  /!d; /\.$/d; s/^.*: //; s/\[[^ ]*//g; s/-?[BG](-[BG])*//g; p; }' <<<"$help")
    elif [[ $previous =~ ^--[a-z-]+$ ]]; then
        candidates=$(sed -nE "s/^ +$previous ([a-z0-9-]+\|[^ ]+).*/\1/p" <<<"$help" | tr '|' ' ')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$candidates" -- "$word")
}

complete -o default -F _qpack_complete qpack qrun qinfo
