# Turns docs/policy.md into the Markdown of iofair.toml(5): with a manual's headings, no links, and a
# definition for each row of a table.
BEGIN { FS = " *[|] *" }
NR == 1 {
  print "# NAME\n\niofair.toml - the groups, promises and volumes of iofair\n\n# DESCRIPTION"
  next
}
{ gsub(/\]\([^)]*\)/, "\001") }
{ while (match($0, /\[[^[]*\001/)) $0 = substr($0, 1, RSTART - 1) substr($0, RSTART + 1, RLENGTH - 2) substr($0, RSTART + RLENGTH) }
/^## / { print "# " toupper(substr($0, 4)); next }
/^[|]/ {
  if (++row > 2) print "**" $2 "**\n: " $3 (NF > 4 ? "  \nDefault: " $4 : "") "\n"
  next
}
{ row = 0; print }
END { print "\n# SEE ALSO\n\n**iofair**(1), **iofair-check**(1), and the manual in */usr/share/doc/iofair/docs*" }
