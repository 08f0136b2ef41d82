# Bash completion for tierctl and tierfs. The names come from the programs' own help.
# shellcheck shell=bash

_tierfs_offer() {
	mapfile -t COMPREPLY < <(compgen -W "$1" -- "${COMP_WORDS[COMP_CWORD]}")
}

_tierfs_flags() {
	"$@" --help 2>/dev/null | sed -n 's/^  \(--[a-z-]*\).*/\1/p'
}

# Usage: _tierfs_choices PROGRAM FLAG
_tierfs_choices() {
	[[ $2 =~ ^--[a-z-]+$ ]] && "$1" --help 2>/dev/null |
		sed -n "s/^  $2 \([a-z]*|[a-z|]*\).*/\1/p" | tr '|' ' '
}

_tierctl() {
	local program=${COMP_WORDS[0]} command=${COMP_WORDS[1]}
	local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}

	COMPREPLY=()
	if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
		_tierfs_offer "$("$program" --help | sed -n 's/^  \([a-z][a-z]*\) .*/\1/p') help --version"
	elif [[ $previous == --to && $command == evict ]]; then
		_tierfs_offer 'disk remote'
	elif [[ $previous == --to ]]; then
		_tierfs_offer 'memory disk'
	elif [[ $previous == --sort ]]; then
		_tierfs_offer 'bytes hits traffic'
	elif [[ $command == restart && $word == -* ]]; then
		_tierfs_offer "$(_tierfs_flags "${program%tierctl}tierfs" |
			grep -Evx -e '--(disk-dir|memory-dir|socket|passthrough|page-cache)' \
				-e '--(foreground|take-over|linger)') --json --help"
	elif [[ $command == restart ]]; then
		_tierfs_offer "$(_tierfs_choices "${program%tierctl}tierfs" "$previous")"
	elif [[ $word == -* ]]; then
		_tierfs_offer "$(_tierfs_flags "$program" "$command") --help"
	elif [[ $command == set && $COMP_CWORD -gt 2 && $previous != --json ]]; then
		compopt -o nospace 2>/dev/null
		_tierfs_offer 'class= ttl= upload= fsync= order= consistency= revision='
	fi
}

_tierfs() {
	local program=${COMP_WORDS[0]} previous=${COMP_WORDS[COMP_CWORD - 1]}

	COMPREPLY=()
	if [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
		_tierfs_offer "$(_tierfs_flags "$program") --help --version"
	else
		_tierfs_offer "$(_tierfs_choices "$program" "$previous")"
	fi
}

complete -o default -F _tierctl tierctl
complete -o default -F _tierfs tierfs
