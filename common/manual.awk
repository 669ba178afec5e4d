# Turns a program's --help into its manual page, so that the two cannot differ. `version` is set by the caller.

function escaped(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    return "\\&" text
}

NR == 1 { program = $2; synopsis = substr($0, index($0, $3)); next }

NR == 2 {
    summary = $0
    sub(/\.( .*)?$/, "", summary)
    print ".TH " toupper(program) " 1 \"\" \"qpack " version "\" \"User Commands\""
    print ".SH NAME\n" program " \\- " tolower(substr(summary, 1, 1)) substr(summary, 2)
    print ".SH SYNOPSIS\n.B " program "\n" escaped(synopsis) "\n.SH DESCRIPTION"
}

!NF { next }

/^[A-Z][a-z]+( \(.*\))?:$/ {
    section = toupper($1)
    sub(/:/, "", section)
    print ".fi\n.SH " section
    if (match($0, /\(.*\)/)) print escaped(substr($0, RSTART + 1, RLENGTH - 2)) ".\n.PP"
    if (section != "OPTIONS") print ".nf"
    next
}

{ sub(/^ +/, "") }

section == "OPTIONS" {
    match($0, /  +/)
    print ".TP\n\\fB" escaped(substr($0, 1, RSTART - 1)) "\\fR\n" escaped(substr($0, RSTART + RLENGTH))
    next
}

{ print escaped($0) }

END {
    print ".fi\n.SH EXIT STATUS\n0 on success, 1 after a failure, and 2 for wrong usage."
    print ".SH SEE ALSO\n.BR qpack (1),\n.BR qrun (1),\n.BR qinfo (1),"
    print "and the whole manual in\n.IR " escaped(documents) " ."
}
